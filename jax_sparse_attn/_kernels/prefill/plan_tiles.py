"""Decide, for every pair of a token and a block, which attention kernel computes it.

One warp plans one tile, a span of tokens from one sequence at a time. It marks in shared memory
which tokens want which block, over a range of block numbers; setting a bit twice is harmless, so
repeated entries count once. A block that enough tokens want becomes a step of the span, and so does
a block that a token sees only in part, or that has holes. The other pairs become strays, which
therefore need no mask.

The order of steps (ascending) and of a token's strays (by range, then as listed) is fixed, and
that is all that the results' rounding depends on.
"""

import functools
import operator
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention.buckets import find_bucket
from ..attention.lists import Window, is_plain, listed_block, plain_block
from ..attention.spans import find_span
from ..cache.pages import PIECE, Chunk, is_hole
from ..hardware import ptx
from ..variant import Variant
from .params import HAS_EDGE, HOLES_SHIFT, ROUND_WORDS, SPAN_WORDS, PlanTiles
from .tiles import Tile, locate_tile

RANGE = 512  # blocks; at 15 KB a warp, 14 warps share an SM
QUEUE = 64
NO_BLOCK = 2**31 - 1


class Shared(NamedTuple):
    wanted: cute.Tensor
    visible: cute.Tensor
    queue: cute.Tensor


class Tokens(NamedTuple):
    """A span. `plain` is `is_plain` of the lists, for which there is shorter code."""

    tile: Tile
    begin: Int32
    end: Int32
    keys: Chunk

    def first_step(self, p: PlanTiles) -> Int32:
        return (self.tile.first_slot + self.begin) * p.top_k

    def entry(self, p: PlanTiles, token: Int32, entry: Int32, plain: bool) -> Int32:
        row = (self.tile.first_query + token) * p.kv_heads + self.tile.kv_head
        return (plain_block if plain else listed_block)(p.lists, row, entry)

    def hidden(self, p: PlanTiles, token: Int32, plain: bool) -> Int32:
        return (
            Int32(0) if plain else ptx.load_optional(p.lists.hidden, self.tile.first_query + token)
        )


