"""What a CTA does with a list of ranks, in global or shared memory: find a cut, and apply it.

Neither has a buffer that ranks could overflow, however alike they are.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute, range_constexpr

from ..attention.ranks import EMPTY
from ..hardware import cta, ptx
from .params import ROW_MULTIPLE

_TOTALS, _FOUND, BINS = 0, 256, 272  # offsets in the scratch memory


class Ranks(NamedTuple):
    """Their memory goes on to a multiple of ROW_MULTIPLE, and may hold anything there."""

    address: Any  # 16-byte aligned; an Int64 in global memory, or an Int32 in shared memory
    size: Int32

    @property
    def is_global(self) -> bool:
        return isinstance(self.address, Int64)

    def read(self, first: Int32, vectors: int) -> list[Int32]:
        """Vectors of four, 32 ranks apart."""
        if self.is_global:
            start = self.address + 4 * Int64(first)
            return [x for i in range(vectors) for x in ptx.load_words_if(True, start + 128 * i)]
        start = self.address + 4 * first
        return [x for i in range(vectors) for x in ptx.load_shared(start + 128 * i, 4)]


class Cut(NamedTuple):
    """It keeps all ranks above `rank`, and the first `ties` that equal it."""

    rank: Int32
    ties: Int32


def _transpose_nibbles(word: Int32) -> Int32:
    """Among eight lanes, lane i's nibble j becomes lane j's nibble i."""
    for distance, low in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        other = cute.arch.shuffle_sync_bfly(word, distance)
        lower_lane = word & low | (other & low) << 4 * distance
        upper_lane = word & ~low | other >> 4 * distance & low
        word = ptx.select(cute.arch.lane_idx() & distance != 0, upper_lane, lower_lane)
    return word


def _compare(words: list[Int32], relation: str, rank: Int32, left: Int32) -> Int32:
    """A mask for a thread's 32 neighbouring ranks, of which `left` exist, from eight lanes' words.

    Bits are added, since that can use another unit than the comparisons.
    """
    mask = Int32(0)
    for i, word in enumerate(words):
        test = f".reg .pred p; setp.{relation}.s32 p, $2, $3;"
        text = f"{{ {test} mov.b32 $0, $1; @p add.u32 $0, $0, {1 << i}; }}"
        [mask] = ptx.asm(text, mask, word, rank, outputs=[Int32], pure=True)
    inside = ptx.select(left < 32, (Int32(1) << cutlass.max(left, 0)) - 1, -1)
    return _transpose_nibbles(mask) & inside


class Radix(ptx.Static):
    """A digit has two bins for each thread, and one more for the ranks that are out of the race."""

    threads: int

    @property
    def bin_bytes(self) -> int:
        return 8 * self.threads + 16

    def bins(self, scratch: Int32, number: Int32 | int) -> Int32:
        """For a call's `number`-th digit."""
        return scratch + BINS

    def clear_bins(self, bins: Int32) -> None:
        """Before a barrier."""
        ptx.store_shared(bins + 8 * ptx.fresh("tid.x"), [Int32(0)] * 2)

    def collect(self, address: Int32) -> tuple[list[Int32], list[Int32]]:
        """Wait for a thread's two bins. Also return how much of them comes from earlier CTAs."""
        cute.arch.sync_threads()
        counts = ptx.load_shared(address, 2)
        ptx.store_shared(address, [Int32(0)] * 2)
        return counts, [Int32(0)] * 2

    def _prefix_sum(self, value: Int32, words: Int32) -> tuple[Int32, Int32]:
        """Over lower threads, and over all. Another barrier must come before `words` is reused."""
        (before, total), lane = ptx.warp_prefix_sum(value), cute.arch.lane_idx()
        ptx.store_shared(words + 4 * cta.warp_number(), [total])
        cute.arch.sync_threads()
        total = ptx.select(32 * lane < self.threads, ptx.load_shared(words + 4 * lane)[0], 0)
        lower = cute.arch.warp_redux_sync(ptx.select(lane < cta.warp_number(), total, 0), "add")
        return before + lower, cute.arch.warp_redux_sync(total, "add")

    @cute.jit
    def _count(self, ranks: Ranks, bound: Int32, shift: Int32, digits: Int32, bins: Int32) -> None:
        """The digits at `shift` of ranks that have `bound`'s higher ones. Others get `digits`."""
        vectors, lane = 8 if const_expr(ranks.is_global) else 1, cute.arch.lane_idx()
        step = 128 * vectors
        for start in cutlass.range(
            step * cta.warp_number(), ranks.size, step * self.threads // 32, unroll=1
        ):
            first = start + 4 * (lane & 7) + 4 * vectors * (lane & 24)
            words = ranks.read(first, vectors)
            if start + step > ranks.size:
                for i in range_constexpr(len(words)):
                    words[i] = ptx.select(i // 4 * 32 + i % 4 < ranks.size - first, words[i], EMPTY)
            for i in range_constexpr(len(words)):
                digit = cutlass.min(Uint32(words[i] - bound) >> Uint32(shift), Uint32(digits))
                ptx.asm("red.shared.add.u32 [$0], 1;", bins + 4 * Int32(digit))

    @cute.jit
    def find_cut(
        self, ranks: Ranks, size: Int32, wanted: Int32, slack: Constexpr, scratch: Int32
    ) -> Cut:
        """One that keeps the best `wanted` of `size`, and at most `slack` others; never an EMPTY.

        It is found a digit at a time, from the top.
        """
        bound, shift, number, earlier = Int32(EMPTY), Int32(32), Int32(0), Int32(0)
        surplus = size - wanted
        while (surplus > slack) & (shift > 0):
            bits, bins = cutlass.min(shift, self.threads.bit_length()), self.bins(scratch, number)
            shift, digits = shift - bits, Int32(1) << bits
            self._count(ranks, bound, shift, digits, bins)
            digit = 2 * (self.threads - 1 - ptx.fresh("tid.x"))
            counts, before = self.collect(bins + 4 * digit)
            both = ptx.select(digit < digits, counts[0] + counts[1], 0)
            left = wanted - self._prefix_sum(both, scratch + _TOTALS)[0]
            if (left > 0) & (left <= both):
                upper = left <= counts[1]
                found = [digit + Int32(upper), ptx.select(upper, left, left - counts[1])]
                found += [ptx.select(upper, pair[1], pair[0]) for pair in (counts, before)]
                ptx.store_shared(scratch + _FOUND, found)
            cute.arch.sync_threads()
            digit, wanted, equal, earlier = ptx.load_shared(scratch + _FOUND, 4)
            bound, surplus, number = bound + (digit << shift), equal - wanted, number + 1
        whole = (surplus <= slack) & (bound != EMPTY)  # without ties, `keep` compares only once
        ties = ptx.select(whole | (bound == EMPTY), 0, cutlass.max(wanted - earlier, 0))
        return Cut(bound - Int32(whole), ties)

    @cute.jit
    def keep(self, ranks: Ranks, cut: Cut, places: Int32, capacity: Int32, scratch: Int32) -> Int32:
        """List the places that a cut keeps in shared memory, ascending, and return their number.

        With more than `capacity` the list is of no use. It may overwrite ranks that fit one round,
        which is 32 for each thread.
        """
        thread, above_so_far, ties_so_far = ptx.fresh("tid.x"), Int32(0), Int32(0)
        for start in cutlass.range(0, ranks.size, 32 * self.threads, unroll=1):
            first, above, equal = start + 32 * thread, Int32(0), Int32(0)
            if start + ROW_MULTIPLE * cta.warp_number() < ranks.size:
                words = ranks.read(first - 28 * (cute.arch.lane_idx() & 7), 8)
                above = _compare(words, "gt", cut.rank, ranks.size - first)
                if cut.ties > 0:
                    equal = _compare(words, "eq", cut.rank, ranks.size - first)
            counts = cute.arch.popc(above) | cute.arch.popc(equal) << 16
            totals = scratch + _TOTALS + ptx.select(start & 32 * self.threads != 0, Int32(128), 0)
            before, total = self._prefix_sum(counts, totals)
            ties_before = cutlass.min(ties_so_far + (before >> 16 & 0xFFFF), cut.ties)
            position = above_so_far + (before & 0xFFFF) + ties_before
            equal = ptx.select(ties_before < cut.ties, equal, 0)
            while cute.arch.popc(equal) > cut.ties - ties_before:
                equal ^= Int32(1) << Int32(cute.arch.bfind(Uint32(equal)))
            kept, address = above | equal, places + 4 * position
            kept = ptx.select(position + cute.arch.popc(kept) <= capacity, kept, 0)
            if const_expr(ranks.is_global):
                address += 4 * cute.arch.popc(kept)
                while kept != 0:
                    bit = Int32(cute.arch.bfind(Uint32(kept)))
                    kept ^= Int32(1) << bit
                    address -= 4
                    ptx.store_shared(address, [first + bit])
            elif kept != 0:  # candidates, of which most are kept
                for i in range_constexpr(32):
                    ptx.store_shared_if(kept >> i & 1, address, first + i)
                    address += 4 * (kept >> i & 1)
            above_so_far += total & 0xFFFF
            ties_so_far += total >> 16 & 0xFFFF
        cute.arch.sync_threads()
        return above_so_far + cutlass.min(ties_so_far, cut.ties)
