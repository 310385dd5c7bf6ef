"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent, with four warpgroups in a CTA.

    warps 0-11   three consumers of 64 rows. Each runs product, softmax, product in series and skips
                 the steps that it does not want; the other two keep the tensor cores busy.
                 In fp8 they exponentiate in turn (hardware/baton.py); in 16 bits they seldom take a
                 maximum, and so may need their operands again (attention/speculative_softmax.py).
    warp 12      claims tiles, announces their spans and loads keys (tile_producer.py)
    warps 13-15  load one consumer's queries each, and prefetch for it. Warp 13 loads values. With a
                 quantized cache warp 12 does, and all three dequantize (cache/block_loads.py).

    pipeline         guards                           full after     empty after
    span_pipeline    the description of a span        warp 12        the other 15 warps
    block_pipeline   keys and their step, or values   its TMA load   the 12 consumer warps
    query_pipeline   one consumer's queries           its TMA load   the consumer's last step
    last_step        the prefetch of its partials     never          that step's start

Shared memory is the three query tiles, the stages of blocks, and each consumer warp's scratch.
"""

from functools import partial
from typing import NamedTuple, cast

from cutlass import Boolean, Float32, Int32, Int64, Uint8, const_expr, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention import online_softmax, speculative_softmax
from ..attention.fp8_products_sm90 import Fp8Products, products_for
from ..attention.online_softmax import Rows
from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.baton import CONSUMERS, Baton
from ..hardware.cta import WARPGROUP
from ..hardware.fragments import SCRATCH_BYTES
from ..hardware.pipeline import Pipeline, make_pipeline
from ..variant import Variant
from . import tile_producer
from .params import AttendTiles
from .stages_sm90 import VALUES, Place, Stages
from .tile_producer import Feed
from .warp_tile import WarpTile, make_warp_tile

SPAN_LOADER = WARPGROUP * CONSUMERS  # a warp; the query loaders follow it
PIPELINE_BYTES = 128 * 1024  # more would shrink L1, which bounds the partial results in flight


class Walk(NamedTuple):
    """What a warp's steps through one span have in common."""

    feed: Feed
    turn: Int32  # of the span
    warp_tile: WarpTile
    visible: list[Int32]
    rows: Rows


class Step(NamedTuple):
    at: Place
    following: Place
    last: Boolean


