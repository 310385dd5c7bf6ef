"""Tiles in shared memory as TMA writes them and as wgmma and tcgen05 read them."""

from cutlass import AddressSpace, Int32, cute

from ..catalog import Variant
from . import ptx
from .pipeline import SWIZZLE_CHANNELS


def swizzled_tile(
    dtype: type, address: Int32, rows: int, columns: int, panel_rows: int | None = None
) -> cute.Tensor:
    """[rows, columns], in panels of 64 columns. Give `panel_rows` for part of a taller tile."""
    shape = ((8, rows // 8), (SWIZZLE_CHANNELS, columns // SWIZZLE_CHANNELS))
    panel = SWIZZLE_CHANNELS * (panel_rows or rows)
    layout = cute.make_layout(shape, stride=((SWIZZLE_CHANNELS, 8 * SWIZZLE_CHANNELS), (1, panel)))
    pointer = cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3), dtype), layout)


def transposed(tile: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))


def chunk_offset(panel_rows: int, row: Int32, chunk: Int32) -> Int32:
    """Where a row's 16-byte chunk lies in a tile."""
    return (chunk >> 3) * (128 * panel_rows) + 128 * row + 16 * ((chunk ^ row) & 7)


class SwizzledTiles(ptx.Static):
    """A variant's tiles, which are [rows, H]."""

    def __init__(self, variant: Variant) -> None:
        assert variant.family and variant.dtype and variant.head_dim and variant.block_size
        self.dtype, self.rows = ptx.DTYPES[variant.dtype], variant.family.tiling.rows
        self.head_dim, self.block_size = variant.head_dim, variant.block_size
        self.block_shape = (self.block_size, self.head_dim)
        self.block_bytes = 2 * self.block_size * self.head_dim
        self.query_bytes = 2 * self.rows * self.head_dim

    def tile(self, address: Int32, rows: int) -> cute.Tensor:
        return swizzled_tile(self.dtype, address, rows, self.head_dim)

    def transposed_block(self, address: Int32) -> cute.Tensor:
        return transposed(self.tile(address, self.block_size))
