"""Fill a ring's slots with blocks of keys or values, from a cache of any format.

One warp starts the TMA loads. From a 16-bit cache they complete the slot. A quantized block lands
in its tile's first panel and signals `fetched`; the *wideners* then share its rows, widen them in
place and complete the slot. So they never wait for memory while the loader is ahead.
"""

import functools
from collections.abc import Mapping
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from . import ptx
from .pages import Chunk
from .pipeline import Ring, arrive_after_copies, load_block
from .swizzled import SwizzledTiles, chunk_offset
from .widen import SCALES

Parts = tuple[Chunk, Int32]  # from `locate_parts`
Targets = Mapping[str, Int32]  # the tiles of one slot, by "key" or "value"


def barrier_count(tiles: SwizzledTiles, slots: int) -> int:
    return slots * (3 if tiles.format else 2)


def initialize(tiles: SwizzledTiles, ring: Ring, consumers: Any, wideners: int) -> None:
    """Call from one thread. `wideners` only counts for a quantized cache."""
    ring.initialize(consumers, wideners if tiles.format else 1)
    for turn in range(ring.barriers.shape[0] if tiles.format else 0):
        cute.arch.mbarrier_init(ring.fetched(turn), 33 if tiles.format == "nvfp4" else 1)


@cute.jit
def _copy_scales(p: Any, name: Constexpr, rows: Constexpr, parts: Parts, tile: Int32) -> None:
    """They are too narrow for TMA."""
    part, size = parts
    for first in cutlass.range(0, rows, 32, unroll=1):
        row = first + ptx.fresh("laneid")
        lane, within = row >> Int32(cute.arch.bfind(size)), row & size - 1
        first_key, count = [cute.arch.shuffle_sync(x, lane) for x in part[:2]]
        offset = 8 * (Int64(first_key + within) * p.kv_heads + part.kv_head)
        source = getattr(p, f"{name}_block_scales") + offset
        ptx.copy_async_if(within < count, tile + chunk_offset(rows, row, SCALES), source, 8)


def load(
    p: Any, tiles: SwizzledTiles, parts: Parts, targets: Targets, ring: Ring, turn: Int32
) -> None:
    """Call from a whole warp, once the slot is empty."""
    arrived = ring.fetched(turn) if tiles.format else ring.full(turn)
    load_block(p, *parts, (tiles.block_size, tiles.data_bytes), targets, arrived)
    if tiles.format == "nvfp4":
        for name, tile in targets.items():
            _copy_scales(p, name, tiles.block_size, parts, tile)
        arrive_after_copies(ring.fetched(turn))


def widen(
    p: Any, tiles: SwizzledTiles, targets: Targets, ring: Ring, turn: Int32, warp: Any, warps: int
) -> None:
    """The share of one of `warps` wideners."""
    rows = 8 * warp, tiles.block_size, 8 * warps
    ring.wait_fetched(turn)
    for name, tile in targets.items():
        tiles.widen_rows(p, name, rows, functools.partial(chunk_offset, tiles.block_size), tile)
    ptx.fence_async_proxy()
    ring.publish(turn)
