"""Rank each pair by counting the lower entries in its bucket. A few threads take one pair.

The work is quadratic in a bucket's size, so the host keeps such L2 groups short. A warp's threads
mostly share a bucket, and so each load's sector.
"""

import cutlass
from cutlass import Int32, cute

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, ORDER_THREADS, Bucket, L2Group, OrderPairs


class Kernel(PerThread):
    @cute.jit
    def run(self, p: OrderPairs) -> None:
        pair, part = ptx.divide(ptx.thread_in_grid(), ORDER_THREADS)
        entry, rank, exists = Int32(0), Int32(0), pair < p.l2_groups[L2Group.PAIRS]
        if exists:
            entry = p.pair_entries[pair]
            words = p.places[2 * entry] * BUCKET_WORDS
            first, pairs = [p.buckets[words + i] for i in (Bucket.FIRST_PAIR, Bucket.PAIRS)]
            for i in cutlass.range(first + part, first + pairs, ORDER_THREADS, unroll=16):
                rank += Int32(p.pair_entries[i] < entry)
        for i in cutlass.range_constexpr(ORDER_THREADS.bit_length() - 1):
            rank += cute.arch.shuffle_sync_bfly(rank, 1 << i)
        ptx.store_if(exists & (part == 0), ptx.address_of(p.places, 2 * entry + 1), [rank])
