"""Asynchronous matrix products by one warpgroup, with 64 rows in the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup
from cutlass.utils import hopper_helpers

from . import ptx
from .swizzle import major_mode


class Described(NamedTuple):
    """A tile with its descriptor, which a product would otherwise work out from its address."""

    tile: cute.Tensor
    descriptor: Int64

    def moved(self, count: Int32, size: int) -> "Described":
        """The like of it, `count` times `size` bytes further on."""
        text = f"mad.wide.u32 $0, $2, {size >> 4}, $1;"
        [descriptor] = ptx.asm(text, self.descriptor, count, outputs=[Int64], pure=True)
        return Described(self.tile, descriptor)


Operand: TypeAlias = cute.Tensor | Described  # in shared memory


def _mma(a: Any, b: cute.Tensor) -> cute.TiledMma:
    in_shared, dtype = isinstance(a, cute.Tensor), b.element_type
    source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
    majors = major_mode(a) if in_shared else OperandMajorMode.K, major_mode(b)
    return hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, *majors, Float32, (1, 1, 1), (64, cute.size(b, mode=[0])), source
    )


def describe(tile: cute.Tensor) -> Described:
    """Neither word looks constant, so ptxas holds both, and steps through them in one addition."""
    mma = _mma(None, tile)
    fragment = mma.make_fragment_B(mma.get_slice(0).partition_B(tile))
    bits = tcgen05.smem_descriptor_to_int(fragment.iterator)
    low, high = Int32(bits), Int32(bits >> 32)
    words = map(cute.arch.make_warp_uniform, (low, high | low >> 31))
    return Described(tile, *ptx.asm("mov.b64 $0, {$1, $2};", *words, outputs=[Int64]))


def _tile(operand: Any) -> Any:
    return operand.tile if isinstance(operand, Described) else operand


def _with_descriptor(fragment: cute.Tensor, operand: Any) -> cute.Tensor:
    if not isinstance(operand, Described):
        return fragment
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(operand.descriptor), fragment.layout)


def start(
    result: cute.Tensor,
    first: Operand | Sequence[Int32],
    second: Operand,
    accumulate: bool = False,
    depth: range | None = None,
    continues: bool = False,
) -> None:
    """Start `result` (+)= first @ second.T. `second` may be transposed, and `first` in registers.

    With `depth`, only those columns of both count. A product that `continues` the last one, with no
    register written between them, needs no fence.
    """
    a, b = _tile(first), _tile(second)
    mma, dtype = _mma(a, b), b.element_type
    if isinstance(a, cute.Tensor):
        left = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
    else:
        left = cute.make_rmem_tensor(((32 // dtype.width, 2, 2), 1, len(a) // 4), dtype)
        words = cute.recast_tensor(left, Int32)
        for i, word in enumerate(a):
            words[i] = word
    right = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
    left, right = _with_descriptor(left, first), _with_descriptor(right, second)
    size, depth = 256 // dtype.width, depth or range(cute.size(b, mode=[1]))
    if not continues:
        warpgroup.fence()
    for i, k in enumerate(range(depth.start // size, depth.stop // size)):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or i > 0)
        cute.gemm(mma, result, left[None, None, k], right[None, None, k], result)
    warpgroup.commit_group()


def wait(pending: int = 0) -> None:
    """Wait for all but the last `pending` products."""
    warpgroup.wait_group(pending)
