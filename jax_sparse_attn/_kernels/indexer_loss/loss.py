"""The indexer's loss or its gradients, key-stationary. A family supplies the teacher's products.

The grid is persistent; gradients/work_items.py says how it claims work items. A gathered tile is 64
pairs, 16 for each warp. The teacher's heads come one after another, so their mean is an
element-wise sum in registers.

With both softmaxes' lse given, a key adds p * log(p / q) - p + q to the loss. Over all keys the
last two terms cancel, and with them each key's own derivative is the true one, q - p.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ..attention import masks, online_softmax
from ..cache import block_copies
from ..cache.pages import Chunk
from ..gradients import accumulate, work_items
from ..gradients.work_items import WORK_ITEM_BYTES, Row, WorkItem
from ..hardware import cta, fragments, gather, mma, ptx
from ..hardware.fragments import HALVES
from ..variant import Variant, capability
from .params import IndexLoss

PAIRS, WARPS = 64, 4
CHUNK = 64  # keys whose gradients are computed at a time


def _with_one_head(p: IndexLoss, work_item: WorkItem) -> WorkItem:
    """All key-value heads share the index keys, and so the sums of their gradients."""
    head_row, key = ptx.divide(work_item.first_key_slot, p.keys)
    return work_item._replace(first_key_slot=ptx.divide(head_row, p.kv_heads)[0] * p.keys + key)


def _of_half(value: Int32, half: int) -> Int32:
    """Lane i has the value for the warp tile's row i."""
    return cute.arch.shuffle_sync(value, (ptx.fresh("laneid") >> 2) + 8 * half)


