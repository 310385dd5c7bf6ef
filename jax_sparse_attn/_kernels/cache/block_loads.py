"""Fill a pipeline's stages with blocks of keys or values, from a cache of any format.

One warp starts the TMA loads. From a 16-bit cache they complete the stage. A quantized block lands
in its tile's first panel and signals `fetched`; the *dequantizers* then share its rows, dequantize
them in place and complete the stage. So they never wait for memory while the loader is ahead.
"""

from collections.abc import Mapping
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, range_constexpr

from ..hardware import ptx
from ..hardware.pipeline import BULK, Pipeline, arrive_after_copies, copy_arrivals, expect_bytes
from ..hardware.swizzle import chunk_offset
from ..hardware.tma import load_box
from .pages import Chunk, head_offset, locate
from .params import Cache, FlatCache, Pages
from .reader import SCALES, row_hint
from .tiles import SwizzledTiles

Parts = tuple[Chunk, Int32]  # from `locate_parts`
Targets = Mapping[str, Int32]  # the tiles of one stage, by "key" or "value"


def _in_pool(cache: Cache | FlatCache, name: str, part: Chunk) -> Chunk:
    """Its first token in memory, and in place of its head that head's row of a token."""
    if isinstance(cache, FlatCache):
        return part
    tokens, row = head_offset(cache.heads, name, part.kv_head)
    return Chunk(part.first_key + tokens, part.count, row)


def _row(cache: Cache | FlatCache, name: str, part: Chunk) -> Int64:
    first_key, _, row = _in_pool(cache, name, part)
    return Int64(first_key) * cache.token_rows + row


@cute.jit
def _copy_part(
    cache: Cache | FlatCache,
    part: Chunk,
    first_row: Int32,
    size: Any,
    shape: Constexpr,
    tiles: Mapping[str, Int32],
) -> None:
    """The warp does what TMA would, and waits for it."""
    (rows, head_bytes), lane = shape, ptx.fresh("laneid")
    for row in cutlass.range(lane >> 3, size, 4, unroll=1):
        byte = 16 * (lane & 7)
        at, inside = 128 * (first_row + row) + (byte ^ 16 * (row & 7)), row < part.count
        for i in range_constexpr(len(tiles) * _panels(head_bytes)):
            name, panel = list(tiles)[i % len(tiles)], i // len(tiles)
            target, array = tiles[name] + 128 * panel * rows + at, getattr(cache, name)
            source = _row(cache, name, part.after(row)) * head_bytes + byte
            live, address = inside & (byte < head_bytes), array + source + 128 * panel
            ptx.copy_async_if(live, target, address, 16, row_hint(head_bytes))
    ptx.asm("cp.async.wait_all;")
    ptx.fence_async_proxy()