class Kernel:
    threads = 128 * (CONSUMERS + 1)
    ctas_per_sm, starts_early = 1, True

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.products = products_for(variant)
        self.layout = tile_producer.FeedLayout(variant.family.tiling, self.products, PIPELINE_BYTES)

        @cute.struct
        class Shared:
            scratch: cute.struct.MemRange[Uint8, SPAN_LOADER * SCRATCH_BYTES]
            last_steps: cute.struct.MemRange[Int64, 2 * CONSUMERS]

        self.shared = Shared
        self.shared_bytes = ptx.struct_bytes(self.layout.storage) + ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cta.warp_number()
        allocator = SmemAllocator()
        feed = self.layout.open(allocator.allocate(self.layout.storage))
        shared = allocator.allocate(self.shared)
        scratch, last_steps = shared.scratch.data_ptr().toint(), shared.last_steps.data_ptr()
        if cute.arch.thread_idx()[0] == 0:
            readers = self.threads // 32 - 1, WARPGROUP * CONSUMERS, WARPGROUP
            feed.initialize(self.products, readers, dequantizers=CONSUMERS)
            for i in range_constexpr(CONSUMERS):
                make_pipeline(last_steps + 2 * i, 1).initialize(WARPGROUP)
        cta.publish_barriers()

        if warp < SPAN_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            warp_tile = make_warp_tile(p, warp >> 2, (warp & 3) * 16)
            last_step = self.last_step(feed, last_steps, warp_tile.consumer)
            scratch += warp * SCRATCH_BYTES
            self.attend(self.products.rescaled(p), feed, warp_tile, last_step, scratch)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == SPAN_LOADER:
                tile_producer.produce_spans(p, feed, CONSUMERS, self.products)
            else:
                consumer = warp - SPAN_LOADER - 1
                last_step = self.last_step(feed, last_steps, consumer)
                tile_producer.load_queries(p, feed, [consumer], self.products, last_step)

    def last_step(self, feed: Feed, barriers: cute.Pointer, consumer: Int32) -> Pipeline:
        """A narrow step frees its queries early enough to serve, and has no time for a signal."""
        own = make_pipeline(barriers + 2 * consumer, 1)
        return feed.query_pipeline(consumer) if self.products.narrow else own

    @cute.jit
    def attend(
        self, p: AttendTiles, feed: Feed, warp_tile: WarpTile, last_step: Pipeline, scratch: Int32
    ) -> None:
        products, query_pipeline = self.products, feed.query_pipeline(warp_tile.consumer)
        turn, at = Int32(0), Place(Int32(0), Int32(0))
        stages = Stages(feed, products, warp_tile.consumer, last_step)
        if const_expr(products.narrow):
            Baton(warp_tile.consumer).start()
        has_strays, steps = tile_producer.round_has_strays(p), feed.await_steps(turn)
        while steps >= 0:
            visible, rows = warp_tile.visible(p, feed.read_span(turn)), products.begin_steps()
            query_pipeline.wait_full(turn)
            if steps == 0:
                if const_expr(not products.narrow):
                    last_step.release(turn)
                query_pipeline.release(turn)
            at = self.walk(p, stages, Walk(feed, turn, warp_tile, visible, rows), at, steps)
            products.end_steps(rows)
            span = feed.read_span(turn)  # again, rather than held in registers all the while
            feed.span_pipeline.release(turn)
            if has_strays:
                warp_tile.merge(p, span, rows, products.rows, products.dtype)
            warp_tile.finish(p, span, rows, products, partial(fragments.store_row_through, scratch))
            turn += 1
            steps = feed.await_steps(turn)

    @cute.jit
    def walk(self, p: AttendTiles, stages: Stages, walk: Walk, at: Place, steps: Int32) -> Place:
        """While one of its products runs, each step finds out whether the next one is taken."""
        takes = stages.await_step(at, steps > 0)
        while steps > 0:
            steps -= 1
            step = Step(at, stages.following(at), steps == 0)
            if takes:
                if const_expr(self.products.narrow):
                    takes = self.narrow_step(p, stages, walk, step)
                else:
                    takes = self.step(p, stages, walk, step)
            else:
                if const_expr(not self.products.narrow):
                    stages.signal_last_step(step.last)
                stages.release_operands(at, step.last)
                if const_expr(self.products.narrow):
                    Baton(walk.warp_tile.consumer).take()
                    Baton(walk.warp_tile.consumer).hand_on()
                stages.wait(at, VALUES)  # or the release could count toward the stage's last turn
                takes = stages.await_step(step.following, ~step.last)
            stages.release(at, VALUES)
            at = step.following
        return at

    def read_step(
        self, p: AttendTiles, stages: Stages, walk: Walk, at: Place
    ) -> tuple[list[Boolean], online_softmax.Mask]:
        """Whether each row wants the step, and which of its keys."""
        (block, holes), size = stages.block(at), self.products.block_size
        wanted = walk.warp_tile.wanted(*stages.mask(at))
        limits = [keys - block * size for keys in walk.visible]
        return wanted, (limits, holes, walk.feed.hidden(p, walk.turn, walk.warp_tile, block * size))

    @cute.jit
    def step(self, p: AttendTiles, stages: Stages, walk: Walk, step: Step) -> Boolean:
        """The weights are rounded after the last exponential: among them it costs 6%."""
        products, rows = self.products, walk.rows
        scores, sums = fragments.accumulator(products.block_size), [Float32(0), Float32(0)]
        is_repeat, repeats = Boolean(False), Boolean(True)
        while repeats:
            wanted, mask = self.read_step(p, stages, walk, step.at)
            stages.start_scores(scores, step.at)
            stages.signal_last_step(step.last & ~is_repeat)
            wgmma.wait()
            sums = speculative_softmax.exponentiate(rows, scores, wanted, *mask, p.scale_log2)
            repeats, sums = speculative_softmax.settle(
                rows, scores, sums, walk.warp_tile.consumer, is_repeat
            )
            is_repeat = Boolean(True)
        weights = fragments.round_weights(scores, products.values.dtype)
        stages.wait(step.at, VALUES)
        wgmma.start(rows.acc_o, weights, stages.values(step.at)[0], accumulate=True)
        stages.release_operands(step.at, step.last)
        online_softmax.add_sums(rows, sums)
        takes = stages.await_step(step.following, ~step.last)
        wgmma.wait()
        return takes

    def narrow_step(self, p: AttendTiles, stages: Stages, walk: Walk, step: Step) -> Boolean:
        """Latency bounds it and stages are to spare, so it does all its waiting during Q @ K.T."""
        products, baton = cast(Fp8Products, self.products), Baton(walk.warp_tile.consumer)
        scores = fragments.accumulator(products.block_size)
        stages.start_scores(scores, step.at)
        wanted, mask = self.read_step(p, stages, walk, step.at)
        stages.wait(step.at, VALUES)
        takes = stages.await_step(step.following, ~step.last)
        wgmma.wait()
        stages.release_operands(step.at, step.last)
        weights = products.weigh_step(walk.rows, scores, wanted, mask, p.scale_log2, baton)
        products.add_values(walk.rows.acc_o, weights, stages.values(step.at))
        return takes