class IndexLossKernel(ptx.Static):
    """Shared memory: the keys, the index keys, four warp tiles of queries, and a chunk's dS."""

    threads = 32 * WARPS
    ctas_per_sm = 2
    place_key: Callable[[Int32, Int32], Int32]  # the offset of a row's 16 bytes in the keys' tile

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim and variant.index_dim and variant.block_size
        self.dtype, self.block_size = ptx.DTYPES[variant.dtype], variant.block_size
        self.head_dim, self.index_dim = variant.head_dim, variant.index_dim
        self.how = "vectors" if capability(variant.arch) >= 90 else "scalars"
        self.warp_tile_bytes = 16 * mma.row_bytes(max(self.head_dim, self.index_dim))
        self.index_keys_at = self.block_size * mma.row_bytes(self.head_dim)
        index_key_bytes = self.block_size * mma.row_bytes(self.index_dim)
        self.warp_tiles_at = self.index_keys_at + index_key_bytes
        self.d_scores_at = self.warp_tiles_at + WARPS * self.warp_tile_bytes
        self.work_item_at = self.d_scores_at + PAIRS * mma.row_bytes(CHUNK)
        self.shared_bytes = self.work_item_at + WORK_ITEM_BYTES

    def keys_are_ready(self) -> None:
        """Called by each thread between its copies of the keys and the barrier."""

    def teacher_scores(self, query: Sequence[Int32], keys: Int32) -> cute.Tensor:
        raise NotImplementedError

    def mma_tile(self, address: Int32, columns: int) -> mma.Tile:
        return mma.Tile(address, columns, self.dtype)

    def warp_tile(self, base: Int32, warp: Int32 | int) -> Int32:
        return base + self.warp_tiles_at + warp * self.warp_tile_bytes

    @cute.jit
    def run(self, p: IndexLoss) -> None:
        base = cta.allocate_bytes(self.shared_bytes, 1024)
        warp = cta.warp_number()
        p = p._replace(teacher_scale_log2=ptx.times_factor(p.teacher_scale_log2, p.scale_factor))
        l2_group, pairs = Int32(0), Int32(1)
        while pairs > 0:
            work_item, l2_group = work_items.claim_together(
                p.plan, l2_group, base + self.work_item_at
            )
            pairs = work_item.pairs
            if pairs > 0:
                self.load_keys(p, base, work_item)
                work_item = _with_one_head(p, work_item)
                for first in cutlass.range(16 * warp, pairs + 16 * warp, PAIRS, unroll=1):
                    row = first + (cute.arch.lane_idx() & 15)
                    pair = work_items.move_to_row(
                        p.plan, work_items.read_pair(p.plan, work_item, row), row
                    )
                    self.gathered_tile(p, base, warp, work_item, pair)

    def load_keys(self, p: IndexLoss, base: Int32, work_item: WorkItem) -> None:
        chunk, size = Chunk(work_item.first_key, work_item.keys, work_item.kv_head), self.block_size
        block_copies.copy_block(
            p.key,
            p.kv_heads,
            None,
            chunk,
            (size, self.head_dim),
            self.threads,
            self.place_key,
            base,
        )
        place, tile = mma.place(self.index_dim), base + self.index_keys_at
        block_copies.copy_block(
            p.index_key, p.kv_heads, None, chunk, (size, self.index_dim), self.threads, place, tile
        )
        cute.arch.cp_async_wait_group(0)
        self.keys_are_ready()
        cute.arch.sync_threads()

    @cute.jit
    def gathered_tile(
        self, p: IndexLoss, base: Int32, warp: Int32, work_item: WorkItem, pair: Row
    ) -> None:
        teacher = self.teach(p, base, self.warp_tile(base, warp), pair.query)
        logits = fragments.zeros(self.block_size)
        query = gather.read_warp_tile(self.index_dim, self.warp_tile(base, warp))
        mma.add_transposed(logits, query, self.mma_tile(base + self.index_keys_at, self.index_dim))
        rows = [Row(*[_of_half(x, half) for x in pair]) for half in HALVES]
        self.normalize(p, teacher, logits, rows)
        if p.backward != 0:
            self.add_gradients(
                p, base, warp, work_item, self.d_scores(p, teacher, logits, rows), rows
            )
        else:
            self.write_losses(p, teacher, logits, rows)

    def _numbers(
        self, array: Int64, rows: Sequence[Int32], step: Any = 1, at: Any = 0
    ) -> list[Float32]:
        return [ptx.load_if(r >= 0, array + 4 * Int64(r * step + at), Float32(0)) for r in rows]

    @cute.jit
    def teach(self, p: IndexLoss, base: Int32, warp_tile: Int32, source: Int32) -> cute.Tensor:
        """The sum of the heads' weights, unmasked. It ends by requesting the index queries."""
        total, heads = fragments.zeros(self.block_size), p.teacher_heads
        queries = [_of_half(source, half) for half in HALVES]
        gather.gather_warp_tile(p.query, source * heads, self.head_dim, warp_tile)
        for head in cutlass.range(heads, unroll=1):
            lse = self._numbers(p.teacher_lse, queries, heads, head)
            query = gather.read_warp_tile(self.head_dim, warp_tile)
            if head + 1 < heads:
                gather.gather_warp_tile(
                    p.query, source * heads + head + 1, self.head_dim, warp_tile
                )
            else:
                gather.gather_warp_tile(p.index_query, source, self.index_dim, warp_tile)
            scores = self.teacher_scores(query, base)
            biases = [-ptx.LOG2_E * x for x in lse]
            biases = online_softmax.biases_from_lse(scores, p.teacher_scale_log2, biases)
            for i in range_constexpr(cute.size(total)):
                total[i] += ptx.exp2(scores[i] * p.teacher_scale_log2 + biases[i // 2 % 2])
        return total

    def normalize(
        self, p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row]
    ) -> None:
        """Make them p and log2(q), which are 0 and -inf for hidden keys."""
        lse = self._numbers(p.student_lse, [row.query for row in rows])
        scale_log2 = ptx.times_factor(p.student_scale_log2, p.index_scale_factor)
        share, limits = 1.0 / Float32(p.teacher_heads), [row.limit for row in rows]
        biases = [-ptx.LOG2_E * x for x in lse]
        biases = online_softmax.biases_from_lse(logits, scale_log2, biases)
        for i in range(cute.size(teacher)):
            teacher[i] *= share
            logits[i] = logits[i] * scale_log2 + biases[i // 2 % 2]
        masks.hide_columns(teacher, limits, Int32(0), 0.0)
        masks.hide_columns(logits, limits, Int32(0), -ptx.INF)

    def write_losses(
        self, p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row]
    ) -> None:
        for half, row in enumerate(rows):
            loss = Float32(0)
            for i in fragments.elements(teacher, half):
                divergence = teacher[i] * (ptx.log2(teacher[i]) - logits[i]) * (1 / ptx.LOG2_E)
                loss += (
                    ptx.select(teacher[i] < 1e-37, 0.0, divergence)
                    + ptx.exp2(logits[i])
                    - teacher[i]
                )
            entry = Int64(row.query - row.statistics) * p.top_k + row.sums
            leader = (row.limit > 0) & (cute.arch.lane_idx() & 3 == 0)
            ptx.store_if(leader, p.losses + 4 * entry, [fragments.quad_sum(loss)])

    def d_scores(
        self, p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row]
    ) -> list[Int32]:
        d_loss, size = self._numbers(p.d_loss, [row.query for row in rows]), cute.size(teacher)
        d_scores = [(ptx.exp2(logits[i]) - teacher[i]) * d_loss[i // 2 % 2] for i in range(size)]
        return ptx.pack(self.dtype, d_scores)

    def add_gradients(
        self,
        p: IndexLoss,
        base: Int32,
        warp: Int32,
        work_item: WorkItem,
        d_scores: list[Int32],
        rows: list[Row],
    ) -> None:
        sums, stored = (
            fragments.zeros(self.index_dim),
            self.mma_tile(base + self.d_scores_at, CHUNK),
        )
        mma.add_product(sums, d_scores, self.mma_tile(base + self.index_keys_at, self.index_dim))
        accumulate.add_rows(
            p.query_sums, sums, [row.sums for row in rows], self.index_dim, 0, self.how
        )
        for first in range(0, self.block_size, CHUNK):
            stored.at(16 * warp).store(d_scores[first // 4 : (first + CHUNK) // 4])
            cute.arch.sync_threads()
            sums = fragments.zeros(self.index_dim)
            for other in range(WARPS):
                transposed = stored.at(16 * other, 16 * warp).across(transposed=True)
                mma.add_product(
                    sums, transposed, self.mma_tile(self.warp_tile(base, other), self.index_dim)
                )
            cute.arch.sync_threads()
            targets = accumulate.key_rows(work_item, first + 16 * warp)
            accumulate.add_rows(p.key_sums, sums, targets, self.index_dim, 0, self.how)
