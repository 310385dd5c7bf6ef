"""The producer side of a tile kernel with TMA: claim tiles, announce spans, load what they need."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import Chunk
from ..cache.reader import read_key_scale
from ..cache.tiles import SwizzledTiles
from ..hardware import ptx
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, make_pipeline
from ..hardware.swizzle import SWIZZLE_CHANNELS
from ..hardware.tma import load_box, prefetch_box
from ..variant import Tiling
from . import partials
from .params import ROUND_WORDS, AttendTiles
from .tiles import Span, complete_step, dense_keys, locate_tile, read_span, step_stride
from .warp_tile import WarpTile

uniform = cute.arch.make_warp_uniform
SPAN_STAGES = 4
STREAMS = 8  # the parts of a round that `_shuffled` takes in turn


class Feed(NamedTuple):
    """What the producer hands to the consumers, and the pipelines that guard it."""

    span_pipeline: Pipeline
    spans: cute.Tensor  # [Span's fields, stage]
    block_pipeline: Pipeline  # a step takes two turns: its keys, then its values
    steps: cute.Tensor  # [step_words, stage], written with the keys
    blocks: Int32  # the address of stage 0's tile
    query_barriers: cute.Tensor  # [2, consumer]: a pipeline of one stage for each consumer
    queries: Int32  # the address of consumer 0's tile

    def query_pipeline(self, consumer: Int32) -> Pipeline:
        return make_pipeline(self.query_barriers.iterator + 2 * consumer, 1)

    def tile(self, turn: Int32, tiles: SwizzledTiles) -> Int32:
        stage, spared = self.block_pipeline.stage(turn), tiles.block_bytes - tiles.key_bytes
        return self.blocks + stage * tiles.block_bytes - (stage + 1 >> 1) * spared

    def initialize(
        self, tiles: SwizzledTiles, readers: tuple[int, int, int], dequantizers: int
    ) -> None:
        """Call from one thread, with how many warps release spans, blocks and queries."""
        span_readers, block_readers, query_readers = readers
        self.span_pipeline.initialize(span_readers)
        block_loads.initialize(tiles, self.block_pipeline, block_readers, dequantizers)
        for consumer in range(self.query_barriers.shape[1]):
            self.query_pipeline(consumer).initialize(query_readers)

    def read_span(self, turn: Int32) -> Span:
        stage = self.span_pipeline.stage(turn)
        return Span(*(self.spans[i, stage] for i in range(len(Span._fields))))

    def hidden(
        self, p: AttendTiles, turn: Int32, warp_tile: WarpTile, first_key: Int32
    ) -> Callable[[], list[Int32]]:
        """For `online_softmax.mask_step`: few steps need it, so it is not held in registers."""
        return lambda: warp_tile.hidden(p, self.read_span(turn), first_key)

    def await_steps(self, turn: Int32) -> Int32:
        """Wait for a span, and return its number of steps."""
        self.span_pipeline.wait_full(turn)
        return uniform(self.read_span(turn).steps)


class FeedLayout:
    """A feed's shared memory."""

    def __init__(self, tiling: Tiling, tiles: SwizzledTiles, pipeline_bytes: int) -> None:
        self.tiling, self.query_bytes = tiling, tiling.consumers * tiles.query_bytes
        step_bytes = tiles.key_bytes + tiles.block_bytes
        if tiles.narrow:  # keys take the even stages, and what the queries spare is more room
            stages = 2 * ((pipeline_bytes + self.query_bytes) // step_bytes)
        else:
            stages = pipeline_bytes // tiles.block_bytes
        self.stages = stages = min(8, stages)
        tile_bytes = self.query_bytes + stages * step_bytes // 2
        barriers = block_loads.barrier_count(tiles, stages)

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            steps: cute.struct.MemRange[Int32, stages * tiling.step_words]
            spans: cute.struct.MemRange[Int32, SPAN_STAGES * len(Span._fields)]
            span_pipeline: cute.struct.MemRange[Int64, 2 * SPAN_STAGES]
            block_pipeline: cute.struct.MemRange[Int64, barriers]
            query_pipelines: cute.struct.MemRange[Int64, 2 * tiling.consumers]

        self.storage = Storage

    def open(self, storage: Any) -> Feed:
        queries = storage.tiles.data_ptr().toint()
        return Feed(
            make_pipeline(storage.span_pipeline.data_ptr(), SPAN_STAGES),
            storage.spans.get_tensor(cute.make_layout((len(Span._fields), SPAN_STAGES))),
            make_pipeline(storage.block_pipeline.data_ptr(), self.stages),
            storage.steps.get_tensor(cute.make_layout((self.tiling.step_words, self.stages))),
            queries + self.query_bytes,
            storage.query_pipelines.get_tensor(cute.make_layout((2, self.tiling.consumers))),
            queries,
        )


@cute.jit
def _claim_tile(p: AttendTiles) -> Int32:
    """Only lane 0's result counts, so that nobody waits for it until it is broadcast."""
    claimed = Int32(0)
    if cute.arch.lane_idx() == 0:
        claimed = cute.arch.atomic_add(p.tile_counter.iterator, Int32(1))
    return claimed


def _round_sizes(p: AttendTiles) -> list[Int32]:
    """Its tiles, and its gathered tiles."""
    return [p.this_round[ROUND_WORDS + i] - p.this_round[i] for i in range(2)]


def round_has_strays(p: AttendTiles) -> Boolean:
    return uniform(_round_sizes(p)[1]) > 0


def _shuffled(p: AttendTiles, index: Int32, consumers: int) -> Int32:
    """In a round with many strays, claims go to several parts of it in turn.

    A sequence's early tiles are bound by their steps and its late ones by reading partial results,
    so they do best side by side.
    """
    first = p.this_round[0]
    tiles, gathered_tiles = _round_sizes(p)
    (place, stream), length = ptx.divide(index - first, STREAMS), ptx.divide(tiles, STREAMS)[0]
    shuffle = (ptx.divide(gathered_tiles, 4 * consumers)[0] > tiles) & (place < length)
    return ptx.select(shuffle, first + stream * length + place, index)


@cute.jit
def _announce(feed: Feed, turn: Int32, span: Span) -> None:
    feed.span_pipeline.wait_empty(turn)
    if cute.arch.lane_idx() == 0:
        for i in range_constexpr(len(span)):
            feed.spans[i, feed.span_pipeline.stage(turn)] = span[i]
    feed.span_pipeline.publish(turn)


def _first_step(p: AttendTiles, feed: Feed, span: Span) -> Int32:
    return (span.first_slot + span.begin) * p.top_k * feed.steps.shape[0]


def _load_tile(
    p: AttendTiles,
    feed: Feed,
    name: str,
    turn: Int32,
    parts: block_loads.Parts,
    tiles: SwizzledTiles,
) -> None:
    block_loads.load(
        p.cache, tiles, parts, {name: feed.tile(turn, tiles)}, feed.block_pipeline, turn
    )


def _step_keys(p: AttendTiles, feed: Feed, span: Span, step: Int32, block_size: int) -> Chunk:
    at = _first_step(p, feed, span) + step * step_stride(p, feed.steps.shape[0])
    block, extent = map(uniform, ptx.load_words_if(True, ptx.address_of(p.steps, at), 2))
    dense = dense_keys(span, block, extent, step, block_size)[1]
    pairs = zip(dense, span.step_keys(block, extent, block_size), strict=True)
    return Chunk(*(ptx.select(p.is_dense != 0, *pair) for pair in pairs))


@cute.jit
def _load_steps(p: AttendTiles, feed: Feed, span: Span, turn: Int32, tiles: Constexpr) -> None:
    """With their keys. Lane i copies word i of each step, and fetches it one step ahead."""
    lane, words, pipeline = cute.arch.lane_idx(), feed.steps.shape[0], feed.block_pipeline
    at = _first_step(p, feed, span) + lane
    word = ptx.load_if((lane < words) & (span.steps > 0), ptx.address_of(p.steps, at), Int32(0))
    for step in cutlass.range(span.steps, unroll=1):
        at += step_stride(p, words)
        more = (lane < words) & (step + 1 < span.steps)
        following = ptx.load_if(more, ptx.address_of(p.steps, at), Int32(0))
        word = complete_step(p, span, word, step, tiles.block_size)
        block, extent = [cute.arch.shuffle_sync(word, i) for i in (0, 1)]
        parts = locate_parts(
            p.cache.pages, span.step_keys(block, extent, tiles.block_size), tiles.block_size
        )
        pipeline.wait_empty(turn)
        if lane < words:
            feed.steps[lane, pipeline.stage(turn)] = word
        _load_tile(p, feed, "key", turn, parts, tiles)
        if const_expr(tiles.loaders_dequantize):  # so they have no time for this
            pipeline.wait_empty(turn + 1)
            _load_tile(p, feed, "value", turn + 1, parts, tiles)
        word = following
        turn += 2


@cute.jit
def _load_values(p: AttendTiles, feed: Feed, span: Span, turn: Int32, tiles: Constexpr) -> None:
    """With small pages, one warp could not issue the loads for both keys and values in time."""
    for step in cutlass.range(span.steps, unroll=1):
        parts = locate_parts(
            p.cache.pages, _step_keys(p, feed, span, step, tiles.block_size), tiles.block_size
        )
        feed.block_pipeline.wait_empty(turn + 2 * step + 1)
        _load_tile(p, feed, "value", turn + 2 * step + 1, parts, tiles)


@cute.jit
def _dequantize_steps(
    p: AttendTiles,
    feed: Feed,
    steps: Int32,
    turn: Int32,
    tiles: Constexpr,
    warp: Int32,
    warps: Constexpr,
) -> None:
    """Where rows do not divide evenly, the first warp takes more keys and the last more values."""
    key_scale = read_key_scale(p.cache)
    for _ in cutlass.range(steps, unroll=1):
        for i in range_constexpr(2):
            target = {("key", "value")[i]: feed.tile(turn + i, tiles)}
            share = warps - 1 - warp if const_expr(i and tiles.block_size % warps) else warp
            block_loads.dequantize(
                key_scale, tiles, target, feed.block_pipeline, turn + i, share, warps
            )
        turn += 2


@cute.jit
def produce_spans(p: AttendTiles, feed: Feed, consumers: Constexpr, tiles: Constexpr) -> None:
    """One warp's whole life. Tiles differ in cost, so CTAs claim them from a counter."""
    span_turn, block_turn = Int32(0), Int32(0)
    first, end = uniform(p.this_round[0]), uniform(p.this_round[ROUND_WORDS])
    index = first + cute.arch.block_idx()[0]
    while index < end:
        claimed = _claim_tile(p)
        tile, begin = locate_tile(p, uniform(_shuffled(p, index, consumers)), consumers), Int32(0)
        while begin < tile.tokens:
            span = Span(*map(uniform, read_span(p, tile, begin)))
            _announce(feed, span_turn, span)
            _load_steps(p, feed, span, block_turn, tiles)
            span_turn += 1
            block_turn += 2 * span.steps
            begin = span.end
        index = first + cute.arch.grid_dim()[0] + cute.arch.shuffle_sync(claimed, 0)
    _announce(feed, span_turn, Span(*[Int32(-1)] * len(Span._fields)))


@cute.jit
def load_queries(
    p: AttendTiles,
    feed: Feed,
    consumers: list[Int32],
    tiles: Constexpr,
    last_step: Pipeline | None = None,
) -> None:
    """One warp's whole life. For each span: these consumers' queries, then its share of blocks.

    Given one consumer's `last_step`, it also prefetches the partial results that it will merge.
    Where those are few, no merge hides the time to load its next queries, so it prefetches them.
    """
    turn, block_turn, found = Int32(0), Int32(0), [Int32(0)] * 2
    first_row, has_many = Int32(0), Boolean(False)
    if const_expr(last_step is not None):  # prefetching a few strays would cost more than it saves
        tile_count, gathered_tiles = map(uniform, _round_sizes(p))
        first_row, has_many = uniform(p.this_round[1]) * tiles.rows, gathered_tiles > tile_count
    while feed.await_steps(turn) >= 0:
        span = Span(*map(uniform, feed.read_span(turn)))
        feed.span_pipeline.release(turn)
        if const_expr(last_step is not None):
            if ~has_many:
                with cute.arch.elect_one():
                    _prefetch_queries(p, span, consumers[0], tiles)
            cast(Pipeline, last_step).wait_empty(turn)
            if has_many:
                partials.prefetch(p, found, first_row, tiles.head_dim)
                found = partials.look_up_first(p, span, consumers[0])
            elif const_expr(tiles.narrow):  # nothing else would hide the merge's miss in L1
                if gathered_tiles > 0:
                    found = partials.look_up_first(p, span, consumers[0])
        for c in range_constexpr(len(consumers)):
            feed.query_pipeline(consumers[c]).wait_empty(turn)
            with cute.arch.elect_one():
                _load_consumer_queries(p, feed, span, consumers[c], tiles)
        if const_expr(tiles.loaders_dequantize):
            warps = feed.query_barriers.shape[1] // len(consumers)
            _dequantize_steps(p, feed, span.steps, block_turn, tiles, consumers[0], warps)
        elif consumers[0] == 0:
            _load_values(p, feed, span, block_turn, tiles)
        block_turn += 2 * span.steps
        turn += 1


@cute.jit
def dequantize_spans(p: AttendTiles, feed: Feed, tiles: Constexpr, warp: Int32) -> None:
    """The whole life of one warp of a warpgroup that only dequantizes."""
    turn, block_turn = Int32(0), Int32(0)
    steps = feed.await_steps(turn)
    while steps >= 0:
        feed.span_pipeline.release(turn)
        _dequantize_steps(p, feed, steps, block_turn, tiles, warp, WARPGROUP)
        block_turn += 2 * steps
        turn += 1
        steps = feed.await_steps(turn)


def _query_boxes(
    p: AttendTiles, span: Span, consumer: Int32, tiles: SwizzledTiles
) -> list[tuple[int, Int32, Int32]]:
    head, token = span.kv_head * p.group, span.first_query + consumer * p.consumer_tokens
    return [(channel, head, token) for channel in range(0, tiles.query_width, SWIZZLE_CHANNELS)]


def _prefetch_queries(p: AttendTiles, span: Span, consumer: Int32, tiles: SwizzledTiles) -> None:
    for box in _query_boxes(p, span, consumer, tiles):
        prefetch_box(p.query_map, box)


def _load_consumer_queries(
    p: AttendTiles, feed: Feed, span: Span, consumer: Int32, tiles: SwizzledTiles
) -> None:
    full, query = feed.query_pipeline(consumer).full(0), feed.queries + consumer * tiles.query_bytes
    size = 2 * tiles.query_width * p.group * p.consumer_tokens
    cute.arch.mbarrier_arrive_and_expect_tx(full, size)
    for box in _query_boxes(p, span, consumer, tiles):
        load_box(p.query_map, box, query + 2 * box[0] * tiles.rows, full)
