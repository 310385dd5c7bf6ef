"""Decide, for every pair of a token and a block, which attention kernel computes it.

One warp plans one tile, a span of tokens from one sequence at a time. It marks in shared memory
which tokens want which block, over a window of block numbers; setting a bit twice is harmless, so
repeated entries count once. A block that enough tokens want becomes a step of the span, and so does
a block that a token sees only in part, or that has holes. The other pairs become strays, which
therefore need no mask.

The order of steps (ascending) and of a token's strays (by window, then as listed) is fixed, and
that is all that the results' rounding depends on.
"""

import functools
import operator

import cutlass
from cutlass import Boolean, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention.lists import list_address
from ..attention.spans import find_span
from ..cache.pages import PIECE, Chunk, is_hole
from ..hardware import ptx
from ..variant import Variant
from .params import HOLES_SHIFT, SPAN_WORDS, PlanTiles
from .tiles import Tile, locate_tile

WINDOW = 512  # blocks; at 14 KB a warp, 15 warps share an SM
NO_BLOCK = 2**31 - 1


class Kernel:
    threads = 32
    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.tiling = tiling = variant.family.tiling
        self.mask_words = tiling.consumers * tiling.mask_words
        self.columns = (
            self.mask_words + 1
        )  # and one bit for each consumer that sees the block in part

        @cute.struct
        class Shared:
            wanted: cute.struct.MemRange[Int32, WINDOW * self.columns]
            visible: cute.struct.MemRange[Int32, tiling.consumers * tiling.rows]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: PlanTiles) -> None:
        lane, index = cute.arch.lane_idx(), cute.arch.block_idx()[0]
        shared = SmemAllocator().allocate(self.shared)
        wanted = shared.wanted.get_tensor(cute.make_layout(WINDOW * self.columns))
        visible = shared.visible.get_tensor(
            cute.make_layout(self.tiling.consumers * self.tiling.rows)
        )
        tile = locate_tile(p, index, self.tiling.consumers)
        for token in range(lane, self.tiling.consumers * p.consumer_tokens, 32):
            p.stray_count[tile.first_slot + token] = 0
            if token < tile.tokens:
                visible[token] = p.visible[tile.first_query + token]
        cute.arch.sync_warp()

        begin = Int32(0)
        while begin < tile.tokens:
            end, key_start, keys = find_span(p, tile.first_query, begin, tile.tokens)
            blocks, sequence = blocks_holding(p, keys), Chunk(key_start, keys, tile.kv_head)
            first_step = (tile.first_slot + begin) * p.top_k
            base, next_step = Int32(0), first_step
            while base < blocks:
                width = cutlass.min(WINDOW, blocks - base)
                for word in range(lane, width * self.columns, 32):
                    wanted[word] = 0
                cute.arch.sync_warp()
                next_base = self.mark(p, tile, wanted, visible, begin, end, base)
                cute.arch.sync_warp()
                next_step, left_over = self.emit_steps(p, wanted, base, width, sequence, next_step)
                cute.arch.sync_warp()
                if left_over:
                    for token in range(begin + lane, end, 32):
                        self.emit_strays(p, tile, wanted, token, base, width, key_start)
                cute.arch.sync_warp()
                base = next_base
            span = ptx.address_of(p.spans, (tile.first_slot + begin) * SPAN_WORDS)
            ptx.store_if(lane == 0, span, [next_step - first_step, end, key_start, Int32(0)])
            begin = end

    def mask_bit(self, p: PlanTiles, token: Int32) -> tuple[Int32, Int32, Int32]:
        """A token's consumer, and its word and bit in a block's masks."""
        consumer, member = ptx.divide(token, p.consumer_tokens)
        return (
            consumer,
            consumer * self.tiling.mask_words + (member >> 5),
            Int32(1) << (member & 31),
        )

    @cute.jit
    def mark(
        self,
        p: PlanTiles,
        tile: Tile,
        wanted: cute.Tensor,
        visible: cute.Tensor,
        begin: Int32,
        end: Int32,
        base: Int32,
    ) -> Int32:
        """Mark the span's entries in the window at `base`; return the lowest block beyond it."""
        beyond, entries = Int32(NO_BLOCK), end * p.top_k
        for first in range(begin * p.top_k + cute.arch.lane_idx(), entries, 32 * 6):
            batch = []
            for i in range_constexpr(6):  # all loads are in flight before the first is used
                token, entry = ptx.divide(cutlass.min(first + 32 * i, entries - 1), p.top_k)
                batch.append((token, ptx.load(tokens_list(p, tile, token) + 4 * entry)))
            for i in range_constexpr(6):
                token, block = batch[i]
                keys = visible[token]
                if (block >= base) & (block < blocks_holding(p, keys)):
                    if block - base < WINDOW:
                        consumer, word, bit = self.mask_bit(p, token)
                        row = wanted.iterator + (block - base) * self.columns
                        cute.arch.atomic_or(row + word, bit)
                        if block == keys >> p.block_shift:
                            cute.arch.atomic_or(row + self.mask_words, Int32(1) << consumer)
                    else:
                        beyond = cutlass.min(beyond, block)
        return cute.arch.warp_redux_sync(beyond, "min")

    def choose(self, p: PlanTiles, row: list[Int32]) -> list[Int32]:
        """Given a block's row of marks, return the masks of the consumers that take it."""
        size, forced = self.tiling.mask_words, row[-1]
        consumers = [
            row[consumer * size : (consumer + 1) * size]
            for consumer in range(self.tiling.consumers)
        ]
        counts = [sum(map(cute.arch.popc, masks)) for masks in consumers]
        willing = [(n >= p.consumer_quorum) | (forced >> i & 1 != 0) for i, n in enumerate(counts)]
        total = sum(ptx.select(yes, n, 0) for yes, n in zip(willing, counts, strict=True))
        walked = (total >= p.tile_quorum) | (forced != 0)
        return [
            ptx.select(walked & yes, mask, 0)
            for yes, masks in zip(willing, consumers, strict=True)
            for mask in masks
        ]

    @cute.jit
    def extent(self, p: PlanTiles, block: Chunk, row: list[Int32]) -> Int32:
        count = cutlass.min(block.count, Int32(1) << p.block_shift)
        extent = count
        if (p.pages.shift > 0) & (functools.reduce(operator.or_, row) != 0):
            for piece in range_constexpr(8):
                keys = Chunk(block.first_key, count, block.kv_head).after(PIECE * piece)
                extent |= Int32(is_hole(p.pages, keys)) << (HOLES_SHIFT + piece)
        return extent

    @cute.jit
    def emit_steps(
        self, p: PlanTiles, wanted: cute.Tensor, base: Int32, width: Int32, keys: Chunk, step: Int32
    ) -> tuple[Int32, Boolean]:
        """Write the window's steps and unmark them. Return the next step, and if marks remain."""
        lane, remaining = cute.arch.lane_idx(), Int32(0)
        for first in range(0, width, 32):
            at, inside = (first + lane) * self.columns, first + lane < width
            row = [ptx.select(inside, wanted[at + i], 0) for i in range(self.columns)]
            block = base + first + lane
            extent = self.extent(p, keys.after(block << p.block_shift), row)
            row[-1] |= ptx.select(extent >> HOLES_SHIFT != 0, Int32(-1), 0)
            taken, any_taken = self.choose(p, row), Int32(0)
            for i in range_constexpr(self.mask_words):
                wanted[at + i] = row[i] ^ taken[i]
                remaining |= row[i] ^ taken[i]
                any_taken |= taken[i]
            voters = cute.arch.vote_ballot_sync(any_taken != 0)
            mine = step + cute.arch.popc(voters & Int32(cute.arch.lanemask_lt()))
            words = [block, extent, *taken]
            for i in range_constexpr(0, len(words), 2):
                address = ptx.address_of(p.steps, mine * self.tiling.step_words + i)
                ptx.store_if(any_taken != 0, address, words[i : i + 2])
            step += cute.arch.popc(voters)
        return step, cute.arch.vote_any_sync(remaining != 0)

    @cute.jit
    def emit_strays(
        self,
        p: PlanTiles,
        tile: Tile,
        wanted: cute.Tensor,
        token: Int32,
        base: Int32,
        width: Int32,
        key_start: Int32,
    ) -> None:
        """Append one token's remaining marks to its strays, and count them into their buckets."""
        _, word, bit = self.mask_bit(p, token)
        slot, entries = tile.first_slot + token, tokens_list(p, tile, token)
        # Whole blocks of a batch row do not overlap, so no two start in the same aligned block.
        l2_group = ptx.divide(cute.arch.block_idx()[0], p.l2_group_tiles)[0]
        first_bucket = l2_group * (p.keys >> p.block_shift)
        first_bucket += ptx.divide(key_start, p.keys)[1] >> p.block_shift
        count = p.stray_count[slot]
        for entry in cutlass.range(p.top_k, unroll=4):
            block = ptx.load(entries + 4 * entry)
            if (block >= base) & (block < base + width):
                marks = wanted.iterator + (block - base) * self.columns + word
                if cute.arch.atomic_and(marks, ~bit) & bit != 0:
                    bucket = first_bucket + block
                    p.strays[slot * p.top_k + count] = bucket
                    p.bucket_key[bucket] = key_start + (block << p.block_shift)
                    ptx.asm("red.global.add.s32 [$0], 1;", ptx.address_of(p.bucket_size, bucket))
                    count += 1
        p.stray_count[slot] = count


def blocks_holding(p: PlanTiles, keys: Int32) -> Int32:
    return ((keys - 1) >> p.block_shift) + 1


def tokens_list(p: PlanTiles, tile: Tile, token: Int32) -> Int64:
    return list_address(p, (tile.first_query + token) * p.kv_heads + tile.kv_head)
