"""The two matrix products of attention, for one warpgroup and its 64 rows."""

from collections.abc import Sequence

from cutlass import AddressSpace, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..catalog import Variant
from ..common import ptx

ROWS = 64
# 65,536 registers: three warpgroups that compute, and one that loads.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 160, 32


class Products(ptx.Static):
    """Tiles in shared memory are [rows, H], in panels of 64 channels with the 128-byte swizzle."""

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim and variant.block_size
        self.dtype = ptx.DTYPES[variant.dtype]
        self.head_dim, self.block_size = variant.head_dim, variant.block_size
        self.block_shape = (self.block_size, self.head_dim)
        self.block_bytes = 2 * self.block_size * self.head_dim
        self.query_bytes = 2 * ROWS * self.head_dim

    def _tile(self, address: Int32, rows: int) -> cute.Tensor:
        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype)
        layout = cute.tile_to_shape(atom, (rows, self.head_dim), order=(0, 1))
        pointer = cute.make_ptr(self.dtype, address, AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, self.dtype), layout.outer)

    def accumulator(self, columns: int) -> cute.Tensor:
        return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)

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
        shape = (ROWS, cute.size(b, mode=[0]))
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
        result = self.accumulator(self.block_size)
        a = query if isinstance(query, Sequence) else self._tile(query, ROWS)
        self._multiply(result, a, self._tile(key, self.block_size), OperandMajorMode.K, False)
        return result

    def weigh_values(
        self, sums: cute.Tensor, weights: Sequence[Int32], value: Int32, accumulate: bool
    ) -> None:
        """`sums` (+)= P @ V."""
        tile = self._tile(value, self.block_size)
        transposed = cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))
        self._multiply(sums, weights, transposed, OperandMajorMode.MN, accumulate)
