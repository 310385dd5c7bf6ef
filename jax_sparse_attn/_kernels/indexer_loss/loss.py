"""The indexer's loss, its gradients or both, key-stationary, with accumulators in registers.

The grid is persistent; gradients/work_items.py says how it claims work items. A gathered tile is 64
pairs, 16 for each warp. A family supplies the teacher.
"""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Int32, cute

from ..cache import block_copies
from ..cache.pages import Chunk
from ..gradients import accumulate, work_items
from ..gradients.work_items import WORK_ITEM_BYTES, Row, WorkItem
from ..hardware import cta, fragments, gather, mma, ptx
from ..variant import Variant, capability
from . import divergence
from .params import IndexLoss

PAIRS, WARPS = 64, 4
CHUNK = 64  # keys whose gradients are computed at a time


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

    def teach(self, p: IndexLoss, keys: Int32, warp_tile: Int32, source: Int32) -> cute.Tensor:
        """The sum of the heads' weights, unmasked. It ends by requesting the index queries."""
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
        work_items.visit_together(
            p.plan, base + self.work_item_at, partial(self.walk, p, base, warp)
        )

    @cute.jit
    def walk(self, p: IndexLoss, base: Int32, warp: Int32, work_item: WorkItem) -> None:
        self.load_keys(p, base, work_item)
        for first in cutlass.range(16 * warp, work_item.pairs + 16 * warp, PAIRS, unroll=1):
            row = first + (cute.arch.lane_idx() & 15)
            pair = work_items.move_to_row(p.plan, work_items.read_pair(p.plan, work_item, row), row)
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
        rows = divergence.rows_of_halves(pair)
        divergence.normalize(p, teacher, logits, rows)
        if p.losses != 0:
            divergence.write_losses(p, teacher, logits, rows)
        if p.backward != 0:
            d_scores = divergence.d_scores(p, teacher, logits, rows, self.dtype)
            self.add_gradients(p, base, warp, work_item, d_scores, rows)

    @cute.jit
    def request(self, p: IndexLoss, warp_tile: Int32, source: Int32, head: Int32) -> None:
        """Start copying a head's queries. The index queries follow the last head."""
        if head < p.teacher_heads:
            rows = source * p.teacher_heads + head
            gather.gather_panels(p.query, rows, self.head_dim, warp_tile)
        elif head == p.teacher_heads:
            gather.gather_warp_tile(p.index_query, source, self.index_dim, warp_tile)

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
        divergence.add_d_query(p, sums, rows, self.how)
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
