"""dQ = dS @ KV. The grid is persistent.

Gathering bounds it, so a work item is all of a list's heads and half of the channels. A stage has
that half of a chunk's tokens, and their dS. Of 576 channels the first half has 256.

    warps 0-7    a warpgroup for each 64 heads
    warps 8-11   gather. The lists are sort_lists', so no chunk is skipped.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute, range_constexpr

from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import chunk_offset, swizzled_tile, transposed
from ..variant import Variant
from . import d_scores, lists, token_softmax, work_items
from .params import CHUNK, HEADS, MATRIX_BYTES, MAX_HEADS, Tokens
from .stages import TokenKernel

STAGES, HALF = 8, 256
AHEAD = 4 * CHUNK  # entries that are read at a time
SLOPE_BYTES = HEADS // 16 * MATRIX_BYTES  # a group's dS of 16 entries
CONSUMER_REGISTERS, GATHER_REGISTERS = 216, 72


class Kernel(TokenKernel):
    threads = 384

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.width = self.head_dim - HALF
        self.slopes_at = 2 * CHUNK * self.width
        self.stage_bytes = self.slopes_at + 2 * CHUNK * MAX_HEADS
        self.layout = SharedLayout(STAGES * self.stage_bytes, [STAGES])
        self.shared_bytes = self.layout.size

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        tiles, (pipeline,), _ = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            pipeline.initialize(WARPGROUP * p.head_groups, copy_arrivals(WARPGROUP))
        cta.publish_barriers()

        turn, first, stride = Int32(0), cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        if warp < 2 * WARPGROUP:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < WARPGROUP * p.head_groups:
                for index in cutlass.range(first, 2 * p.slots, stride, unroll=1):
                    turn = self.add(p, index, tiles, pipeline, turn, warp)
        else:
            cute.arch.setmaxregister_decrease(GATHER_REGISTERS)
            for index in cutlass.range(first, 2 * p.slots, stride, unroll=1):
                turn = self.gather(p, index, tiles, pipeline, turn)
            cute.arch.cp_async_wait_group(0)

    def read_entries(self, p: Tokens, slot: Int32, first: Int32) -> list[Int32]:
        """Those whose rows this thread copies."""
        place = first + (cute.arch.thread_idx()[0] >> 3 & 15)
        start = p.cache.token_indices + 4 * (Int64(slot) * p.padded_top_k + place)
        return [
            ptx.load_if(place + i < p.padded_top_k, start + 4 * i, Int32(-1))
            for i in range(0, AHEAD, 16)
        ]

    @cute.jit
    def gather(
        self, p: Tokens, index: Int32, tiles: Int32, pipeline: Pipeline, turn: Int32
    ) -> Int32:
        following = self.read_entries(p, index >> 1, Int32(0))
        listed = lists.open_list(p, work_items.whole_list(p, index >> 1))
        for first in cutlass.range(0, listed.end, AHEAD, unroll=1):
            entries, following = following, self.read_entries(p, index >> 1, first + AHEAD)
            for i in range_constexpr(AHEAD // CHUNK):
                if first + CHUNK * i < listed.end:
                    pipeline.wait_empty(turn)
                    tile = tiles + pipeline.stage(turn) * self.stage_bytes
                    self.copy_halves(p, listed, entries[2 * i : 2 * i + 2], index & 1, tile)
                    self.copy_slopes(p, index >> 1, first + CHUNK * i, tile + self.slopes_at)
                    arrive_after_copies(pipeline.full(turn))
                    turn += 1
        return turn

    def copy_halves(
        self, p: Tokens, listed: lists.List, entries: list[Int32], half: Int32, tile: Int32
    ) -> None:
        row, chunk = ptx.divide(cute.arch.thread_idx()[0] & 127, 8)
        for i, entry in enumerate(entries):
            key = Int64((listed.start + entry) * p.kv_heads + listed.kv_head)
            source = p.cache.key.data + 2 * (key * self.head_dim + HALF * half) + 16 * chunk
            for channel in range(0, self.width, 64):
                target = tile + chunk_offset(CHUNK, row, chunk) + 128 * 16 * i + 2 * CHUNK * channel
                wanted = (entry >= 0) & (half == 1) if channel >= HALF else entry >= 0
                ptx.copy_async_if(wanted, target, source + 2 * channel)

    def copy_slopes(self, p: Tokens, slot: Int32, first: Int32, target: Int32) -> None:
        """Each thread copies what the same thread of each consumer reads."""
        thread = cute.arch.thread_idx()[0] & 127
        for group in range(MAX_HEADS // HEADS):
            source = self.workspace.address(
                p, slot * p.head_groups + group, first, thread >> 1 & -16
            )
            for i in range(2):
                at = target + (2 * group + i) * SLOPE_BYTES + 16 * thread
                ptx.copy_async_if(
                    group < p.head_groups, at, source + i * self.workspace.block_bytes
                )

    @cute.jit
    def add(
        self, p: Tokens, index: Int32, tiles: Int32, pipeline: Pipeline, turn: Int32, warp: Int32
    ) -> Int32:
        work_item, last = work_items.whole_list(p, index >> 1), self.width - 64
        sums, last_sums = fragments.zeros(last), fragments.zeros(64)
        mine = 2 * SLOPE_BYTES * (warp >> 2) + 16 * (cute.arch.thread_idx()[0] & 127)
        end = lists.open_list(p, work_item).end
        stored = self.take_slopes(pipeline, turn, tiles + mine, end > 0)
        for following in cutlass.range(CHUNK, end + CHUNK, CHUNK, unroll=1):
            tile = tiles + pipeline.stage(turn) * self.stage_bytes
            words = d_scores.by_heads(stored)
            self.multiply(sums, words, tile)
            self.multiply(last_sums, words, tile + 2 * CHUNK * last)
            stored = self.take_slopes(pipeline, turn + 1, tiles + mine, following < end)
            wgmma.wait()
            pipeline.release(turn)
            turn += 1
        factors = [ptx.load_factor(p.row_factors, work_item.batch(p))] * 2
        first, target = HALF * (index & 1), (p.d_query, self.head_dim)
        token_softmax.store_channels(
            p, work_item, (16 * warp, first), sums, factors, target, self.dtype
        )
        if (index & 1 == 1) | (last < HALF):
            corner = 16 * warp, first + last
            token_softmax.store_channels(
                p, work_item, corner, last_sums, factors, target, self.dtype
            )
        return turn

    @cute.jit
    def take_slopes(
        self, pipeline: Pipeline, turn: Int32, mine: Int32, exists: Boolean
    ) -> list[list[Int32]]:
        """Wait for a stage, and read its dS."""
        if exists:
            pipeline.wait_full(turn)
        ptx.fence_async_proxy()
        mine += pipeline.stage(turn) * self.stage_bytes + self.slopes_at
        return [ptx.load_shared(mine + i, 4) for i in (0, SLOPE_BYTES)]

    def multiply(self, sums: cute.Tensor, words: list[Int32], tile: Int32) -> None:
        keys = swizzled_tile(self.dtype, tile, CHUNK, 2 * cute.size(sums))
        wgmma.start(sums, words, transposed(keys), accumulate=True)
