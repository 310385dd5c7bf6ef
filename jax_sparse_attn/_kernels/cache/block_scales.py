"""NVFP4's scales for tcgen05, which multiplies such tiles as they are stored.

The scales of row r lie in lane r % 32 of every quarter of tensor memory, in column r // 32 of four
for each 64 channels. They have no sign there, so a negative one passes its sign to its codes.
"""

from typing import Any

from cutlass import Constexpr, Int32, cute

from ..hardware import ptx
from ..hardware import tensor_memory as tmem
from ..hardware.swizzle import chunk_offset
from .formats import FP8_SIGNS

SCALE_COLUMNS = 8  # of a tile of 128 rows and 128 channels
SPARE_VECTOR = 4  # the first of a tile's row that holds no codes
_FP4_SIGNS = -0x77777778


def _negate_blocks(tile: Int32, row: Int32, signs: list[Int32]) -> None:
    for block in range(8):
        address = tile + chunk_offset(0, row, Int32(block // 2)) + block % 2 * 8
        flip = ptx.select(signs[block // 4] >> block % 4 * 8 & 128 != 0, Int32(_FP4_SIGNS), 0)
        ptx.store_shared(address, [word ^ flip for word in ptx.load_shared(address, 2)])


@cute.jit
def hold_scales(
    tile: Int32, vector: Constexpr, address: Int32, warp: Int32, negate: Any = False
) -> None:
    """Move a tile's scales from each row's `vector` to tensor memory. Call from a warpgroup."""
    lane, quarter = cute.arch.lane_idx(), warp & 3
    first = tile + chunk_offset(tmem.LANES, lane, Int32(vector))
    scales = [ptx.load_shared(first + 128 * row, 2) for row in range(0, tmem.LANES, 32)]
    flip = ptx.select(negate, Int32(FP8_SIGNS), 0)
    signs = [(x ^ flip) & FP8_SIGNS for x in ptx.load_shared(first + 128 * 32 * quarter, 2)]
    if signs[0] | signs[1] != 0:
        _negate_blocks(tile, 32 * quarter + lane, signs)
    cute.arch.sync_warp()
    tmem.fence_after_sync()
    words = [row[half] & ~FP8_SIGNS for half in range(2) for row in scales]
    tmem.store_lanes(tmem.warp_tile_address(address, 32 * quarter), words)
    tmem.await_stores()
    tmem.fence_before_sync()
    ptx.fence_async_proxy()
