"""Asynchronous matrix products by one warpgroup, with 64 rows in the result."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from .swizzle import major_mode


def start(
    result: cute.Tensor,
    a: cute.Tensor | Sequence[Int32],
    b: cute.Tensor,
    accumulate: bool = False,
    depth: range | None = None,
) -> None:
    """Start `result` (+)= a @ b.T. `b` is a tile or a transposed one; `a` may also be registers.

    With `depth`, only those columns of both count.
    """
    in_shared, dtype = isinstance(a, cute.Tensor), b.element_type
    source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
    majors = major_mode(a) if in_shared else OperandMajorMode.K, major_mode(b)
    mma = hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, *majors, Float32, (1, 1, 1), (64, cute.size(b, mode=[0])), source
    )
    if in_shared:
        left = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
    else:
        left = cute.make_rmem_tensor(((32 // dtype.width, 2, 2), 1, len(a) // 4), dtype)
        words = cute.recast_tensor(left, Int32)
        for i, word in enumerate(a):
            words[i] = word
    right = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
    size, depth = 256 // dtype.width, depth or range(cute.size(b, mode=[1]))
    warpgroup.fence()
    for i, k in enumerate(range(depth.start // size, depth.stop // size)):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or i > 0)
        cute.gemm(mma, result, left[None, None, k], right[None, None, k], result)
    warpgroup.commit_group()


def wait(pending: int = 0) -> None:
    """Wait for all but the last `pending` products."""
    warpgroup.wait_group(pending)
