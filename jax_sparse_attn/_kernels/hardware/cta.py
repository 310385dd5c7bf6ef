"""A CTA's start: its warps, its shared memory and its barriers."""

from typing import Any

from cutlass import Boolean, Int32, Uint8, cute
from cutlass.memory import SmemAllocator

from ..variant import capability
from . import ptx


class PerThread(ptx.Static):
    """The base of kernels that give each thread one small work item."""

    threads = 256
    ctas_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Any) -> None:
        self.dtype, self.arch = variant.dtype and ptx.DTYPES[variant.dtype], variant.arch


WARPGROUP = 4  # warps


def warp_number() -> Int32:
    """Known to be the same in all lanes, so that what follows from it takes uniform registers."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def allocate_bytes(size: int, alignment: int) -> Int32:
    """The address of the CTA's shared memory."""
    layout = cute.make_layout(size)
    return ptx.address_of(SmemAllocator().allocate_tensor(Uint8, layout, byte_alignment=alignment))


def prefix_sum(value: Int32, scratch: Int32, warps: int) -> tuple[Int32, Int32]:
    """The sum over lower threads, and over the CTA. `scratch` has a word for each warp."""
    before, own = ptx.warp_prefix_sum(value)
    lane, warp = cute.arch.lane_idx(), warp_number()
    ptx.store_shared(scratch + 4 * warp, [own])
    cute.arch.sync_threads()
    totals = ptx.select(lane < warps, ptx.load_shared(scratch + 4 * (lane & warps - 1))[0], 0)
    cute.arch.sync_threads()
    earlier, total = ptx.warp_prefix_sum(totals)
    return before + cute.arch.shuffle_sync(earlier, warp), total


def sync_warpgroup(number: Int32 | int) -> None:
    """Let the tensor cores see what its warps have written. It takes named barrier 1 + `number`."""
    ptx.fence_async_proxy()
    cute.arch.barrier(barrier_id=1 + number, number_of_threads=32 * WARPGROUP)


def any_in_warpgroup(number: Int32, condition: Boolean) -> Boolean:
    """It takes named barrier 1 + `number`. The vote tells ptxas that all lanes agree."""
    barrier = f"bar.red.or.pred p, $2, {32 * WARPGROUP}, p;"
    text = f"{{ .reg .pred p; setp.ne.s32 p, $1, 0; {barrier} selp.s32 $0, 1, 0, p; }}"
    return cute.arch.vote_any_sync(ptx.asm(text, condition, 1 + number, outputs=[Int32])[0] != 0)


def await_earlier_grid(arch: str) -> None:
    """Wait for the last launch's results, and let the next launch start."""
    if capability(arch) >= 90:
        ptx.asm("griddepcontrol.wait;")
        ptx.asm("griddepcontrol.launch_dependents;")


def publish_barriers() -> None:
    """Call from all threads, once one has initialized the barriers."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
