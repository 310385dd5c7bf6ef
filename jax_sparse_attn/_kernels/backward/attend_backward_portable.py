"""Key-stationary backward: hold a block and its gradients, and walk a work item's rows.

The grid is persistent; gradients/work_items.py says how it claims work. A gathered tile is 32 rows.
Each warp holds dK and dV of 16 keys, and then computes a share of the tile's dQ while the next
tile's rows arrive.
"""

from functools import partial

import cutlass
from cutlass import Float32, Int32, cute, range_constexpr

from ..cache import block_copies
from ..cache.pages import Chunk
from ..gradients import accumulate, work_items
from ..gradients.work_items import WORK_ITEM_BYTES, Row, WorkItem
from ..hardware import cta, fragments, gather, mma, ptx
from ..variant import Variant, capability
from . import score_gradients
from .params import AttendBackward
from .score_gradients import COLUMN_BYTES, Columns

ROWS = 32
_KEY, _VALUE, _QUERY, _D_OUTPUT, _D_SCORES = range(5)  # the tiles in shared memory


class Kernel(ptx.Static):
    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim and variant.block_size
        self.dtype = ptx.DTYPES[variant.dtype]
        self.head_dim, self.block_size = variant.head_dim, variant.block_size
        self.warps = self.block_size // 16
        self.threads, self.ctas_per_sm = 32 * self.warps, 8 // self.warps
        self.how = "vectors" if capability(variant.arch) >= 90 else "scalars"
        shapes = [(self.block_size, self.head_dim)] * 2 + [(ROWS, self.head_dim)] * 2
        self.tiles, self.columns_at = [], 0
        for rows, columns in [*shapes, (self.block_size, ROWS)]:
            self.tiles.append((self.columns_at, columns))
            self.columns_at += rows * mma.row_bytes(columns)
        self.work_item_at = self.columns_at + ROWS * COLUMN_BYTES
        self.shared_bytes = self.work_item_at + WORK_ITEM_BYTES

    def tile(self, base: Int32, which: int) -> mma.Tile:
        offset, columns = self.tiles[which]
        return mma.Tile(base + offset, columns, self.dtype)

    @cute.jit
    def run(self, p: AttendBackward) -> None:
        base = cta.allocate_bytes(self.shared_bytes, 128)
        warp = cta.warp_number()
        p = p._replace(scale_log2=ptx.times_factor(p.scale_log2, p.scale_factor))
        work_items.visit_together(
            p.plan, base + self.work_item_at, partial(self.walk, p, base, warp)
        )

    @cute.jit
    def walk(self, p: AttendBackward, base: Int32, warp: Int32, work_item: WorkItem) -> None:
        chunk = Chunk(work_item.first_key, work_item.keys, work_item.kv_head)
        shape = (self.block_size, self.head_dim)
        for i in range_constexpr(2):
            tile = self.tile(base, _KEY + i).address
            place = mma.place(self.head_dim)
            array = (p.cache.key, p.cache.value)[i]
            block_copies.copy_block(
                array, p.cache.token_rows, None, chunk, shape, self.threads, place, tile
            )
        row = (warp & 1) * 16 + (cute.arch.lane_idx() & 15)
        self.gather(
            p,
            base,
            warp,
            work_items.move_to_row(p.plan, work_items.read_pair(p.plan, work_item, row), row),
        )
        d_key, d_value = [fragments.zeros(self.head_dim) for _ in range(2)]
        boost = score_gradients.load_boost(p, work_item, self.dtype)
        usual = score_gradients.usual_limit(p, 16 * warp)
        for _ in cutlass.range(0, work_item.pairs * p.plan.group, ROWS, unroll=1):
            row += ROWS
            pair = work_items.read_pair(p.plan, work_item, row)
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            self.add_d_keys(p, base, warp, d_key, d_value, boost, usual)
            targets = Columns(base + self.columns_at, ROWS).sum_rows((warp & 1) * 16)
            cute.arch.sync_threads()
            self.gather(p, base, warp, work_items.move_to_row(p.plan, pair, row))
            self.add_d_query(p, base, warp, targets)
        cute.arch.cp_async_wait_group(0)
        sums = [(p.key_sums, d_key), (p.value_sums, d_value)]
        accumulate.flush_keys(work_item, 16 * warp, sums, self.how)

    @cute.jit
    def gather(self, p: AttendBackward, base: Int32, warp: Int32, row: Row) -> None:
        """Warps 0 and 1 copy the queries and the columns, warps 2 and 3 the output gradients."""
        warp_tile = self.tile(base, _QUERY).at(16 * warp).address
        if warp < 2:
            Columns(base + self.columns_at, ROWS).write(p, 16 * warp, row)
        if warp < 4:
            array = ptx.select(warp < 2, p.query, p.d_output)
            gather.gather_warp_tile(array, row.query, self.head_dim, warp_tile)

    def add_d_keys(
        self,
        p: AttendBackward,
        base: Int32,
        warp: Int32,
        d_key: cute.Tensor,
        d_value: cute.Tensor,
        boost: Float32 | float,
        usual: Int32,
    ) -> None:
        key, value, query, d_output, stored = (self.tile(base, i) for i in range(5))
        scores, d_weights = fragments.accumulator(ROWS), fragments.accumulator(ROWS)
        columns = Columns(base + self.columns_at, ROWS)
        mma.tile_times_transposed(scores, key.at(16 * warp), query, self.head_dim)
        score_gradients.recompute_weights(p, scores, columns.biases(), columns, 16 * warp, usual)
        weights = fragments.round_weights(scores, self.dtype)
        mma.tile_times_transposed(d_weights, value.at(16 * warp), d_output, self.head_dim)
        d_scores = score_gradients.key_operand(p, weights, d_weights, columns, self.dtype, boost)
        weights = score_gradients.value_operand(p, weights, columns, self.dtype)
        stored.at(16 * warp).store(d_scores)
        mma.add_product(d_value, weights, d_output)
        mma.add_product(d_key, d_scores, query)

    def add_d_query(
        self, p: AttendBackward, base: Int32, warp: Int32, targets: list[Int32]
    ) -> None:
        """Even warps share the channels of the first 16 rows, and odd warps those of the others."""
        channels = 2 * self.head_dim // self.warps
        first, sums = (warp >> 1) * channels, fragments.zeros(channels)
        for k in range(0, self.block_size, 16):
            d_scores = self.tile(base, _D_SCORES).at(k, (warp & 1) * 16).across(transposed=True)
            mma.add_product(sums, d_scores, self.tile(base, _KEY).at(k, first))
        accumulate.add_query_rows(
            p.plan, p.query_sums, sums, targets, self.head_dim, first, self.how
        )
