"""Key-stationary backward: hold a block and its gradients, and walk an item's rows, 64 a slab.

The grid is persistent; gradients/work_items.py says how it claims items.

    crews      one warpgroup for each 64 keys: four products a slab, dK and dV in registers. They
               never wait for each other, so one's exponentials overlap the other's products.
    courier    the last warpgroup: claims items, loads blocks, gathers rows two slabs ahead, and
               computes dQ and adds it to global memory, so that no crew waits for those additions

    ring         guards                        full after              empty after
    block        the item, keys and values     their TMA loads         the courier's last dQ
    row_ring     a slab's Q, dO and columns    the courier's copies    the crews' dK and dV
    score_ring   a slab's dS, [keys, rows]     the crews' stores       the courier's dQ

Items alternate between two places in shared memory, since crews read theirs again to flush.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..cache.block_loads import load_block
from ..cache.pages import Chunk
from ..cache.tiles import SwizzledTiles
from ..gradients import accumulate, work_items
from ..gradients.work_items import ITEM_BYTES, Item, Row
from ..hardware import cta, fragments, gather, ptx, wgmma
from ..hardware.pipeline import Ring, arrive_after_copies, make_ring
from ..hardware.swizzle import chunk_offset, store_strip, swizzled_tile, transposed
from ..variant import Variant
from . import score_gradients
from .params import AttendBackward
from .score_gradients import COLUMN_BYTES, Columns

ROWS = 64
ROW_SLOTS, SCORE_SLOTS = 3, 2
CREW_REGISTERS, COURIER_REGISTERS = 216, 72  # with two crews; 168 each at launch


class Shared(NamedTuple):
    base: Int32
    block: Ring
    row_ring: Ring
    score_ring: Ring


class Kernel(SwizzledTiles):
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.crews = self.block_size // 64
        self.threads = 128 * (self.crews + 1)
        self.score_bytes = 2 * ROWS * self.block_size
        self.rows_at = 2 * self.block_bytes
        self.scores_at = self.rows_at + ROW_SLOTS * 2 * self.query_bytes
        self.columns_at = self.scores_at + SCORE_SLOTS * self.score_bytes
        self.items_at = self.columns_at + ROW_SLOTS * ROWS * COLUMN_BYTES
        size = self.items_at + 2 * ITEM_BYTES

        @cute.struct
        class Storage:
            data: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            barriers: cute.struct.MemRange[Int64, 2 * (1 + ROW_SLOTS + SCORE_SLOTS)]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    def slab_rows(self, shared: Shared, turn: Int32) -> Int32:
        """The address of a slab's queries. Its output gradients follow them."""
        return shared.base + self.rows_at + shared.row_ring.slot(turn) * 2 * self.query_bytes

    def slab_columns(self, shared: Shared, turn: Int32) -> Int32:
        return shared.base + self.columns_at + shared.row_ring.slot(turn) * ROWS * COLUMN_BYTES

    def slab_scores(self, shared: Shared, turn: Int32) -> Int32:
        return shared.base + self.scores_at + shared.score_ring.slot(turn) * self.score_bytes

    def item(self, shared: Shared, number: Int32) -> Int32:
        return shared.base + self.items_at + (number & 1) * ITEM_BYTES

    @cute.jit
    def run(self, p: AttendBackward) -> None:
        warp = cta.warp_number()
        storage = SmemAllocator().allocate(self.storage)
        barriers = storage.barriers.data_ptr()
        shared = Shared(
            storage.data.data_ptr().toint(),
            make_ring(barriers, 1),
            make_ring(barriers + 2, ROW_SLOTS),
            make_ring(barriers + 2 + 2 * ROW_SLOTS, SCORE_SLOTS),
        )
        if cute.arch.thread_idx()[0] == 0:
            shared.block.initialize(consumers=1)
            shared.row_ring.initialize(consumers=4 * self.crews, producers=128 + 4)
            shared.score_ring.initialize(consumers=4, producers=4 * self.crews)
        cta.publish_barriers()

        if warp < 4 * self.crews:
            if const_expr(self.crews == 2):
                cute.arch.setmaxregister_increase(CREW_REGISTERS)
            self.crew(self.rescaled(p), shared, warp)
        else:
            if const_expr(self.crews == 2):
                cute.arch.setmaxregister_decrease(COURIER_REGISTERS)
            self.courier(p, shared, (warp & 3) * 16)

    @cute.jit
    def crew(self, p: AttendBackward, shared: Shared, warp: Int32) -> None:
        number, turn = Int32(0), Int32(0)
        slabs = self.await_item(p, shared, number)
        while slabs > 0:
            d_key, d_value = [fragments.zeros(self.head_dim) for _ in range(2)]
            for _ in cutlass.range(slabs, unroll=1):
                self.crew_slab(p, shared, warp, turn, d_key, d_value)
                turn += 1
            item = work_items.read_item(self.item(shared, number))
            sums = [(p.key_sums, d_key), (p.value_sums, d_value)]
            accumulate.flush_keys(p, item, 16 * warp, sums, 4 * self.crews, "vectors")
            number += 1
            slabs = self.await_item(p, shared, number)

    def await_item(self, p: AttendBackward, shared: Shared, number: Int32) -> Int32:
        """Wait for an item and its block, and return its number of slabs."""
        shared.block.wait_full(number)
        return _slabs(p, work_items.read_item(self.item(shared, number)))

    def crew_slab(
        self,
        p: AttendBackward,
        shared: Shared,
        warp: Int32,
        turn: Int32,
        d_key: cute.Tensor,
        d_value: cute.Tensor,
    ) -> None:
        mine = shared.base + (warp >> 2) * 64 * 128
        key, value = (
            swizzled_tile(self.dtype, mine + offset, 64, self.head_dim, self.block_size)
            for offset in (0, self.block_bytes)
        )
        rows, columns = self.slab_rows(shared, turn), self.slab_columns(shared, turn)
        query, d_output = self.tile(rows, ROWS), self.tile(rows + self.query_bytes, ROWS)
        scores, d_weights = fragments.accumulator(ROWS), fragments.accumulator(ROWS)
        shared.row_ring.wait_full(turn)
        ptx.fence_async_proxy()
        wgmma.start(scores, key, query)
        wgmma.wait()
        score_gradients.recompute_weights(p, scores, columns, 16 * warp)
        weights = fragments.round_weights(scores, self.dtype)
        ptx.keep(*weights)  # the scores' registers must be free before the next product
        wgmma.start(d_weights, value, d_output)
        wgmma.wait()
        weights, d_scores = score_gradients.product_operands(
            p, weights, d_weights, columns, self.dtype
        )

        shared.score_ring.wait_empty(turn)
        store_strip(self.slab_scores(shared, turn), 16 * warp, d_scores)
        wgmma.start(d_value, weights, transposed(d_output), accumulate=True)
        wgmma.start(d_key, d_scores, transposed(query), accumulate=True)
        ptx.fence_async_proxy()
        shared.score_ring.publish(turn)
        wgmma.wait()
        shared.row_ring.release(turn)

    @cute.jit
    def courier(self, p: AttendBackward, shared: Shared, first_row: Int32) -> None:
        number, turn, segment, slabs = Int32(0), Int32(0), Int32(0), Int32(1)
        while slabs > 0:
            leader = cute.arch.thread_idx()[0] == 128 * self.crews
            if leader:
                segment = work_items.claim(p, segment, self.item(shared, number))
            cute.arch.barrier(barrier_id=1, number_of_threads=128)  # the keys are free now, too
            item = work_items.read_item(self.item(shared, number))
            slabs = _slabs(p, item)
            row = first_row + (cute.arch.lane_idx() & 15)
            pair = work_items.read_pair(p, item, row)
            if first_row == 0:
                self.load_block(p, shared, item)
            for ahead in cutlass.range(slabs + ROW_SLOTS - 1, unroll=1):
                if ahead < slabs:
                    self.gather(
                        p, shared, turn + ahead, first_row, work_items.move_to_row(p, pair, row)
                    )
                    row += ROWS
                    pair = work_items.read_pair(p, item, row)
                if ahead >= ROW_SLOTS - 1:
                    self.add_d_query(p, shared, turn + ahead - (ROW_SLOTS - 1), first_row)
            turn += slabs
            number += 1

    @cute.jit
    def load_block(self, p: AttendBackward, shared: Shared, item: Item) -> None:
        full, chunk = shared.block.full(0), Chunk(item.first_key, item.keys, item.kv_head)
        if item.pairs > 0:
            tiles = {"key": shared.base, "value": shared.base + self.block_bytes}
            load_block(p, chunk, self.block_size, (self.block_size, self.data_bytes), tiles, full)
        else:
            shared.block.publish(0)

    def gather(
        self, p: AttendBackward, shared: Shared, turn: Int32, first_row: Int32, row: Row
    ) -> None:
        def place(row: Int32, chunk: Int32) -> Int32:
            return self.slab_rows(shared, turn) + chunk_offset(ROWS, first_row + row, chunk)

        shared.row_ring.wait_empty(turn)
        arrays = [p.query, p.d_output]
        gather.gather_rows(arrays, row.query, 16, self.head_dim, place, self.query_bytes)
        Columns(self.slab_columns(shared, turn), ROWS).write(p, first_row, row)
        arrive_after_copies(shared.row_ring.full(turn))
        shared.row_ring.publish(turn)

    @cute.jit
    def add_d_query(self, p: AttendBackward, shared: Shared, turn: Int32, first_row: Int32) -> None:
        """64 channels at a time, which is what the courier's registers hold."""
        d_scores = swizzled_tile(self.dtype, self.slab_scores(shared, turn), self.block_size, ROWS)
        targets = Columns(self.slab_columns(shared, turn), ROWS).sum_rows(first_row)
        shared.score_ring.wait_full(turn)
        for first in cutlass.range(0, self.head_dim, 64, unroll=1):
            panel = shared.base + 2 * first * self.block_size
            sums = fragments.accumulator(64)
            key = swizzled_tile(self.dtype, panel, self.block_size, 64)
            wgmma.start(sums, transposed(d_scores), transposed(key))
            wgmma.wait()
            if first == self.head_dim - 64:
                shared.score_ring.release(turn)
            accumulate.add_query_rows(p, sums, targets, self.head_dim, first, "vectors")


def _slabs(p: AttendBackward, item: Item) -> Int32:
    return (item.pairs * p.group + ROWS - 1) >> 6
