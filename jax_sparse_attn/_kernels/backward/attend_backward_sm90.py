"""Key-stationary backward: hold a block and its gradients, and walk a work item's rows.

The grid is persistent; gradients/work_items.py says how it claims work, and gradients/row_work.py
what a CTA may do before and after that. A gathered tile is 64 rows.

    consumers   one warpgroup for each 64 keys: four products a tile, dK and dV in registers
    adders      the next warpgroup: computes dQ, and adds it to global memory
    gatherers   the last one: claims work items, loads their blocks and gathers their rows

    pipeline         guards                       full after        empty after
    block            the work item, K and V       their TMA loads   the last dQ
    row_pipeline     a tile's Q, dO and columns   the gather        dK, and the adders' read
    score_pipeline   a tile's dS, [keys, rows]    its stores        its dQ

The products keep shared memory so busy that a read of it is slow, so consumers start theirs before
they wait for a product. The others read a work item again at its end, and so shared memory keeps
the last few.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from ..cache.block_loads import load_block
from ..cache.pages import Chunk
from ..cache.tiles import SwizzledTiles
from ..gradients import accumulate, row_work, work_items
from ..gradients.work_items import WORK_ITEM_BYTES, Row, WorkItem
from ..hardware import cta, fragments, gather, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import store_warp_tile, swizzled_tile, transposed
from ..variant import Variant
from . import score_gradients
from .params import AttendBackward
from .score_gradients import COLUMN_BYTES, Biases, Columns, differentiate

ROWS = 64
ROW_STAGES, SCORE_STAGES, KEPT_WORK_ITEMS = 3, 2, 4
NOTE_AT = WORK_ITEM_BYTES - 4  # the word that a work item has to spare
QUERY, D_OUTPUT = range(2)  # the parts of a gathered tile, which meet the keys and the values
CONSUMER_REGISTERS, ADDER_REGISTERS, GATHERER_REGISTERS = 208, 64, 32
AMONG_GATHERERS, AMONG_CONSUMERS, AMONG_ADDERS = 1, 2, 3  # named barriers


class Shared(NamedTuple):
    base: Int32
    block: Pipeline
    row_pipeline: Pipeline
    score_pipeline: Pipeline


class Consumer(NamedTuple):
    """What a warp holds while it walks one work item."""

    warp: Int32
    d_key: cute.Tensor
    d_value: cute.Tensor
    boost: Float32 | float
    usual: Int32


class Kernel(SwizzledTiles):
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.adder = WARPGROUP * self.block_size // 64  # each role's first warp
        self.gatherer = self.adder + WARPGROUP
        self.threads = 32 * (self.gatherer + WARPGROUP)
        self.score_bytes = 2 * ROWS * self.block_size
        self.rows_at = 2 * self.block_bytes
        self.scores_at = self.rows_at + ROW_STAGES * 2 * self.query_bytes
        self.columns_at = self.scores_at + SCORE_STAGES * self.score_bytes
        self.work_items_at = self.columns_at + ROW_STAGES * ROWS * COLUMN_BYTES
        size = self.work_items_at + KEPT_WORK_ITEMS * WORK_ITEM_BYTES
        assert row_work.staging_bytes(self.gatherer, self.head_dim) <= self.columns_at
        self.layout = SharedLayout(size, (1, ROW_STAGES, SCORE_STAGES))
        self.shared_bytes = self.layout.size

    def gathered_tile_rows(self, shared: Shared, turn: Int32) -> Int32:
        """The address of a gathered tile's queries. Its output gradients follow them."""
        return shared.base + self.rows_at + shared.row_pipeline.stage(turn) * 2 * self.query_bytes

    def columns(self, shared: Shared, turn: Int32) -> Columns:
        offset = self.columns_at + shared.row_pipeline.stage(turn) * ROWS * COLUMN_BYTES
        return Columns(shared.base + offset, ROWS)

    def gathered_tile_scores(self, shared: Shared, turn: Int32) -> Int32:
        return shared.base + self.scores_at + shared.score_pipeline.stage(turn) * self.score_bytes

    def work_item(self, shared: Shared, number: Int32) -> Int32:
        return shared.base + self.work_items_at + (number & KEPT_WORK_ITEMS - 1) * WORK_ITEM_BYTES

    def read_note(self, shared: Shared, number: Int32) -> Int32:
        """Twice a work item's L2 group, plus 1 if that may have a large bias."""
        return ptx.load_shared(self.work_item(shared, number) + NOTE_AT)[0]

    @cute.jit
    def run(self, p: AttendBackward) -> None:
        warp = cta.warp_number()
        base, pipelines, _ = self.layout.open()
        shared = Shared(base, *pipelines)
        if cute.arch.thread_idx()[0] == 0:
            gathers = copy_arrivals(WARPGROUP) + WARPGROUP
            shared.block.initialize(consumers=WARPGROUP)
            shared.row_pipeline.initialize(consumers=self.gatherer, producers=gathers)
            shared.score_pipeline.initialize(consumers=WARPGROUP, producers=self.adder)
        if warp < self.gatherer:  # shared memory has no room for more
            row_work.prepare(p.row_work, p.plan, shared.base, self)
        cta.publish_barriers()

        if warp < self.adder:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            scale_log2 = ptx.times_factor(p.scale_log2, p.scale_factor)
            own = p._replace(scale_log2=scale_log2)
            if p.has_sinks != 0:
                self.consumer(own, shared, warp, self.walk_with_sinks)
            else:
                self.consumer(own, shared, warp, self.walk)
            cute.arch.barrier(barrier_id=AMONG_CONSUMERS, number_of_threads=32 * self.adder)
            row_work.round_gradients(p.row_work, p.plan, shared.base, self)
        elif warp < self.gatherer:
            cute.arch.setmaxregister_decrease(ADDER_REGISTERS)
            self.add_d_queries(p, shared, (warp & 3) * 16)
        else:
            cute.arch.setmaxregister_decrease(GATHERER_REGISTERS)
            self.gather(p, shared, (warp & 3) * 16)

    @cute.jit
    def consumer(self, p: AttendBackward, shared: Shared, warp: Int32, walk: Constexpr) -> None:
        number, turn = Int32(0), Int32(0)
        gathered_tiles = self.await_work_item(p, shared, number)
        while gathered_tiles > 0:
            d_key, d_value = [fragments.zeros(self.head_dim) for _ in range(2)]
            boost = self.load_boost(p, shared, number)
            has_large = self.read_note(shared, number) & 1 != 0
            usual = score_gradients.usual_limit(p, 16 * warp, has_large)
            own = Consumer(warp, d_key, d_value, boost, usual)
            walk(p, shared, own, turn, turn + gathered_tiles)
            turn += gathered_tiles
            work_item = work_items.read_work_item(self.work_item(shared, number))
            sums = [(p.key_sums, d_key), (p.value_sums, d_value)]
            accumulate.flush_keys(work_item, 16 * warp, sums, "vectors")
            number += 1
            gathered_tiles = self.await_work_item(p, shared, number)

    def load_boost(self, p: AttendBackward, shared: Shared, number: Int32) -> Float32 | float:
        work_item = work_items.read_work_item(self.work_item(shared, number))
        return score_gradients.load_boost(p, work_item, self.dtype)

    def await_work_item(self, p: AttendBackward, shared: Shared, number: Int32) -> Int32:
        """Wait for a work item and its block, and return its number of gathered tiles."""
        shared.block.wait_full(number)
        return _gathered_tiles(p, work_items.read_work_item(self.work_item(shared, number)))

    @cute.jit
    def walk(
        self, p: AttendBackward, shared: Shared, own: Consumer, first: Int32, end: Int32
    ) -> None:
        """dV runs beside the arithmetic of dS, and the next scores follow dK without a pause."""
        scores, biases = self.await_scores(shared, own.warp, first)
        for turn in cutlass.range(first, end, unroll=1):
            weights, d_weights = self.weigh(p, shared, own, turn, scores, biases)
            self.start_sum(shared, turn, own.d_value, weights, D_OUTPUT)
            deltas = list(self.columns(shared, turn).deltas())
            wgmma.wait(1)
            d_scores = differentiate(weights, d_weights, deltas, self.dtype, own.boost)
            ptx.keep(*d_scores)
            wgmma.wait()
            following = cutlass.min(turn + 1, end - 1)  # the last scores go unused
            shared.row_pipeline.wait_full(following)
            shared.score_pipeline.wait_empty(turn)
            self.store_d_scores(shared, own.warp, turn, d_scores)
            self.start_sum(shared, turn, own.d_key, d_scores, QUERY)
            self.publish_d_scores(shared, turn)
            self.start_product(shared, own.warp, following, scores, QUERY)
            wgmma.wait(1)
            shared.row_pipeline.release(turn)
            biases = self.columns(shared, following).biases()
            wgmma.wait()

    @cute.jit
    def walk_with_sinks(
        self, p: AttendBackward, shared: Shared, own: Consumer, first: Int32, end: Int32
    ) -> None:
        """dV takes other weights than dS does, which leaves no registers to overlap them."""
        for turn in cutlass.range(first, end, unroll=1):
            scores, biases = self.await_scores(shared, own.warp, turn)
            weights, d_weights = self.weigh(p, shared, own, turn, scores, biases)
            wgmma.wait()
            shared.score_pipeline.wait_empty(turn)  # here, or ptxas unpacks all weights and spills
            columns = self.columns(shared, turn)
            deltas, shares = columns.deltas(), columns.shares()
            d_scores = differentiate(weights, d_weights, deltas, self.dtype, own.boost, shares)
            self.store_d_scores(shared, own.warp, turn, d_scores)
            weights = score_gradients.times_shares(weights, columns, self.dtype)
            self.start_sum(shared, turn, own.d_value, weights, D_OUTPUT)
            self.start_sum(shared, turn, own.d_key, d_scores, QUERY)
            self.publish_d_scores(shared, turn)
            wgmma.wait()
            shared.row_pipeline.release(turn)

    def start_product(
        self, shared: Shared, warp: Int32, turn: Int32, result: cute.Tensor, which: int
    ) -> None:
        """K @ Q.T or V @ dO.T."""
        block = shared.base + (warp >> 2) * 64 * 128 + which * self.block_bytes
        rows = self.gathered_tile_rows(shared, turn) + which * self.query_bytes
        left = swizzled_tile(self.dtype, block, 64, self.head_dim, self.block_size)
        wgmma.start(result, left, self.tile(rows, ROWS))

    def start_sum(
        self, shared: Shared, turn: Int32, sums: cute.Tensor, left: list[Int32], which: int
    ) -> None:
        """dK += dS @ Q or dV += P @ dO."""
        rows = self.gathered_tile_rows(shared, turn) + which * self.query_bytes
        wgmma.start(sums, left, transposed(self.tile(rows, ROWS)), accumulate=True)

    def await_scores(self, shared: Shared, warp: Int32, turn: Int32) -> tuple[cute.Tensor, Biases]:
        shared.row_pipeline.wait_full(turn)
        ptx.fence_async_proxy()
        self.start_product(shared, warp, turn, scores := fragments.accumulator(ROWS), QUERY)
        biases = self.columns(shared, turn).biases()
        wgmma.wait()
        return scores, biases

    def weigh(
        self,
        p: AttendBackward,
        shared: Shared,
        own: Consumer,
        turn: Int32,
        scores: cute.Tensor,
        biases: Biases,
    ) -> tuple[list[Int32], cute.Tensor]:
        """The rounded weights, and their gradients, whose product is still running."""
        columns = self.columns(shared, turn)
        score_gradients.recompute_weights(p, scores, biases, columns, 16 * own.warp, own.usual)
        weights = fragments.round_weights(scores, self.dtype)
        ptx.keep(*weights)  # the scores' registers must be free before the next product
        d_weights = fragments.accumulator(ROWS)
        self.start_product(shared, own.warp, turn, d_weights, D_OUTPUT)
        return weights, d_weights

    def store_d_scores(
        self, shared: Shared, warp: Int32, turn: Int32, d_scores: list[Int32]
    ) -> None:
        store_warp_tile(self.gathered_tile_scores(shared, turn), 16 * warp, d_scores)

    def publish_d_scores(self, shared: Shared, turn: Int32) -> None:
        """The fence also serves any rows that the warp has waited for."""
        ptx.fence_async_proxy()
        shared.score_pipeline.publish(turn)

    @cute.jit
    def gather(self, p: AttendBackward, shared: Shared, first_row: Int32) -> None:
        number, turn, l2_group, gathered_tiles = Int32(0), Int32(0), Int32(0), Int32(1)
        own_plan = row_work.own_plan(p.row_work, p.plan)
        while gathered_tiles > 0:
            place, row = self.work_item(shared, number), first_row + (ptx.fresh("laneid") & 15)
            if ptx.fresh("tid.x") == self.threads - 1:
                l2_group = work_items.claim(own_plan, l2_group, place)
                has_large = row_work.await_prepared(p.row_work, p.plan, l2_group)
                ptx.store_shared(place + NOTE_AT, [2 * l2_group + has_large])
            cute.arch.barrier(barrier_id=AMONG_GATHERERS, number_of_threads=32 * WARPGROUP)
            gathered_tiles = _gathered_tiles(p, work_items.read_work_item(place))
            pair = work_items.read_pair(p.plan, work_items.read_work_item(place), row)
            if first_row == 0:
                shared.block.wait_empty(number)
                self.load_block(p, shared, work_items.read_work_item(place))
            for _ in cutlass.range(gathered_tiles, unroll=1):
                self.gather_tile(
                    p, shared, turn, first_row, work_items.move_to_row(p.plan, pair, row)
                )
                row += ROWS
                turn += 1
                pair = work_items.read_pair(p.plan, work_items.read_work_item(place), row)
            number += 1

    @cute.jit
    def load_block(self, p: AttendBackward, shared: Shared, work_item: WorkItem) -> None:
        full, chunk = (
            shared.block.full(0),
            Chunk(work_item.first_key, work_item.keys, work_item.kv_head),
        )
        if work_item.pairs > 0:
            tiles = {"key": shared.base, "value": shared.base + self.block_bytes}
            load_block(
                p.cache, chunk, self.block_size, (self.block_size, self.data_bytes), tiles, full
            )
        else:
            shared.block.publish(0)

    def gather_tile(
        self, p: AttendBackward, shared: Shared, turn: Int32, first_row: Int32, row: Row
    ) -> None:
        shared.row_pipeline.wait_empty(turn)
        for i, array in enumerate((p.query, p.d_output)):
            tile = self.gathered_tile_rows(shared, turn) + i * self.query_bytes + 128 * first_row
            gather.gather_swizzled(array, row.query, self.head_dim, tile, ROWS)
        self.columns(shared, turn).write(p, first_row, row)
        arrive_after_copies(shared.row_pipeline.full(turn))
        shared.row_pipeline.publish(turn)

    @cute.jit
    def add_d_queries(self, p: AttendBackward, shared: Shared, first_row: Int32) -> None:
        number, turn = Int32(0), Int32(0)
        gathered_tiles = self.await_work_item(p, shared, number)
        while gathered_tiles > 0:
            for _ in cutlass.range(gathered_tiles, unroll=1):
                self.add_d_query(p, shared, turn, first_row)
                turn += 1
            shared.block.release(number)
            cute.arch.barrier(barrier_id=AMONG_ADDERS, number_of_threads=32 * WARPGROUP)
            if ptx.fresh("tid.x") == 32 * self.adder:
                [pairs] = ptx.load_shared(self.work_item(shared, number))
                l2_group = self.read_note(shared, number) >> 1
                row_work.report_added(p.row_work, p.plan, l2_group, pairs)
            number += 1
            gathered_tiles = self.await_work_item(p, shared, number)

    @cute.jit
    def add_d_query(self, p: AttendBackward, shared: Shared, turn: Int32, first_row: Int32) -> None:
        """64 channels at a time, which is what the adders' registers hold."""
        d_scores = swizzled_tile(
            self.dtype, self.gathered_tile_scores(shared, turn), self.block_size, ROWS
        )
        shared.row_pipeline.wait_full(turn)
        targets = self.columns(shared, turn).sum_rows(first_row)
        shared.row_pipeline.release(turn)
        shared.score_pipeline.wait_full(turn)
        for first in cutlass.range(0, self.head_dim, 64, unroll=1):
            panel = shared.base + 2 * first * self.block_size
            sums = fragments.accumulator(64)
            key = swizzled_tile(self.dtype, panel, self.block_size, 64)
            wgmma.start(sums, transposed(d_scores), transposed(key))
            wgmma.wait()
            if first == self.head_dim - 64:
                shared.score_pipeline.release(turn)
            accumulate.add_query_rows(
                p.plan, p.query_sums, sums, targets, self.head_dim, first, "vectors"
            )


def _gathered_tiles(p: AttendBackward, work_item: WorkItem) -> Int32:
    return (work_item.pairs * p.plan.group + ROWS - 1) >> 6
