"""Key-stationary backward: hold a block and its gradients, and walk a work item's rows.

The grid is persistent. A gathered tile is 128 rows, and keys are the lanes of S, dP, dV and dK. A
block of 64 keys leaves the upper lanes to hold anything.

    warps 0-7     P and dS, each for 32 keys and 64 rows; in the end they flush dV and dK
    warps 8-11    add dQ to global memory
    warp 12       the MMA warp, which owns the tensor memory
    warp 13       loads blocks
    warps 14, 15  gatherers (gradients/work_feed.py)

    pipeline   guards                 full after      empty after
    block      K and V                their TMA load  the work item's last product
    queries    a tile's Q             the gather      its dK
    d_outputs  a tile's dO            the gather      its dV
    columns    its rows' numbers      the gather      warps 0-11 have read them
    weights    S, and then P          K @ Q.T         P is written
    d_scores   dP, and then dS        V @ dO.T        dS is written, to shared memory too
    d_queries  dQ, in dP's columns    dS.T @ K        dQ is in registers

Products go in the order S(i + 1), dK(i), dQ(i), dP(i + 1), dV(i + 1), so that three of them hide
the exponentials.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute, range_constexpr

from ..cache.block_loads import load_block
from ..cache.pages import Chunk
from ..cache.tiles import SwizzledTiles
from ..gradients import accumulate, work_feed
from ..gradients.work_feed import GATHERERS, ROWS, SHARE, WorkFeed
from ..gradients.work_items import Row, WorkItem
from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import store_warp_tile, swizzled_tile, transposed
from ..hardware.tcgen05 import multiply, pinned
from ..hardware.tensor_memory import LANES, WARP_TILES
from ..variant import Variant
from . import score_gradients
from .params import AttendBackward
from .score_gradients import COLUMN_BYTES, Columns

ADDER, MMA_WARP, BLOCK_LOADER, GATHERER = 8, 12, 13, 14  # each role's first warp
SCORE_REGISTERS, ADDER_REGISTERS, PRODUCER_REGISTERS = 144, 160, 64  # 128 each at launch
SCORES, D_VALUE, D_WEIGHTS, D_KEY = range(0, 512, 128)  # columns of tensor memory
QUERY_STAGES, COLUMN_STAGES = 2, 3


class Shared(NamedTuple):
    base: Int32
    tensor_memory: Int32
    feed: WorkFeed
    block: Pipeline
    queries: Pipeline
    d_outputs: Pipeline
    columns: Pipeline
    weights: Pipeline
    d_scores: Pipeline
    d_queries: Pipeline


class Kernel(SwizzledTiles):
    threads = 512
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.score_warps = 2 * self.block_size // 32
        self.queries_at = 2 * self.block_bytes
        self.d_output_at = self.queries_at + QUERY_STAGES * self.query_bytes
        self.d_scores_at = self.d_output_at + self.query_bytes
        self.columns_at = self.d_scores_at + 2 * ROWS * self.block_size
        self.feed_at = self.columns_at + COLUMN_STAGES * ROWS * COLUMN_BYTES
        stages = work_feed.STAGES, 1, QUERY_STAGES, 1, COLUMN_STAGES, 1, 1, 1
        self.layout = SharedLayout(self.feed_at + work_feed.FEED_BYTES, stages)
        self.shared_bytes = self.layout.size

    def query_tile(self, shared: Shared, turn: Int32) -> Int32:
        return shared.base + self.queries_at + shared.queries.stage(turn) * self.query_bytes

    def columns(self, shared: Shared, turn: Int32, half: Int32) -> Columns:
        """Of the first or the second 64 rows."""
        index = 2 * shared.columns.stage(turn) + half
        return Columns(shared.base + self.columns_at + index * SHARE * COLUMN_BYTES, SHARE)

    def initialize(self, items: Pipeline, pipelines: list[Pipeline]) -> None:
        block, queries, d_outputs, columns, weights, d_scores, d_queries = pipelines
        copies = copy_arrivals(GATHERERS)
        items.initialize(self.score_warps + self.threads // 32 - ADDER, producers=1)
        block.initialize(BULK)
        queries.initialize(BULK, copies)
        d_outputs.initialize(BULK, copies)
        columns.initialize(self.score_warps + WARPGROUP, copies + GATHERERS)
        weights.initialize(self.score_warps)
        d_scores.initialize(self.score_warps)
        d_queries.initialize(WARPGROUP)

    @cute.jit
    def run(self, p: AttendBackward) -> None:
        warp = cta.warp_number()
        base, pipelines, allocation = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            self.initialize(pipelines[0], pipelines[1:])
        address = tmem.allocate(allocation, warp, MMA_WARP)
        shared = Shared(base, address, WorkFeed(pipelines[0], base + self.feed_at), *pipelines[1:])

        if warp < ADDER:
            cute.arch.setmaxregister_increase(SCORE_REGISTERS)
            if 32 * (warp & 3) < self.block_size:
                scale_log2 = ptx.times_factor(p.scale_log2, p.scale_factor)
                scaled = p._replace(scale_log2=scale_log2)
                if p.has_sinks != 0:  # a loop for each, or ptxas issues both ways under predicates
                    self.differentiate(scaled._replace(has_sinks=Int32(1)), shared, warp)
                else:
                    self.differentiate(scaled._replace(has_sinks=Int32(0)), shared, warp)
            tmem.sync_threads()
        elif warp < MMA_WARP:
            cute.arch.setmaxregister_increase(ADDER_REGISTERS)
            self.add_d_queries(p, shared, warp & 3)
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == MMA_WARP:
                self.issue(p, shared)
            elif warp == BLOCK_LOADER:
                self.load_blocks(p, shared)
            else:
                self.gather(p, shared, warp & 1)
            tmem.sync_threads()
            if warp == MMA_WARP:
                tmem.free(address)

    @cute.jit
    def load_blocks(self, p: AttendBackward, shared: Shared) -> None:
        number, shape = Int32(0), (self.block_size, self.data_bytes)
        work_item = shared.feed.receive(number)
        while work_item.pairs > 0:
            chunk = Chunk(work_item.first_key, work_item.keys, work_item.kv_head)
            tiles = {"key": shared.base, "value": shared.base + self.block_bytes}
            shared.block.wait_empty(number)
            load_block(p.cache, chunk, self.block_size, shape, tiles, shared.block.full(0))
            number += 1
            work_item = shared.feed.receive(number)

    @cute.jit
    def gather(self, p: AttendBackward, shared: Shared, gatherer: Int32) -> None:
        number, turn = Int32(0), Int32(0)
        work_item, l2_group = work_feed.claim(shared.feed, p.plan, gatherer, number, Int32(0))
        while work_item.pairs > 0:
            first = SHARE * gatherer
            pairs = work_feed.read_pairs(p.plan, work_item, first)
            for _ in cutlass.range(work_feed.gathered_tiles(p.plan, work_item), unroll=1):
                rows = work_feed.move_to_rows(p.plan, pairs, first)
                first += ROWS
                self.gather_tile(p, shared, gatherer, turn, rows)
                pairs = work_feed.read_pairs(p.plan, work_item, first)
                turn += 1
            number += 1
            work_item, l2_group = work_feed.claim(shared.feed, p.plan, gatherer, number, l2_group)

    def gather_tile(
        self, p: AttendBackward, shared: Shared, gatherer: Int32, turn: Int32, rows: list[Row]
    ) -> None:
        shared.columns.wait_empty(turn)
        for i, row in enumerate(rows):
            self.columns(shared, turn, gatherer).write(p, 16 * i, row)
        arrive_after_copies(shared.columns.full(turn))
        shared.columns.publish(turn)
        for array, pipeline, tile in (
            (p.query, shared.queries, self.query_tile(shared, turn)),
            (p.d_output, shared.d_outputs, shared.base + self.d_output_at),
        ):
            pipeline.wait_empty(turn)
            work_feed.copy_share(array, [row.query for row in rows], self.head_dim, tile, gatherer)
            arrive_after_copies(pipeline.full(turn))

    @cute.jit
    def issue(self, p: AttendBackward, shared: Shared) -> None:
        number, turn = Int32(0), Int32(0)
        tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))
        while tiles > 0:
            shared.block.wait_full(number)
            self.issue_scores(shared._replace(base=pinned(shared.base, turn)), turn)
            for tile in cutlass.range(tiles, unroll=1):
                now = shared._replace(
                    base=pinned(shared.base, turn), tensor_memory=pinned(shared.tensor_memory, turn)
                )
                self.issue_values(now, turn, tile > 0)
                if tile + 1 < tiles:
                    self.issue_scores(now, turn + 1)
                self.issue_keys(now, turn, tile > 0)
                turn += 1
            tmem.commit(shared.block.empty(0))
            number += 1
            tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))

    def block_times_rows(self, result: Int32, block: Int32, rows: Int32) -> None:
        lanes = swizzled_tile(self.dtype, block, LANES, self.head_dim, self.block_size)
        multiply(result, lanes, self.tile(rows, ROWS), LANES, False)

    def add_over_rows(
        self, result: Int32, left: Int32, rows: Int32, accumulate: cutlass.Boolean
    ) -> None:
        """Each 64 rows' left operand lies at the start of the columns that it was made from."""
        for first in range(0, ROWS, SHARE):
            right = swizzled_tile(self.dtype, rows + 128 * first, SHARE, self.head_dim, ROWS)
            multiply(result, left + first, transposed(right), LANES, first > 0 or accumulate)

    def issue_scores(self, shared: Shared, turn: Int32) -> None:
        tmem.await_copies(shared.queries, turn)
        query = self.query_tile(shared, turn)
        self.block_times_rows(shared.tensor_memory + SCORES, shared.base, query)
        tmem.commit(shared.weights.full(0))

    def issue_values(self, shared: Shared, turn: Int32, accumulate: cutlass.Boolean) -> None:
        """dP and dV."""
        at, d_output = shared.tensor_memory, shared.base + self.d_output_at
        tmem.await_copies(shared.d_outputs, turn)
        tmem.await_consumer(shared.d_queries, turn)
        self.block_times_rows(at + D_WEIGHTS, shared.base + self.block_bytes, d_output)
        tmem.commit(shared.d_scores.full(0))
        tmem.await_consumer(shared.weights, turn + 1)
        self.add_over_rows(at + D_VALUE, at + SCORES, d_output, accumulate)
        tmem.commit(shared.d_outputs.empty(turn))

    def issue_keys(self, shared: Shared, turn: Int32, accumulate: cutlass.Boolean) -> None:
        """dK and dQ."""
        at = shared.tensor_memory
        tmem.await_consumer(shared.d_scores, turn + 1)
        self.add_over_rows(at + D_KEY, at + D_WEIGHTS, self.query_tile(shared, turn), accumulate)
        tmem.commit(shared.queries.empty(turn))
        d_scores = swizzled_tile(self.dtype, shared.base + self.d_scores_at, self.block_size, ROWS)
        keys = self.tile(shared.base, self.block_size)
        multiply(at + D_WEIGHTS, transposed(d_scores), transposed(keys), ROWS, False)
        tmem.commit(shared.d_queries.full(0))

    @cute.jit
    def differentiate(self, p: AttendBackward, shared: Shared, warp: Int32) -> None:
        half, keys = warp >> 2, [32 * (warp & 3) + 16 * i for i in WARP_TILES]
        usual, number, turn = score_gradients.usual_limit(p, keys[-1]), Int32(0), Int32(0)
        work_item = shared.feed.receive(number)
        while work_item.pairs > 0:
            boost = score_gradients.load_boost(p, work_item, self.dtype)
            for _ in cutlass.range(work_feed.gathered_tiles(p.plan, work_item), unroll=1):
                weights = self.write_weights(p, shared, turn, half, keys, usual)
                self.write_d_scores(p, shared, turn, half, keys, weights, boost)
                turn += 1
            number += 1
            tmem.await_consumer(shared.block, number)
            for i in range_constexpr(len(keys)):
                self.flush(p, shared, work_item, half, keys[i])
            tmem.fence_before_sync()
            work_item = shared.feed.receive(number)

    def write_weights(
        self,
        p: AttendBackward,
        shared: Shared,
        turn: Int32,
        half: Int32,
        keys: list[Int32],
        usual: Int32,
    ) -> list[list[Int32]]:
        columns, weights = self.columns(shared, turn, half), []
        at = [tmem.warp_tile_address(shared.tensor_memory + SCORES + SHARE * half, k) for k in keys]
        shared.columns.wait_full(turn)
        tmem.await_mma_warp(shared.weights, turn)
        for i, scores in enumerate(tmem.load(at, SHARE)):
            score_gradients.recompute_weights(p, scores, columns.biases(), columns, keys[i], usual)
            weights.append(fragments.round_weights(scores, self.dtype))
            operand = score_gradients.value_operand(p, weights[i], columns, self.dtype)
            tmem.store_operand(at[i], operand)
        tmem.await_stores()
        tmem.hand_over(shared.weights)
        return weights

    def write_d_scores(
        self,
        p: AttendBackward,
        shared: Shared,
        turn: Int32,
        half: Int32,
        keys: list[Int32],
        weights: list[list[Int32]],
        boost: Float32 | float,
    ) -> None:
        """The last tile's dQ no longer reads dS, since this dP has taken its columns."""
        columns = self.columns(shared, turn, half)
        tile = shared.base + self.d_scores_at + half * 128 * self.block_size
        tmem.await_mma_warp(shared.d_scores, turn)
        for i, key in enumerate(keys):
            at = tmem.warp_tile_address(shared.tensor_memory + D_WEIGHTS + SHARE * half, key)
            [d_weights] = tmem.load([at], SHARE)
            d_scores = score_gradients.key_operand(
                p, weights[i], d_weights, columns, self.dtype, boost
            )
            tmem.store_operand(at, d_scores)
            store_warp_tile(tile, key, d_scores)
        tmem.await_stores()
        ptx.fence_async_proxy()
        tmem.hand_over(shared.d_scores)
        shared.columns.release(turn)

    def flush(
        self, p: AttendBackward, shared: Shared, work_item: WorkItem, half: Int32, key: Int32
    ) -> None:
        """One warpgroup takes dV, and the other dK."""
        columns = shared.tensor_memory + ptx.select(half == 0, Int32(D_VALUE), D_KEY)
        [sums] = tmem.load([tmem.warp_tile_address(columns, key)], self.head_dim)
        array = ptx.select(half == 0, p.value_sums, p.key_sums)
        accumulate.flush_keys(work_item, key, [(array, sums)], "vectors")

    @cute.jit
    def add_d_queries(self, p: AttendBackward, shared: Shared, quarter: Int32) -> None:
        number, turn = Int32(0), Int32(0)
        tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))
        while tiles > 0:
            for _ in cutlass.range(tiles, unroll=1):
                self.add_d_query(p, shared, turn, quarter)
                turn += 1
            number += 1
            tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))

    def add_d_query(self, p: AttendBackward, shared: Shared, turn: Int32, quarter: Int32) -> None:
        rows = [32 * quarter + 16 * i for i in WARP_TILES]
        shared.columns.wait_full(turn)
        columns = self.columns(shared, turn, quarter >> 1)
        targets = [columns.sum_rows(row & SHARE - 1) for row in rows]
        shared.columns.release(turn)
        tmem.await_mma_warp(shared.d_queries, turn)
        at = [tmem.warp_tile_address(shared.tensor_memory + D_WEIGHTS, row) for row in rows]
        d_query = tmem.load(at, self.head_dim)
        tmem.hand_over(shared.d_queries)
        for sums, target in zip(d_query, targets, strict=True):
            accumulate.add_query_rows(
                p.plan, p.query_sums, sums, target, self.head_dim, 0, "vectors"
            )
