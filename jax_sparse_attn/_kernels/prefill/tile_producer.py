"""The producer side of a tile kernel with TMA: claim tiles, announce runs, load what they need."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import Chunk
from ..cache.tiles import SwizzledTiles
from ..hardware import ptx
from ..hardware.pipeline import Ring, make_ring
from ..hardware.swizzle import SWIZZLE_CHANNELS
from ..hardware.tma import load_box
from ..variant import Tiling
from .params import ROUND_WORDS, AttendTiles
from .tiles import Run, locate_tile, read_run

uniform = cute.arch.make_warp_uniform
RUN_SLOTS = 4
STREAMS = 8  # the parts of a round that `_shuffled` takes in turn


class Feed(NamedTuple):
    """What the producer hands to the consumers, and the rings that guard it."""

    run_ring: Ring
    runs: cute.Tensor  # [Run's fields, slot]
    block_ring: Ring  # a step takes two turns: its keys, then its values
    steps: cute.Tensor  # [step_words, slot], written with the keys
    blocks: Int32  # the address of slot 0's tile
    query_barriers: cute.Tensor  # [2, crew]: a ring of one slot for each crew
    queries: Int32  # the address of crew 0's tile

    def query_ring(self, crew: Int32) -> Ring:
        return make_ring(self.query_barriers.iterator + 2 * crew, 1)

    def tile(self, turn: Int32, tiles: SwizzledTiles) -> Int32:
        return self.blocks + self.block_ring.slot(turn) * tiles.block_bytes

    def initialize(
        self, tiles: SwizzledTiles, readers: tuple[int, int, int], wideners: int
    ) -> None:
        """Call from one thread, with the numbers of warps that release runs, blocks and queries."""
        run_readers, block_readers, query_readers = readers
        self.run_ring.initialize(run_readers)
        block_loads.initialize(tiles, self.block_ring, block_readers, wideners)
        for crew in range(self.query_barriers.shape[1]):
            self.query_ring(crew).initialize(query_readers)

    def read_run(self, turn: Int32) -> Run:
        slot = self.run_ring.slot(turn)
        return Run(*(self.runs[i, slot] for i in range(len(Run._fields))))

    def await_steps(self, turn: Int32) -> Int32:
        """Wait for a run, and return its number of steps."""
        self.run_ring.wait_full(turn)
        return uniform(self.read_run(turn).steps)


class FeedLayout:
    """A feed's shared memory."""

    def __init__(self, tiling: Tiling, tiles: SwizzledTiles, ring_bytes: int) -> None:
        self.tiling, self.query_bytes = tiling, tiling.crews * tiles.query_bytes
        self.slots = slots = min(8, ring_bytes // tiles.block_bytes)
        tile_bytes = self.query_bytes + slots * tiles.block_bytes
        barriers = block_loads.barrier_count(tiles, slots)

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            steps: cute.struct.MemRange[Int32, slots * tiling.step_words]
            runs: cute.struct.MemRange[Int32, RUN_SLOTS * len(Run._fields)]
            run_ring: cute.struct.MemRange[Int64, 2 * RUN_SLOTS]
            block_ring: cute.struct.MemRange[Int64, barriers]
            query_rings: cute.struct.MemRange[Int64, 2 * tiling.crews]

        self.storage = Storage

    def open(self, storage: Any) -> Feed:
        queries = storage.tiles.data_ptr().toint()
        return Feed(
            make_ring(storage.run_ring.data_ptr(), RUN_SLOTS),
            storage.runs.get_tensor(cute.make_layout((len(Run._fields), RUN_SLOTS))),
            make_ring(storage.block_ring.data_ptr(), self.slots),
            storage.steps.get_tensor(cute.make_layout((self.tiling.step_words, self.slots))),
            queries + self.query_bytes,
            storage.query_rings.get_tensor(cute.make_layout((2, self.tiling.crews))),
            queries,
        )


@cute.jit
def _claim_tile(p: AttendTiles) -> Int32:
    """Only lane 0's result counts, so that nobody waits for it until it is broadcast."""
    claimed = Int32(0)
    if cute.arch.lane_idx() == 0:
        claimed = cute.arch.atomic_add(p.tile_counter.iterator, Int32(1))
    return claimed


def _shuffled(p: AttendTiles, index: Int32, crews: int) -> Int32:
    """In a round with many strays, claims go to several parts of it in turn.

    A sequence's early tiles are bound by their steps and its late ones by reading partial results,
    so they do best side by side.
    """
    first = p.this_round[0]
    tiles, slabs = (p.this_round[ROUND_WORDS + i] - p.this_round[i] for i in range(2))
    (place, stream), length = ptx.divide(index - first, STREAMS), ptx.divide(tiles, STREAMS)[0]
    shuffle = (ptx.divide(slabs, 4 * crews)[0] > tiles) & (place < length)
    return ptx.select(shuffle, first + stream * length + place, index)


@cute.jit
def _announce(feed: Feed, turn: Int32, run: Run) -> None:
    feed.run_ring.wait_empty(turn)
    if cute.arch.lane_idx() == 0:
        for i in range_constexpr(len(run)):
            feed.runs[i, feed.run_ring.slot(turn)] = run[i]
    feed.run_ring.publish(turn)


def _first_step(p: AttendTiles, feed: Feed, run: Run) -> Int32:
    return (run.first_slot + run.begin) * p.top_k * feed.steps.shape[0]


def _load_tile(
    p: AttendTiles,
    feed: Feed,
    name: str,
    turn: Int32,
    parts: block_loads.Parts,
    tiles: SwizzledTiles,
) -> None:
    block_loads.load(p, tiles, parts, {name: feed.tile(turn, tiles)}, feed.block_ring, turn)


def _step_keys(p: AttendTiles, feed: Feed, run: Run, step: Int32, block_size: int) -> Chunk:
    address = ptx.address_of(p.steps, _first_step(p, feed, run) + step * feed.steps.shape[0])
    block, extent = map(uniform, ptx.load_words_if(True, address, 2))
    return run.step_keys(block, extent, block_size)


@cute.jit
def _load_steps(p: AttendTiles, feed: Feed, run: Run, turn: Int32, tiles: Constexpr) -> None:
    """With their keys. Lane i copies word i of each step, and fetches it one step ahead."""
    lane, words, ring = cute.arch.lane_idx(), feed.steps.shape[0], feed.block_ring
    at = _first_step(p, feed, run) + lane
    word = ptx.load_if((lane < words) & (run.steps > 0), ptx.address_of(p.steps, at), Int32(0))
    for step in cutlass.range(run.steps, unroll=1):
        at += words
        more = (lane < words) & (step + 1 < run.steps)
        following = ptx.load_if(more, ptx.address_of(p.steps, at), Int32(0))
        block, extent = [cute.arch.shuffle_sync(word, i) for i in (0, 1)]
        parts = locate_parts(p, run.step_keys(block, extent, tiles.block_size), tiles.block_size)
        ring.wait_empty(turn)
        if lane < words:
            feed.steps[lane, ring.slot(turn)] = word
        _load_tile(p, feed, "key", turn, parts, tiles)
        if const_expr(tiles.format is not None):  # the other warps are busy widening
            ring.wait_empty(turn + 1)
            _load_tile(p, feed, "value", turn + 1, parts, tiles)
        word = following
        turn += 2


@cute.jit
def _load_values(p: AttendTiles, feed: Feed, run: Run, turn: Int32, tiles: Constexpr) -> None:
    """With small pages, one warp could not issue the loads for both keys and values in time."""
    for step in cutlass.range(run.steps, unroll=1):
        parts = locate_parts(p, _step_keys(p, feed, run, step, tiles.block_size), tiles.block_size)
        feed.block_ring.wait_empty(turn + 2 * step + 1)
        _load_tile(p, feed, "value", turn + 2 * step + 1, parts, tiles)


@cute.jit
def _widen_steps(
    p: AttendTiles,
    feed: Feed,
    run: Run,
    turn: Int32,
    tiles: Constexpr,
    warp: Int32,
    warps: Constexpr,
) -> None:
    for _ in cutlass.range(run.steps, unroll=1):
        for i in range_constexpr(2):
            target = {("key", "value")[i]: feed.tile(turn + i, tiles)}
            block_loads.widen(p, tiles, target, feed.block_ring, turn + i, warp, warps)
        turn += 2


@cute.jit
def produce_runs(p: AttendTiles, feed: Feed, crews: Constexpr, tiles: Constexpr) -> None:
    """One warp's whole life. Tiles differ in cost, so blocks claim them from a counter."""
    run_turn, block_turn = Int32(0), Int32(0)
    first, end = uniform(p.this_round[0]), uniform(p.this_round[ROUND_WORDS])
    index = first + cute.arch.block_idx()[0]
    while index < end:
        claimed = _claim_tile(p)
        tile, begin = locate_tile(p, uniform(_shuffled(p, index, crews)), crews), Int32(0)
        while begin < tile.tokens:
            run = Run(*map(uniform, read_run(p, tile, begin)))
            _announce(feed, run_turn, run)
            _load_steps(p, feed, run, block_turn, tiles)
            run_turn += 1
            block_turn += 2 * run.steps
            begin = run.end
        index = first + cute.arch.grid_dim()[0] + cute.arch.shuffle_sync(claimed, 0)
    _announce(feed, run_turn, Run(*[Int32(-1)] * len(Run._fields)))


@cute.jit
def load_queries(p: AttendTiles, feed: Feed, crews: list[Int32], tiles: Constexpr) -> None:
    """One warp's whole life: these crews' queries for each run, then values or widened blocks."""
    turn, block_turn = Int32(0), Int32(0)
    while feed.await_steps(turn) >= 0:
        run = Run(*map(uniform, feed.read_run(turn)))
        feed.run_ring.release(turn)
        for c in range_constexpr(len(crews)):
            feed.query_ring(crews[c]).wait_empty(turn)
            with cute.arch.elect_one():
                _load_crew_queries(p, feed, run, crews[c], tiles)
        if const_expr(tiles.format is not None):
            warps = feed.query_barriers.shape[1] // len(crews)
            _widen_steps(p, feed, run, block_turn, tiles, crews[0], warps)
        elif crews[0] == 0:
            _load_values(p, feed, run, block_turn, tiles)
        block_turn += 2 * run.steps
        turn += 1


def _load_crew_queries(
    p: AttendTiles, feed: Feed, run: Run, crew: Int32, tiles: SwizzledTiles
) -> None:
    full, query = feed.query_ring(crew).full(0), feed.queries + crew * tiles.query_bytes
    cute.arch.mbarrier_arrive_and_expect_tx(full, 2 * tiles.head_dim * p.group * p.crew_tokens)
    head, token = run.kv_head * p.group, run.first_query + crew * p.crew_tokens
    for channel in range(0, tiles.head_dim, SWIZZLE_CHANNELS):
        load_box(p.query_map, (channel, head, token), query + 2 * channel * tiles.rows, full)
