"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent; stray_producer.py says how it shares out the gathered tiles, and what the
pipeline guards.

    warps 0-11   three consumers, with a gathered tile each. A warp gathers its own 16 rows with
                 cp.async, a lap ahead, and writes its partials during the next lap's Q @ K.T.
                 They exponentiate in turn (hardware/baton.py).
    warp 12      the producer warp: loads keys and values. From a quantized cache, warps 12-15
                 dequantize them.

Shared memory is the stages of keys and values, then a query tile for each consumer.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from ..attention.fp8_products_sm90 import products_for
from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from ..cache import block_loads
from ..hardware import cta, fragments, gather, ptx, wgmma
from ..hardware.baton import CONSUMERS, Baton
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_as_warp, make_pipeline
from ..variant import Variant
from . import partials, stray_producer
from .params import AttendStrays
from .stray_producer import Lookup, Share

BLOCK_LOADER = WARPGROUP * CONSUMERS  # a warp


class Ahead(NamedTuple):
    """What a lap needs after its P @ V."""

    live: list[Boolean]
    place: Int32  # of its gathered tile, in the round
    next_lap: Int32
    before: Int32  # `stages_around` the next lap's gathered tile
    after: Int32
    following: Lookup  # for the lap after that


class Kernel:
    threads = 128 * (CONSUMERS + 1)
    ctas_per_sm, starts_early = 1, True

    def __init__(self, variant: Variant) -> None:
        self.products = products = products_for(variant)
        self.stages = stages = stray_producer.stage_count(products.block_bytes)
        self.loaders = WARPGROUP if products.quantized else 1  # warps
        tile_bytes = stages * 2 * products.block_bytes + CONSUMERS * products.query_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            pipeline: cute.struct.MemRange[Int64, block_loads.barrier_count(products, stages)]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = shared.tiles.data_ptr().toint()
        pipeline = make_pipeline(shared.pipeline.data_ptr(), self.stages)
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self.products, pipeline, WARPGROUP * CONSUMERS, self.loaders)
        cta.publish_barriers()

        if warp < BLOCK_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            share = stray_producer.make_share(p, CONSUMERS)  # in each branch, or it is spilled
            if share.gathered_tile(0) < share.end_gathered_tile:
                self.attend(self.products.rescaled(p), share, pipeline, keys, warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp < BLOCK_LOADER + self.loaders:
                share = stray_producer.make_share(p, CONSUMERS)
                stray_producer.load_blocks(
                    p, share, pipeline, keys, self.products, warp & 3, self.loaders
                )

    def gather_queries(
        self, p: AttendStrays, found: Lookup, query: Int32, first_row: Int32
    ) -> None:
        """Only this warp's part of a product reads its rows."""
        sources = found.source(p, first_row + (cute.arch.lane_idx() & 15))
        width, rows = self.products.query_width, self.products.rows
        gather.gather_swizzled(p.query, sources, width, query + 128 * first_row, rows)
        cute.arch.cp_async_commit_group()

    def start_scores(self, scores: cute.Tensor, consumer: Int32, query: Int32, key: Int32) -> None:
        cute.arch.cp_async_wait_group(0)
        cta.sync_warpgroup(CONSUMERS + consumer)  # the baton has the barriers before these
        self.products.start_scores(scores, query, key)

    def look_ahead(
        self, p: AttendStrays, share: Share, lap: Int32, warp: Int32, pairs: Int32, found: Lookup
    ) -> Ahead:
        """Given this lap's `pairs`, and what was `found` for the next."""
        consumer, first_row = warp >> 2, (warp & 3) * 16
        live, row = partials.live_rows(p, first_row, pairs), first_row + (cute.arch.lane_idx() & 15)
        place = share.gathered_tile(lap) + consumer - share.first_gathered_tile
        stages, lap = stray_producer.stages_around(found.starts, consumer), lap + 1
        return Ahead(live, place, lap, *stages, share.look_up(p, lap + 1, consumer, row))

    @cute.jit
    def attend(
        self, p: AttendStrays, share: Share, pipeline: Pipeline, keys: Int32, warp: Int32
    ) -> None:
        products, consumer, first_row = self.products, warp >> 2, (warp & 3) * 16
        row, lap, baton = first_row + (cute.arch.lane_idx() & 15), Int32(0), Baton(consumer)
        query = keys + self.stages * 2 * products.block_bytes + consumer * products.query_bytes
        first, following = share.look_up(p, 0, consumer, row), share.look_up(p, 1, consumer, row)
        self.gather_queries(p, first, query, first_row)
        baton.start()
        before, after = stray_producer.stages_around(first.starts, consumer)
        turn = stray_producer.advance(pipeline, Int32(-1), before, arrive_as_warp)
        key, pairs = keys + pipeline.stage(turn) * 2 * products.block_bytes, first.pairs
        scores = fragments.accumulator(products.block_size)
        self.start_scores(scores, consumer, query, key)
        wgmma.wait()
        while share.gathered_tile(lap) < share.end_gathered_tile:
            self.gather_queries(p, following, query, first_row)
            acc_o = fragments.accumulator(products.head_dim)
            weights, results = products.weigh_block(scores, p.scale_log2, baton)
            # Passes at once, but its loop ends a basic block. Without that the compiler moves the
            # softmax in among the next products, runs out of registers and serializes them.
            ptx.keep(*weights, *results[0], *results[1])
            pipeline.wait_full(turn)
            ahead = self.look_ahead(p, share, lap, warp, pairs, following)
            pairs, lap, following = following.pairs, ahead.next_lap, ahead.following
            products.weigh_values(acc_o, weights, key + products.block_bytes)

            # After the last lap the scores are of zeros, and go unused.
            more = share.gathered_tile(lap) < share.end_gathered_tile
            stages, after = after + ptx.select(more, ahead.before, 0), ahead.after
            turn = stray_producer.advance(pipeline, turn, stages, arrive_as_warp)
            key = keys + pipeline.stage(turn) * 2 * products.block_bytes
            at = ahead.place * products.rows + first_row
            stored = acc_o, results, at, ahead.live, products.dtype
            if p.wide_partials != 0:  # too few registers are left for them beside the scores
                partials.store_partials(p._replace(wide_partials=Int32(1)), *stored)
            self.start_scores(scores, consumer, query, key)
            if p.wide_partials == 0:
                partials.store_partials(p._replace(wide_partials=Int32(0)), *stored)
            wgmma.wait()