def _panels(head_bytes: int) -> int:
    return -(-head_bytes // 128)


@cute.jit
def load_block(
    cache: Cache | FlatCache,
    part: Chunk,
    size: Any,
    shape: Constexpr,
    tiles: Mapping[str, Int32],
    full: cute.Pointer,
) -> None:
    """Fill the tiles of "key" or "value", and arrive once. Call from a whole warp.

    `shape` is a tile's rows, and a head's bytes in the cache. Lane i loads its `part` into the
    `size` rows from row i * size on. A map has two row axes of equal stride, one only `size` long.
    Starting part-way along the short axis puts the unwanted rows out of bounds, where TMA writes
    zeros without reading: NaN past a sequence's end never reaches the chip. A part that ends within
    the array's first `size` rows would start before the long axis does, so the warp copies it. Only
    a block's last part can be that short. A view's offsets only move a part further from the start.
    """
    (rows, head_bytes), row = shape, cute.arch.lane_idx() * size
    panels, along = _panels(head_bytes), part.first_key + part.count - size
    early = (row < rows) & (part.count > 0) & (along < 0)
    copied = cute.arch.vote_ballot_sync(early)
    if copied != 0:
        lane = Int32(cute.arch.bfind(Uint32(copied)))
        first_key, count = [cute.arch.shuffle_sync(x, lane) for x in part[:2]]
        _copy_part(cache, Chunk(first_key, count, part.kv_head), lane * size, size, shape, tiles)
    expect_bytes(full, 128 * panels * len(tiles) * (rows - ptx.select(copied != 0, size, Int32(0))))
    if (row < rows) & ~early:
        for i in range_constexpr(len(tiles) * panels):
            name, panel = list(tiles)[i // panels], i % panels
            own = _in_pool(cache, name, Chunk(along, part.count, part.kv_head))
            at = (0, size - part.count, own.kv_head * panels + panel, own.first_key)
            target = tiles[name] + 128 * (panel * rows + row)
            load_box(getattr(cache, f"{name}_map"), at, target, full)


def locate_parts(pages: Pages, chunk: Chunk, rows: int) -> tuple[Chunk, Int32]:
    """The `part` and `size` for `load_block`: a page, or the whole tile if that is smaller."""
    size = ptx.select(pages.shift > 0, cutlass.min(Int32(1) << pages.shift, rows), rows)
    inside = chunk._replace(count=cutlass.min(chunk.count, rows))
    return locate(pages, inside.after(cute.arch.lane_idx() * size), size), size


def barrier_count(tiles: SwizzledTiles, stages: int) -> int:
    return stages * (3 if tiles.quantized else 2)


def initialize(tiles: SwizzledTiles, pipeline: Pipeline, consumers: Any, dequantizers: int) -> None:
    """Call from one thread. `dequantizers` only counts for a quantized cache."""
    pipeline.initialize(consumers, dequantizers if tiles.quantized else BULK)
    fetches = BULK + (copy_arrivals(1) if tiles.scale_bytes else 0)
    for turn in range(pipeline.barriers.shape[0] if tiles.quantized else 0):
        cute.arch.mbarrier_init(pipeline.fetched(turn), fetches)


@cute.jit
def _copy_scales(cache: Cache, name: Constexpr, rows: Constexpr, parts: Parts, tile: Int32) -> None:
    """They are too narrow for TMA."""
    part, size = parts
    for first in cutlass.range(0, rows, 32, unroll=1):
        row = first + ptx.fresh("laneid")
        lane, within = row >> Int32(cute.arch.bfind(size)), row & size - 1
        first_key, count = [cute.arch.shuffle_sync(x, lane) for x in part[:2]]
        offset = 8 * _row(cache, name, Chunk(first_key + within, count, part.kv_head))
        source = getattr(cache, f"{name}_block_scales") + offset
        ptx.copy_async_if(within < count, tile + chunk_offset(rows, row, SCALES), source, 8)


def load(
    cache: Cache,
    tiles: SwizzledTiles,
    parts: Parts,
    targets: Targets,
    pipeline: Pipeline,
    turn: Int32,
) -> None:
    """Call from a whole warp, once the stage is empty."""
    arrived = pipeline.fetched(turn) if tiles.quantized else pipeline.full(turn)
    load_block(cache, *parts, (tiles.block_size, tiles.data_bytes), targets, arrived)
    if tiles.scale_bytes:
        for name, tile in targets.items():
            _copy_scales(cache, name, tiles.block_size, parts, tile)
        arrive_after_copies(pipeline.fetched(turn))


def dequantize(
    key_scale: Float32,
    tiles: SwizzledTiles,
    targets: Targets,
    pipeline: Pipeline,
    turn: Int32,
    warp: Any,
    warps: int,
) -> None:
    """The share of one of `warps` dequantizers."""
    pipeline.wait_fetched(turn)
    for name, tile in targets.items():
        tiles.prepare_tile(key_scale, name, tile, warp, warps)
    ptx.fence_async_proxy()
    pipeline.publish(turn)
