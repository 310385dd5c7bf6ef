"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent, with four warpgroups in a CTA.

    warps 0-11   three consumers of 64 rows. Each runs product, softmax, product in series and skips
                 the steps that it does not want; the other two keep the tensor cores busy.
                 In fp8 they exponentiate in turn (hardware/baton.py); in 16 bits they take no
                 maximum, and so may need their operands again (attention/speculative_softmax.py).
    warp 12      claims tiles, announces their spans and loads keys (tile_producer.py)
    warps 13-15  load one consumer's queries each, and prefetch its partial results. Warp 13 loads
                 values. With a quantized cache warp 12 does, and all three dequantize
                 (cache/block_loads.py).

    pipeline         guards                           full after     empty after
    span_pipeline    the description of a span        warp 12        the other 15 warps
    block_pipeline   keys and their step, or values   its TMA load   the 12 consumer warps
    query_pipeline   one consumer's queries           its TMA load   the consumer's last step

Shared memory is the three query tiles, then the stages of blocks.
"""

from typing import NamedTuple, cast

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention import online_softmax, speculative_softmax
from ..attention.fp8_products_sm90 import Fp8Products, products_for
from ..attention.online_softmax import Rows
from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.baton import CONSUMERS, Baton
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import SixStages
from ..variant import Variant
from . import tile_producer
from .params import HOLES_SHIFT, AttendTiles
from .tile_producer import Feed
from .warp_tile import WarpTile, make_warp_tile

SPAN_LOADER = WARPGROUP * CONSUMERS  # a warp; the query loaders follow it
PIPELINE_BYTES = 128 * 1024  # more would shrink L1, which bounds the partial results in flight


class Step(NamedTuple):
    span_turn: Int32
    turn: Int32  # of its keys
    last: Boolean


class Kernel:
    threads = 128 * (CONSUMERS + 1)
    ctas_per_sm, starts_early = 1, True

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.products = products_for(variant)
        self.layout = tile_producer.FeedLayout(variant.family.tiling, self.products, PIPELINE_BYTES)
        self.shared_bytes = ptx.struct_bytes(self.layout.storage)

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cta.warp_number()
        feed = self.layout.open(SmemAllocator().allocate(self.layout.storage))
        if cute.arch.thread_idx()[0] == 0:
            readers = self.threads // 32 - 1, WARPGROUP * CONSUMERS, WARPGROUP
            feed.initialize(self.products, readers, dequantizers=CONSUMERS)
        cta.publish_barriers()

        if warp < SPAN_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            warp_tile = make_warp_tile(p, warp >> 2, (warp & 3) * 16)
            self.attend(self.products.rescaled(p), feed, warp_tile)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == SPAN_LOADER:
                tile_producer.produce_spans(p, feed, CONSUMERS, self.products)
            else:
                own = [warp - SPAN_LOADER - 1]
                tile_producer.load_queries(p, feed, own, self.products, prefetches=True)

    @cute.jit
    def attend(self, p: AttendTiles, feed: Feed, warp_tile: WarpTile) -> None:
        products, query_pipeline = self.products, feed.query_pipeline(warp_tile.consumer)
        turn, block_turn = Int32(0), Int32(0)
        if const_expr(self.layout.stages == 6):
            feed = feed._replace(block_pipeline=SixStages(feed.block_pipeline.barriers))
        if const_expr(products.narrow):
            Baton(warp_tile.consumer).start()
        steps = feed.await_steps(turn)
        while steps >= 0:
            visible = warp_tile.visible(p, feed.read_span(turn))
            rows = products.begin_steps()
            query_pipeline.wait_full(turn)
            if steps == 0:
                query_pipeline.release(turn)
            takes = Boolean(False)
            if const_expr(products.narrow):
                takes = self.await_step(feed, block_turn, warp_tile, steps > 0)
            for step in cutlass.range(steps, unroll=1):
                at = Step(turn, block_turn, step == steps - 1)
                if const_expr(products.narrow):
                    takes = self.narrow_step(p, feed, at, warp_tile, rows, visible, takes)
                else:
                    self.step(p, feed, at, warp_tile, rows, visible)
                block_turn = feed.block_pipeline.two_later(block_turn)
            products.end_steps(rows)
            span = feed.read_span(turn)  # again, rather than held in registers all the while
            feed.span_pipeline.release(turn)
            warp_tile.merge(p, span, rows, products.rows, products.dtype)
            warp_tile.finish(p, span, rows, products)
            turn += 1
            steps = feed.await_steps(turn)

    @cute.jit
    def step(
        self,
        p: AttendTiles,
        feed: Feed,
        step: Step,
        warp_tile: WarpTile,
        rows: Rows,
        visible: list[Int32],
    ) -> None:
        """The weights are rounded after the last exponential: among them it costs 6%."""
        products, pipeline, turn = self.products, feed.block_pipeline, step.turn
        pipeline.wait_full(turn)
        block, holes = _keys(feed, turn)
        low, high = _mask(feed, turn, warp_tile)
        if cute.arch.vote_any_sync(low | high != 0):
            query = feed.queries + warp_tile.consumer * products.query_bytes
            scores, sums = fragments.accumulator(products.block_size), [Float32(0), Float32(0)]
            is_repeat, repeats = Boolean(False), Boolean(True)
            while repeats:
                products.start_scores(scores, query, feed.tile(turn, products))
                wgmma.wait()
                limits = [keys - block * products.block_size for keys in visible]
                wanted = warp_tile.wanted(low, high)
                hidden = feed.hidden(p, step.span_turn, warp_tile, block * products.block_size)
                sums = speculative_softmax.exponentiate(
                    rows, scores, wanted, limits, holes, hidden, p.scale_log2
                )
                repeats, sums = speculative_softmax.settle(
                    rows, scores, sums, warp_tile.consumer, is_repeat
                )
                is_repeat = Boolean(True)
            weights = fragments.round_weights(scores, products.values.dtype)
            pipeline.wait_full(turn + 1)
            values = products.transposed_values(feed.tile(turn + 1, products))
            wgmma.start(rows.acc_o, weights, values, accumulate=True)
            feed.query_pipeline(warp_tile.consumer).release(0, condition=step.last)
            pipeline.release(turn)
            online_softmax.add_sums(rows, sums)
            wgmma.wait()
        else:
            _release_operands(feed, step, warp_tile)
            pipeline.wait_full(turn + 1)  # or the release could count toward the stage's last turn
        pipeline.release(turn + 1)

    @cute.jit
    def await_step(self, feed: Feed, turn: Int32, warp_tile: WarpTile, exists: Boolean) -> Boolean:
        """Wait for a step's keys, and return whether this consumer takes it."""
        if exists:
            feed.block_pipeline.wait_full(turn)
        low, high = _mask(feed, turn, warp_tile)
        return cute.arch.vote_any_sync(low | high != 0)

    def look_ahead(self, feed: Feed, step: Step, warp_tile: WarpTile) -> Boolean:
        following = feed.block_pipeline.two_later(step.turn)
        return self.await_step(feed, following, warp_tile, ~step.last)

    @cute.jit
    def narrow_step(
        self,
        p: AttendTiles,
        feed: Feed,
        step: Step,
        warp_tile: WarpTile,
        rows: Rows,
        visible: list[Int32],
        takes: Boolean,
    ) -> Boolean:
        """Return whether it `takes` the next one: latency bounds fp8, and stages are to spare."""
        products, pipeline, turn = cast(Fp8Products, self.products), feed.block_pipeline, step.turn
        baton = Baton(warp_tile.consumer)
        block, holes = _keys(feed, turn)
        low, high = _mask(feed, turn, warp_tile)
        if takes:
            query = feed.queries + warp_tile.consumer * products.query_bytes
            scores = fragments.accumulator(products.block_size)
            products.start_scores(scores, query, feed.tile(turn, products))
            takes = self.look_ahead(feed, step, warp_tile)
            wgmma.wait()
            _release_operands(feed, step, warp_tile)
            limits = [keys - block * products.block_size for keys in visible]
            wanted = warp_tile.wanted(low, high)
            hidden = feed.hidden(p, step.span_turn, warp_tile, block * products.block_size)
            mask = limits, holes, hidden
            weights = products.weigh_step(rows, scores, wanted, mask, p.scale_log2, baton)
            pipeline.wait_full(turn + 1)
            products.add_values(rows.acc_o, weights, feed.tile(turn + 1, products))
        else:
            _release_operands(feed, step, warp_tile)
            baton.take()
            baton.hand_on()
            pipeline.wait_full(turn + 1)
            takes = self.look_ahead(feed, step, warp_tile)
        pipeline.release(turn + 1)
        return takes


@cute.jit
def _release_operands(feed: Feed, step: Step, warp_tile: WarpTile) -> None:
    """Those of Q @ K.T."""
    feed.block_pipeline.release(step.turn)
    if step.last:
        feed.query_pipeline(warp_tile.consumer).release(0)


def _keys(feed: Feed, turn: Int32) -> tuple[Int32, Int32]:
    """A step's block and its holes."""
    stage = feed.block_pipeline.stage(turn)
    return feed.steps[0, stage], feed.steps[1, stage] >> HOLES_SHIFT


def _mask(feed: Feed, turn: Int32, warp_tile: WarpTile) -> list[Int32]:
    """The consumer's tokens that want a step."""
    stage = feed.block_pipeline.stage(turn)
    return [feed.steps[i + 2 * warp_tile.consumer, stage] for i in (2, 3)]
