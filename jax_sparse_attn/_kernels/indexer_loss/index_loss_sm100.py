"""The indexer's loss, its gradients or both, key-stationary, with every product on tcgen05.

The grid is persistent, and a gathered tile is 128 pairs. Its teacher's heads pass through the same
stages one after another, and then its index queries. dK stays in tensor memory for a work item.

    warps 0-7     16 pairs each (divergence.py); they also add dQ and dK to global memory
    warp 8        the MMA warp, which owns the tensor memory
    warps 10, 11  gatherers (gradients/work_feed.py), for the keys too

    pipeline    guards               full after   empty after
    block       keys and index keys  the gather   the work item's last product
    queries     one head's queries   the gather   their last product
    scores      an accumulator       Q @ K.T      it is in registers
    gradients   dS, dQ and dK        dQ and dK    dS is written
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from ..gradients import accumulate, work_feed, work_items
from ..gradients.work_feed import GATHERERS, ROWS, SHARE, WorkFeed
from ..gradients.work_items import Row, WorkItem
from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.pipeline import BULK, Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import store_warp_tile, swizzled_tile, transposed
from ..hardware.tcgen05 import multiply, pinned
from ..hardware.tensor_memory import LANES
from ..variant import Variant
from . import divergence
from .params import IndexLoss

MMA_WARP, GATHERER = 8, 10  # each role's first warp
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 216, 72  # 168 each at launch
QUERY_STAGES, SCORE_STAGES = 4, 2
D_QUERY, D_KEY = 256, 384  # columns of tensor memory, after the scores


class Shared(NamedTuple):
    base: Int32
    tensor_memory: Int32
    feed: WorkFeed
    block: Pipeline
    queries: Pipeline
    scores: Pipeline
    gradients: Pipeline


class Kernel(ptx.Static):
    threads = 384
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim and variant.index_dim and variant.block_size
        self.dtype, self.block_size = ptx.DTYPES[variant.dtype], variant.block_size
        self.head_dim, self.index_dim = variant.head_dim, variant.index_dim
        self.stage_bytes = 2 * ROWS * max(self.head_dim, self.index_dim)
        self.index_keys_at = 2 * self.block_size * self.head_dim
        self.queries_at = self.index_keys_at + 2 * self.block_size * self.index_dim
        self.d_scores_at = self.queries_at + QUERY_STAGES * self.stage_bytes
        self.feed_at = self.d_scores_at + 2 * ROWS * LANES
        stages = work_feed.STAGES, 1, QUERY_STAGES, SCORE_STAGES, 1
        self.layout = SharedLayout(self.feed_at + work_feed.FEED_BYTES, stages)
        self.shared_bytes = self.layout.size

    def query_tile(self, shared: Shared, turn: Int32) -> Int32:
        return shared.base + self.queries_at + shared.queries.stage(turn) * self.stage_bytes

    @cute.jit
    def run(self, p: IndexLoss) -> None:
        warp = cta.warp_number()
        base, (items, block, queries, scores, gradients), allocation = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            items.initialize(MMA_WARP + 1 + GATHERERS, producers=1)
            block.initialize(BULK, copy_arrivals(GATHERERS))
            queries.initialize(BULK, copy_arrivals(GATHERERS))
            scores.initialize(MMA_WARP)
            gradients.initialize(MMA_WARP)
        address, feed = (
            tmem.allocate(allocation, warp, MMA_WARP),
            WorkFeed(items, base + self.feed_at),
        )
        shared = Shared(base, address, feed, block, queries, scores, gradients)

        if warp < MMA_WARP:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            scale_log2 = ptx.times_factor(p.teacher_scale_log2, p.scale_factor)
            first_row = tmem.warp_tile_lane(warp)
            self.consume(p._replace(teacher_scale_log2=scale_log2), shared, first_row)
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == MMA_WARP:
                self.issue(p, shared)
            elif warp >= GATHERER:
                self.gather(p, shared, warp & 1)
            tmem.sync_threads()
            if warp == MMA_WARP:
                tmem.free(address)

    @cute.jit
    def gather(self, p: IndexLoss, shared: Shared, gatherer: Int32) -> None:
        number, turn = Int32(0), Int32(0)
        work_item, l2_group = work_feed.claim(shared.feed, p.plan, gatherer, number, Int32(0))
        while work_item.pairs > 0:
            shared.block.wait_empty(number)
            self.gather_keys(p, shared, work_item, gatherer)
            for tile in cutlass.range(work_feed.gathered_tiles(p.plan, work_item), unroll=1):
                first = ROWS * tile + SHARE * gatherer
                pairs = work_feed.read_pairs(p.plan, work_item, first)
                sources = [row.query for row in work_feed.move_to_rows(p.plan, pairs, first)]
                for head in cutlass.range(p.teacher_heads, unroll=1):
                    heads = [source * p.teacher_heads + head for source in sources]
                    self.send(shared, turn, p.query, heads, self.head_dim, gatherer)
                    turn += 1
                self.send(shared, turn, p.index_query, sources, self.index_dim, gatherer)
                turn += 1
            number += 1
            work_item, l2_group = work_feed.claim(shared.feed, p.plan, gatherer, number, l2_group)

    def gather_keys(
        self, p: IndexLoss, shared: Shared, work_item: WorkItem, gatherer: Int32
    ) -> None:
        share, first = self.block_size // GATHERERS, work_item.first_key * p.kv_heads
        sources = [
            ptx.select(key < work_item.keys, first + key * p.kv_heads + work_item.kv_head, -1)
            for key in work_feed.lane_rows(share * gatherer, share)
        ]
        work_feed.copy_share(p.key, sources, self.head_dim, shared.base, gatherer)
        index_keys = shared.base + self.index_keys_at
        work_feed.copy_share(p.index_key, sources, self.index_dim, index_keys, gatherer)
        arrive_after_copies(shared.block.full(0))

    def send(
        self,
        shared: Shared,
        turn: Int32,
        array: Int64,
        sources: list[Int32],
        width: int,
        gatherer: Int32,
    ) -> None:
        shared.queries.wait_empty(turn)
        work_feed.copy_share(array, sources, width, self.query_tile(shared, turn), gatherer)
        arrive_after_copies(shared.queries.full(turn))

    @cute.jit
    def issue(self, p: IndexLoss, shared: Shared) -> None:
        number, turn, done = Int32(0), Int32(0), Int32(0)
        tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))
        while tiles > 0:
            shared.block.wait_full(number)
            for tile in cutlass.range(tiles, unroll=1):
                for _ in cutlass.range(p.teacher_heads, unroll=1):
                    self.issue_scores(shared, turn, shared.base, self.head_dim)
                    tmem.commit(shared.queries.empty(turn))
                    turn += 1
                self.issue_scores(shared, turn, shared.base + self.index_keys_at, self.index_dim)
                done += 1
                if p.backward != 0:
                    tmem.await_consumer(shared.gradients, done)
                    self.issue_gradients(shared, turn, tile > 0)
                tmem.commit(shared.queries.empty(turn))
                turn += 1
            tmem.commit(shared.block.empty(0))
            number += 1
            tiles = work_feed.gathered_tiles(p.plan, shared.feed.receive(number))
        shared.block.wait_empty(number)  # no commit may be on its way when the CTA ends

    def issue_scores(self, shared: Shared, turn: Int32, keys: Int32, width: Constexpr) -> None:
        tmem.await_copies(shared.queries, turn)
        tmem.await_consumer(shared.scores, turn)
        query = swizzled_tile(self.dtype, self.query_tile(shared, turn), ROWS, width)
        block = swizzled_tile(self.dtype, pinned(keys, turn), self.block_size, width)
        multiply(shared.tensor_memory + 128 * shared.scores.stage(turn), query, block, ROWS, False)
        tmem.commit(shared.scores.full(turn))

    def issue_gradients(self, shared: Shared, turn: Int32, accumulate: Boolean) -> None:
        """With a block of 64 keys, the upper lanes of dK hold anything."""
        size, width, base = self.block_size, self.index_dim, pinned(shared.base, turn)
        at = base + self.d_scores_at
        keys = swizzled_tile(self.dtype, base + self.index_keys_at, size, width)
        query = swizzled_tile(self.dtype, self.query_tile(shared, turn), ROWS, width)
        d_scores, padded = (swizzled_tile(self.dtype, at, ROWS, n) for n in (size, LANES))
        d_query, d_key = shared.tensor_memory + D_QUERY, shared.tensor_memory + D_KEY
        multiply(d_query, d_scores, transposed(keys), ROWS, False)
        multiply(d_key, transposed(padded), transposed(query), LANES, accumulate)
        tmem.commit(shared.gradients.full(0))

    @cute.jit
    def consume(self, p: IndexLoss, shared: Shared, first_row: Int32) -> None:
        mine = shared._replace(
            tensor_memory=tmem.warp_tile_address(shared.tensor_memory, first_row)
        )
        number, turn, done = Int32(0), Int32(0), Int32(0)
        work_item = shared.feed.receive(number)
        while work_item.pairs > 0:
            for tile in cutlass.range(work_feed.gathered_tiles(p.plan, work_item), unroll=1):
                row = ROWS * tile + first_row + (cute.arch.lane_idx() & 15)
                pair = work_items.read_pair(p.plan, work_item, row)
                rows = divergence.rows_of_halves(work_items.move_to_row(p.plan, pair, row))
                teacher = self.teach(p, mine, turn, [row.query for row in rows])
                logits = self.receive_scores(mine, turn + p.teacher_heads)
                divergence.normalize(p, teacher, logits, rows)
                if p.losses != 0:
                    divergence.write_losses(p, teacher, logits, rows)
                if p.backward != 0:
                    d_scores = divergence.d_scores(p, teacher, logits, rows, self.dtype)
                    self.add_d_query(p, mine, done, first_row, d_scores, rows)
                turn += p.teacher_heads + 1
                done += 1
            if (p.backward != 0) & (first_row < self.block_size):
                tmem.fence_after_sync()
                sums = [(p.key_sums, self.load_sums(mine.tensor_memory + D_KEY))]
                accumulate.flush_keys(work_item, first_row, sums, "vectors")
            number += 1
            work_item = shared.feed.receive(number)

    def receive_scores(self, mine: Shared, turn: Int32) -> cute.Tensor:
        tmem.await_mma_warp(mine.scores, turn)
        [scores] = tmem.load([mine.tensor_memory + 128 * mine.scores.stage(turn)], self.block_size)
        tmem.hand_over(mine.scores, turn)
        return scores

    @cute.jit
    def teach(self, p: IndexLoss, mine: Shared, turn: Int32, queries: list[Int32]) -> cute.Tensor:
        """The sum of the heads' weights. Each head's lse is read a head ahead."""
        total, following = fragments.zeros(self.block_size), divergence.head_lse(p, queries, 0)
        for head in cutlass.range(p.teacher_heads, unroll=1):
            lse = following
            following = divergence.head_lse(p, queries, cutlass.min(head + 1, p.teacher_heads - 1))
            divergence.add_head(p, total, self.receive_scores(mine, turn + head), lse)
        return total

    def add_d_query(
        self,
        p: IndexLoss,
        mine: Shared,
        done: Int32,
        first_row: Int32,
        d_scores: list[Int32],
        rows: list[Row],
    ) -> None:
        for panel in range(self.block_size // 64):
            tile = mine.base + self.d_scores_at + 128 * ROWS * panel
            store_warp_tile(tile, first_row, d_scores[16 * panel : 16 * (panel + 1)])
        ptx.fence_async_proxy()
        tmem.hand_over(mine.gradients)
        tmem.await_mma_warp(mine.gradients, done)
        divergence.add_d_query(p, self.load_sums(mine.tensor_memory + D_QUERY), rows, "vectors")

    def load_sums(self, address: Int32) -> cute.Tensor:
        [sums] = tmem.load([address], self.index_dim)
        tmem.fence_before_sync()
        return sums
