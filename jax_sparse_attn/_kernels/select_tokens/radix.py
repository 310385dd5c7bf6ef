"""What a CTA does with a list of ranks, in global or shared memory: find a cut, and apply it.

Neither has a buffer that ranks could overflow, however alike they are.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute, range_constexpr

from ..attention.ranks import EMPTY
from ..hardware import cta, ptx
from .params import ROW_MULTIPLE

THREADS = 1024
DIGIT_BITS = 11  # two bins for each thread
ROUND = 32 * THREADS  # ranks that `keep` takes at a time
_TOTALS, _FOUND = 4 << DIGIT_BITS, (4 << DIGIT_BITS) + 256  # after the bins
SCRATCH_BYTES = _FOUND + 16


class Ranks(NamedTuple):
    """Their memory goes on to a multiple of ROW_MULTIPLE, and may hold anything there."""

    address: Any  # 16-byte aligned; an Int64 in global memory, or an Int32 in shared memory
    size: Int32

    def read(self, first: Int32) -> list[Int32]:
        """Four of them. Those from `size` on may be anything."""
        if isinstance(self.address, Int64):
            return ptx.load_words_if(first < self.size, self.address + 4 * Int64(first))
        return ptx.load_shared(self.address + 4 * ptx.select(first < self.size, first, 0), 4)

    def read_share(self, first: Int32) -> list[Int32]:
        """Eight vectors, 32 ranks apart, that lie within the memory."""
        if isinstance(self.address, Int64):
            start = self.address + 4 * Int64(first)
            return [x for i in range(8) for x in ptx.load_words_if(True, start + 128 * i)]
        return [x for i in range(8) for x in ptx.load_shared(self.address + 4 * first + 128 * i, 4)]


class Cut(NamedTuple):
    """It keeps all ranks above `rank`, and the first `ties` that equal it."""

    rank: Int32
    ties: Int32


def clear_bins(scratch: Int32) -> None:
    """Once, before a barrier. `find_cut` leaves them clear."""
    ptx.store_shared(scratch + 8 * ptx.fresh("tid.x"), [Int32(0)] * 2)


def _prefix_sum(value: Int32, words: Int32) -> tuple[Int32, Int32]:
    """Over lower threads, and over all. Another barrier must come before `words` is used again."""
    (before, total), lane, warp = (
        ptx.warp_prefix_sum(value),
        cute.arch.lane_idx(),
        cta.warp_number(),
    )
    ptx.store_shared(words + 4 * warp, [total])
    cute.arch.sync_threads()
    [total] = ptx.load_shared(words + 4 * lane)
    lower = cute.arch.warp_redux_sync(ptx.select(lane < warp, total, 0), "add")
    return before + lower, cute.arch.warp_redux_sync(total, "add")


def _count(
    ranks: Ranks, first: Int32, vectors: int, prefix: Int32, known: Int32, shift: Int32, bins: Int32
) -> None:
    starts = [first + 4 * THREADS * i for i in range(vectors)]
    for start, words in [(start, ranks.read(start)) for start in starts]:
        for i, rank in enumerate(words):
            bits = rank ^ EMPTY
            counts = (start + i < ranks.size) & (bits & known == prefix)
            text = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p red.shared.add.u32 [$1], 1; }"
            ptx.asm(text, counts, bins + 4 * (bits >> shift & (1 << DIGIT_BITS) - 1))


@cute.jit
def find_cut(ranks: Ranks, wanted: Int32, slack: Constexpr, scratch: Int32) -> Cut:
    """One that keeps the best `wanted`, and at most `slack` others; but never an EMPTY.

    It is found a digit at a time, from the top, on ranks without their sign.
    """
    thread, vectors = ptx.fresh("tid.x"), 4 if const_expr(isinstance(ranks.address, Int64)) else 1
    prefix, known, shift = Int32(0), Int32(0), Int32(32)
    surplus = ranks.size - wanted
    while (surplus > slack) & (shift > 0):
        shift = cutlass.max(shift - DIGIT_BITS, 0)
        for first in cutlass.range(4 * thread, ranks.size, 4 * THREADS * vectors, unroll=1):
            _count(ranks, first, vectors, prefix, known, shift, scratch)
        cute.arch.sync_threads()
        digit = 2 * (THREADS - 1 - thread)
        low, high = ptx.load_shared(scratch + 4 * digit, 2)
        ptx.store_shared(scratch + 4 * digit, [Int32(0)] * 2)
        left = wanted - _prefix_sum(low + high, scratch + _TOTALS)[0]
        if (left > 0) & (left <= low + high):
            upper = left <= high
            found = ptx.select(upper, left, left - high), ptx.select(upper, high, low)
            ptx.store_shared(scratch + _FOUND, [digit + Int32(upper), *found, digit])
        cute.arch.sync_threads()
        digit, wanted, equal, _ = ptx.load_shared(scratch + _FOUND, 4)
        prefix, known, surplus = prefix | digit << shift, Int32(-1) << shift, equal - wanted
    whole = (surplus <= slack) & (prefix != 0)  # without ties, `keep` compares only once
    return Cut((prefix ^ EMPTY) - Int32(whole), ptx.select(whole | (prefix == 0), 0, wanted))


def _transpose_nibbles(word: Int32) -> Int32:
    """Among eight lanes, lane i's nibble j becomes lane j's nibble i."""
    for distance, low in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        other, upper = (
            cute.arch.shuffle_sync_bfly(word, distance),
            cute.arch.lane_idx() & distance != 0,
        )
        lower_lane = word & low | (other & low) << 4 * distance
        word = ptx.select(upper, word & ~low | other >> 4 * distance & low, lower_lane)
    return word


def _compare(words: list[Int32], relation: str, rank: Int32, left: Int32) -> Int32:
    """A mask for a thread's 32 neighbouring ranks, of which `left` exist, given its `read_share`.

    Bits are added, since that can use another unit than the comparisons.
    """
    mask = Int32(0)
    for i, word in enumerate(words):
        test = f".reg .pred p; setp.{relation}.s32 p, $2, $3;"
        text = f"{{ {test} mov.b32 $0, $1; @p add.u32 $0, $0, {1 << i}; }}"
        [mask] = ptx.asm(text, mask, word, rank, outputs=[Int32], pure=True)
    inside = ptx.select(left < 32, (Int32(1) << cutlass.max(left, 0)) - 1, -1)
    return _transpose_nibbles(mask) & inside


def _append_if(condition: Any, address: Int32, place: Int32) -> None:
    text = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.shared.b32 [$1], $2; }"
    ptx.asm(text, condition, address, place)


@cute.jit
def keep(
    ranks: Ranks, cut: Cut, places: Int32, capacity: Int32, dense: Constexpr, scratch: Int32
) -> Int32:
    """List the places that a cut keeps in shared memory, ascending, and return their number.

    With more than `capacity` the list is of no use. It may overwrite ranks that fit one round.
    `dense` says that most are kept.
    """
    thread, above_so_far, ties_so_far = ptx.fresh("tid.x"), Int32(0), Int32(0)
    for start in cutlass.range(0, ranks.size, ROUND, unroll=1):
        first, above, equal = start + 32 * thread, Int32(0), Int32(0)
        if start + ROW_MULTIPLE * cta.warp_number() < ranks.size:
            words = ranks.read_share(first - 28 * (cute.arch.lane_idx() & 7))
            above = _compare(words, "gt", cut.rank, ranks.size - first)
            if cut.ties > 0:
                equal = _compare(words, "eq", cut.rank, ranks.size - first)
        counts = cute.arch.popc(above) | cute.arch.popc(equal) << 16
        before, total = _prefix_sum(counts, scratch + _TOTALS + (start >> 8 & 128))
        ties_before = cutlass.min(ties_so_far + (before >> 16 & 0xFFFF), cut.ties)
        position = above_so_far + (before & 0xFFFF) + ties_before
        equal = ptx.select(ties_before < cut.ties, equal, 0)
        while cute.arch.popc(equal) > cut.ties - ties_before:
            equal ^= Int32(1) << Int32(cute.arch.bfind(Uint32(equal)))
        kept, address = above | equal, places + 4 * position
        kept = ptx.select(position + cute.arch.popc(kept) <= capacity, kept, 0)
        if const_expr(dense):
            if kept != 0:
                for i in range_constexpr(32):
                    _append_if(kept >> i & 1, address, first + i)
                    address += 4 * (kept >> i & 1)
        else:
            address += 4 * cute.arch.popc(kept)
            while kept != 0:
                bit = Int32(cute.arch.bfind(Uint32(kept)))
                kept ^= Int32(1) << bit
                address -= 4
                ptx.store_shared(address, [first + bit])
        above_so_far += total & 0xFFFF
        ties_so_far += total >> 16 & 0xFFFF
    cute.arch.sync_threads()
    return above_so_far + cutlass.min(ties_so_far, cut.ties)
