"""Tiles in shared memory as TMA writes them and as wgmma and tcgen05 read them."""

from collections.abc import Sequence
from typing import Any

from cutlass import AddressSpace, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode

from . import ptx

SWIZZLE_CHANNELS = 64  # 16-bit channels in a 128-byte swizzled row; wider tiles are split


def swizzled_tile(
    dtype: Any,
    address: Int32,
    rows: int,
    columns: int,
    panel_rows: int | None = None,
    alignment: int = 1024,
) -> cute.Tensor:
    """[rows, columns], in panels of 128 bytes. Give `panel_rows` for part of a taller tile."""
    row = 16 * SWIZZLE_CHANNELS // dtype.width
    width = min(columns, row)
    shape = ((8, rows // 8), (width, columns // width))
    layout = cute.make_layout(shape, stride=((row, 8 * row), (1, row * (panel_rows or rows))))
    pointer = cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=alignment)
    return cute.make_tensor(cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3), dtype), layout)


def half_panel(dtype: Any, address: Int32, rows: int) -> cute.Tensor:
    """[rows, 32], with a swizzle of its own for rows of 64 bytes."""
    layout = cute.make_layout(((8, rows // 8), (32, 1)), stride=((32, 256), (1, 0)))
    pointer = cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=512)
    return cute.make_tensor(cute.recast_ptr(pointer, cute.make_swizzle(2, 4, 3), dtype), layout)


def store_half_panel(tile: Int32, first_row: Int32, words: Sequence[Int32]) -> None:
    """Write a warp tile, given as a left operand."""
    lane = cute.arch.lane_idx()
    offset = 64 * (first_row + (lane & 15)) + 16 * ((lane >> 4 ^ lane >> 1) & 3)
    for i in range(2):
        ptx.store_matrices(tile + (offset ^ 32 * i), words[4 * i : 4 * i + 4])


def transposed(tile: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))


def major_mode(tile: cute.Tensor) -> OperandMajorMode:
    along_depth = cute.coalesce(tile.layout, target_profile=(1, 1)).stride[1]
    return OperandMajorMode.K if cute.flatten_to_tuple(along_depth)[0] == 1 else OperandMajorMode.MN


def store_warp_tile(
    tile: Int32, first_row: Int32, words: Sequence[Int32], first_column: Int32 | int = 0
) -> None:
    """Write a left operand within a tile's first panel, from a multiple of its width on."""
    lane = ptx.fresh("laneid")
    first = tile + chunk_offset(0, first_row + (lane & 15), (first_column >> 3) + (lane >> 4))
    for k in range(0, len(words), 4):
        ptx.store_matrices(first ^ 8 * k, words[k : k + 4])


def load_warp_tile(tile: Int32, first_row: Int32, panel_rows: int, columns: int) -> list[Int32]:
    """Read a left operand."""
    row, upper = first_row + (ptx.fresh("laneid") & 15), ptx.fresh("laneid") >> 4
    offsets = [chunk_offset(panel_rows, row, k // 8 + upper) for k in range(0, columns, 16)]
    return [word for offset in offsets for word in ptx.load_matrices(tile + offset)]


def chunk_offset(panel_rows: int, row: Int32, chunk: Int32) -> Int32:
    """Where a row's 16-byte chunk lies in a tile."""
    return (chunk >> 3) * (128 * panel_rows) + 128 * row + 16 * ((chunk ^ row) & 7)