class Kernel:
    threads = 32
    ctas_per_sm, starts_early = 0, True

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.tiling = tiling = variant.family.tiling
        self.mask_words = tiling.consumers * tiling.mask_words
        # And a word with HAS_EDGE, and a bit for each consumer that sees the block in part.
        self.columns = self.mask_words + 1
        self.tokens = tiling.consumers * tiling.rows

        @cute.struct
        class Storage:
            wanted: cute.struct.Align[cute.struct.MemRange[Int32, RANGE * self.columns], 16]
            visible: cute.struct.MemRange[Int32, self.tokens]
            queue: cute.struct.MemRange[Int32, QUEUE]

        self.shared, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: PlanTiles) -> None:
        lane, index = cute.arch.lane_idx(), cute.arch.block_idx()[0]
        storage = SmemAllocator().allocate(self.shared)
        shared = Shared(
            storage.wanted.get_tensor(cute.make_layout(RANGE * self.columns)),
            storage.visible.get_tensor(cute.make_layout(self.tokens)),
            storage.queue.get_tensor(cute.make_layout(QUEUE)),
        )
        tile = locate_tile(p, index, self.tiling.consumers)
        for token in range(lane, self.tiling.consumers * p.consumer_tokens, 32):
            p.stray_count[tile.first_slot + token] = 0
            if token < tile.tokens:
                shared.visible[token] = p.visible[tile.first_query + token]
        if (index == 0) & (lane <= 2 * ROUND_WORDS) & (ptx.address_of(p.only_round) != 0):
            p.only_round[lane] = ptx.select(lane == ROUND_WORDS, cute.arch.grid_dim()[0], 0)
        cute.arch.sync_warp()

        begin = Int32(0)
        while begin < tile.tokens:
            end, key_start, keys = find_span(p, tile.first_query, begin, tile.tokens)
            span = Tokens(tile, begin, end, Chunk(key_start, keys, tile.kv_head))
            steps, hidden = Int32(0), Int32(0)
            if is_plain(p.lists):
                steps = self.plan_lists(p, shared, span, True)
            elif p.lists.given != 0:
                steps = self.plan_lists(p, shared, span, False)
            else:
                steps, hidden = self.emit_dense(p, shared, span)
            address = ptx.address_of(p.spans, (tile.first_slot + begin) * SPAN_WORDS)
            ptx.store_if(lane == 0, address, [steps, end, key_start, hidden])
            begin = end

    @cute.jit
    def plan_lists(self, p: PlanTiles, shared: Shared, span: Tokens, plain: Constexpr) -> Int32:
        """Return the number of steps."""
        lane, blocks = cute.arch.lane_idx(), blocks_holding(p, span.keys.count)
        base, next_step = Int32(0), span.first_step(p)
        while base < blocks:
            width = cutlass.min(RANGE, blocks - base)
            for word in range(4 * lane, width * self.columns, 128):
                ptx.store_shared(ptx.address_of(shared.wanted, word), [Int32(0)] * 4)
            cute.arch.sync_warp()
            next_base = self.mark(p, shared, span, base, plain)
            cute.arch.sync_warp()
            next_step, left_over = self.emit_steps(p, shared, base, width, span.keys, next_step)
            cute.arch.sync_warp()
            if left_over:
                for token in range(span.begin + lane, span.end, 32):
                    self.emit_strays(p, shared.wanted, span, token, base, width, plain)
            cute.arch.sync_warp()
            base = next_base
        return next_step - span.first_step(p)

    @cute.jit
    def emit_dense(self, p: PlanTiles, shared: Shared, span: Tokens) -> tuple[Int32, Int32]:
        """Write a span's first step. Return how many it has, and the most keys that are hidden."""
        lane, keys, words = cute.arch.lane_idx(), span.keys.count, shared.wanted
        least, most = keys, Int32(0)
        words[lane] = 0
        cute.arch.sync_warp()
        for token in range(span.begin + lane, span.end, 32):
            if shared.visible[token] > 0:
                (_, word, bit), hidden = self.mask_bit(p, token), span.hidden(p, token, False)
                cute.arch.atomic_or(words.iterator + 2 + word, bit)
                least, most = cutlass.min(least, hidden), cutlass.max(most, hidden)
        cute.arch.sync_warp()
        first = cute.arch.warp_redux_sync(least, "min") >> p.block_shift
        if lane < self.tiling.step_words:
            own = ptx.select(lane == 0, first, ptx.select(lane == 1, keys, words[lane]))
            p.steps[span.first_step(p) * self.tiling.step_words + lane] = own
        cute.arch.sync_warp()
        return blocks_holding(p, keys) - first, cute.arch.warp_redux_sync(most, "max")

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
        self, p: PlanTiles, shared: Shared, span: Tokens, base: Int32, plain: Constexpr
    ) -> Int32:
        """Mark the span's entries in the range at `base`; return the lowest block beyond it."""
        beyond, entries = Int32(NO_BLOCK), span.end * p.top_k
        for first in range(span.begin * p.top_k + cute.arch.lane_idx(), entries, 32 * 6):
            batch = []
            for i in range_constexpr(6):  # all loads are in flight before the first is used
                token, entry = ptx.divide(cutlass.min(first + 32 * i, entries - 1), p.top_k)
                batch.append(
                    (token, span.entry(p, token, entry, plain), span.hidden(p, token, plain))
                )
            for i in range_constexpr(6):
                token, block, hidden = batch[i]
                window = Window(hidden, shared.visible[token])
                if (block >= base) & window.touches(block, p.block_shift):
                    if block - base < RANGE:
                        consumer, word, bit = self.mask_bit(p, token)
                        row = shared.wanted.iterator + (block - base) * self.columns
                        cute.arch.atomic_or(row + word, bit)
                        edge = (hidden > 0) & (block << p.block_shift < hidden)
                        if edge | (block == window.visible >> p.block_shift):
                            flags = Int32(1) << consumer | ptx.select(edge, Int32(HAS_EDGE), 0)
                            cute.arch.atomic_or(row + self.mask_words, flags)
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
        self, p: PlanTiles, shared: Shared, base: Int32, width: Int32, keys: Chunk, step: Int32
    ) -> tuple[Int32, Boolean]:
        """Write the range's steps and unmark them. Return the next step, and if marks remain.

        Most blocks have no marks, so the others queue up until each lane can take one.
        """
        lane, remaining = cute.arch.lane_idx(), Int32(0)
        first, queued, done = Int32(0), Int32(0), Int32(0)
        while (first < width) | (done < queued):
            while (first < width) & (queued - done < 32):
                at = (first + lane) * self.columns
                masks = [shared.wanted[at + i] for i in range(self.mask_words)]
                marked = (first + lane < width) & (functools.reduce(operator.or_, masks) != 0)
                place, queued = _take_places(marked, queued)
                if marked:
                    shared.queue[place & QUEUE - 1] = first + lane
                first += 32
            cute.arch.sync_warp()
            own = ptx.select(done + lane < queued, shared.queue[done + lane & QUEUE - 1], -1)
            cute.arch.sync_warp()
            step, left = self.emit_step(p, shared.wanted, own, base, keys, step)
            remaining, done = remaining | left, cutlass.min(done + 32, queued)
        return step, cute.arch.vote_any_sync(remaining != 0)

    @cute.jit
    def emit_step(
        self, p: PlanTiles, wanted: cute.Tensor, own: Int32, base: Int32, keys: Chunk, step: Int32
    ) -> tuple[Int32, Int32]:
        """Each lane has a block of the range, or -1. Return the next step, and the marks left."""
        at, block = cutlass.max(own, 0) * self.columns, base + own
        row = [ptx.select(own >= 0, wanted[at + i], 0) for i in range(self.columns)]
        extent = self.extent(p, keys.after(block << p.block_shift), row)
        has_holes, extent = extent >> HOLES_SHIFT != 0, extent | row[-1] & HAS_EDGE
        row[-1] |= ptx.select(has_holes, Int32(-1), 0)
        taken = self.choose(p, row)
        left = [row[i] ^ taken[i] for i in range(self.mask_words)]
        cute.arch.sync_warp()
        if own >= 0:
            for i in range_constexpr(self.mask_words):
                wanted[at + i] = left[i]
        is_step, words = functools.reduce(operator.or_, taken) != 0, [block, extent, *taken]
        mine, step = _take_places(is_step, step)
        for i in range_constexpr(0, len(words), 2):
            address = ptx.address_of(p.steps, mine * self.tiling.step_words + i)
            ptx.store_if(is_step, address, words[i : i + 2])
        return step, functools.reduce(operator.or_, left)

    @cute.jit
    def emit_strays(
        self,
        p: PlanTiles,
        wanted: cute.Tensor,
        span: Tokens,
        token: Int32,
        base: Int32,
        width: Int32,
        plain: Constexpr,
    ) -> None:
        """Append one token's remaining marks to its strays, and count them into their buckets."""
        _, word, bit = self.mask_bit(p, token)
        slot, key_start = span.tile.first_slot + token, span.keys.first_key
        # Whole blocks of a batch row do not overlap, so no two start in the same aligned block.
        l2_group = ptx.divide(cute.arch.block_idx()[0], p.l2_group_tiles)[0]
        first_bucket = l2_group * p.buckets
        first_block = ptx.divide(key_start, p.row_stride)[1] >> p.block_shift
        count = p.stray_count[slot]
        for entry in cutlass.range(p.top_k, unroll=4):
            block = span.entry(p, token, entry, plain)
            if (block >= base) & (block < base + width):
                marks = wanted.iterator + (block - base) * self.columns + word
                if cute.arch.atomic_and(marks, ~bit) & bit != 0:
                    bucket = first_bucket + first_block + block
                    name = 1 + key_start + (block << p.block_shift)
                    if p.hashes != 0:
                        bucket = find_bucket(p.bucket_key, 1, first_bucket, p.buckets, name)
                    else:
                        p.bucket_key[bucket] = name
                    p.strays[slot * p.top_k + count] = bucket
                    ptx.asm("red.global.add.s32 [$0], 1;", ptx.address_of(p.bucket_size, bucket))
                    count += 1
        p.stray_count[slot] = count


def blocks_holding(p: PlanTiles, keys: Int32) -> Int32:
    return ((keys - 1) >> p.block_shift) + 1


def _take_places(wants: Boolean, first: Int32) -> tuple[Int32, Int32]:
    """From `first` on, in the order of lanes: this lane's, and the one after the last."""
    voters = cute.arch.vote_ballot_sync(wants)
    before = cute.arch.popc(voters & Int32(cute.arch.lanemask_lt()))
    return first + before, first + cute.arch.popc(voters)
