"""CTAs that reach each other's shared memory, from Hopper on."""

from cutlass import Int32
from cutlass._mlir import ir

from . import ptx

_ARRIVE = "barrier.cluster.arrive.relaxed.aligned"


def require(ctas: int) -> None:
    """Call at the top of `run`. The size goes into the cubin, so a plain launch makes clusters."""
    kernel = ir.InsertionPoint.current.block.owner
    kernel.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([ctas, 1, 1])


def sync() -> None:
    """It publishes only a CTA's writes to its own shared memory, which spares a slow fence."""
    ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
    ptx.asm(f"{_ARRIVE};")
    wait()


def arrive_after(count: Int32) -> None:
    """Once a count, which is not negative, is known. Else ptxas arrives while it is being read."""
    ptx.asm(f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; @p {_ARRIVE}; }}", count)


def wait() -> None:
    ptx.asm("barrier.cluster.wait.aligned;")


def _in_cta(address: Int32, cta: Int32 | int) -> Int32:
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    return ptx.asm(text, address, Int32(cta), outputs=[Int32], pure=True)[0]


def load_pair(address: Int32, cta: Int32 | int) -> list[Int32]:
    """From that CTA's shared memory, at the address that the words have in this one's."""
    text = "ld.shared::cluster.v2.b32 {$0, $1}, [$2];"
    return ptx.asm(text, _in_cta(address, cta), outputs=[Int32] * 2)
