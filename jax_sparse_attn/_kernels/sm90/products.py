"""The two matrix products of attention, for one warpgroup and its 64 rows."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..common import fragments
from ..common.swizzled import SwizzledTiles

# 65,536 registers: three warpgroups that compute, and one that loads.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 160, 32


class Products(SwizzledTiles):
    def _multiply(
        self,
        result: cute.Tensor,
        a: cute.Tensor | Sequence[Int32],
        b: cute.Tensor,
        b_major: OperandMajorMode,
        accumulate: bool,
    ) -> None:
        """`result` (+)= a @ b.T, and wait for it. `a` is a tile, or registers."""
        in_shared = isinstance(a, cute.Tensor)
        source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
        shape = (self.rows, cute.size(b, mode=[0]))
        mma = hopper_helpers.make_trivial_tiled_mma(
            self.dtype, self.dtype, OperandMajorMode.K, b_major, Float32, (1, 1, 1), shape, source
        )
        if in_shared:
            left = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        else:
            left = cute.make_rmem_tensor(((2, 2, 2), 1, len(a) // 4), self.dtype)
            words = cute.recast_tensor(left, Int32)
            for i, word in enumerate(a):
                words[i] = word
        right = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        warpgroup.fence()
        for k in range(cute.size(right, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
            cute.gemm(mma, result, left[None, None, k], right[None, None, k], result)
        warpgroup.commit_group()
        warpgroup.wait_group(0)

    def scores(self, query: Int32 | Sequence[Int32], key: Int32) -> cute.Tensor:
        """Q @ K.T, for queries at a shared-memory address or in registers."""
        result = fragments.accumulator(self.block_size)
        a = query if isinstance(query, Sequence) else self.tile(query, self.rows)
        self._multiply(result, a, self.tile(key, self.block_size), OperandMajorMode.K, False)
        return result

    def weigh_values(
        self, sums: cute.Tensor, weights: Sequence[Int32], value: Int32, accumulate: bool
    ) -> None:
        """`sums` (+)= P @ V."""
        b = self.transposed_block(value)
        self._multiply(sums, weights, b, OperandMajorMode.MN, accumulate)
