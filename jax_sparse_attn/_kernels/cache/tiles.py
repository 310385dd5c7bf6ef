"""A variant's tiles of queries, keys and values, swizzled for wgmma and tcgen05."""

from functools import partial
from typing import Any

from cutlass import Int32, cute

from ..hardware.swizzle import chunk_offset, swizzled_tile, transposed
from ..variant import Variant
from .reader import CacheReader


class SwizzledTiles(CacheReader):
    """A variant's tiles, which are [rows, H]."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        assert variant.family
        self.rows, self.block_size = variant.family.tiling.rows, variant.block_size or 128
        self.block_shape = (self.block_size, self.head_dim)
        self.block_bytes = 2 * self.block_size * self.head_dim
        self.loaders_dequantize = self.quantized  # unless a family has warps for that alone
        self.query_bytes = self.rows * max(2 * self.query_width, 128)
        keeps_bytes = self.narrow and not self.scale_bytes  # block scales lie in the second panel
        self.key_bytes = 128 * self.block_size if keeps_bytes else self.block_bytes

    def tile(self, address: Int32, rows: int) -> cute.Tensor:
        return swizzled_tile(self.operand, address, rows, self.head_dim)

    def prepare_tile(self, key_scale: Any, name: str, tile: Int32, warp: Any, warps: int) -> None:
        """The share of one of `warps` warps in readying a fetched block for its product."""
        rows, place = (8 * warp, self.block_size, 8 * warps), partial(chunk_offset, self.block_size)
        self.dequantize_rows(key_scale, name, rows, place, tile)

    def transposed_values(self, address: Int32) -> cute.Tensor:
        return transposed(swizzled_tile(self.values.dtype, address, *self.block_shape))
