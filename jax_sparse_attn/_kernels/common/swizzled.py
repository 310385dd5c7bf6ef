"""Tiles in shared memory as TMA writes them and as wgmma and tcgen05 read them."""

from cutlass import AddressSpace, Int32, cute

from ..catalog import Variant
from . import ptx
from .pipeline import SWIZZLE_CHANNELS


class SwizzledTiles(ptx.Static):
    """A tile is [rows, H], in panels of 64 channels with the 128-byte swizzle."""

    def __init__(self, variant: Variant) -> None:
        assert variant.family and variant.dtype and variant.head_dim and variant.block_size
        self.dtype, self.rows = ptx.DTYPES[variant.dtype], variant.family.tiling.rows
        self.head_dim, self.block_size = variant.head_dim, variant.block_size
        self.block_shape = (self.block_size, self.head_dim)
        self.block_bytes = 2 * self.block_size * self.head_dim
        self.query_bytes = 2 * self.rows * self.head_dim

    def tile(self, address: Int32, rows: int) -> cute.Tensor:
        atom = cute.make_layout((8, SWIZZLE_CHANNELS), stride=(SWIZZLE_CHANNELS, 1))
        layout = cute.tile_to_shape(atom, (rows, self.head_dim), order=(0, 1))
        pointer = cute.make_ptr(self.dtype, address, AddressSpace.smem, assumed_align=1024)
        swizzled = cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3), self.dtype)
        return cute.make_tensor(swizzled, layout)

    def transposed_block(self, address: Int32) -> cute.Tensor:
        tile = self.tile(address, self.block_size)
        return cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))

    def query_offset(self, row: Int32, chunk: Int32) -> Int32:
        """Where 16-byte chunk `chunk` of a row lies in a crew's queries."""
        return (chunk >> 3) * (128 * self.rows) + 128 * row + 16 * ((chunk ^ row) & 7)
