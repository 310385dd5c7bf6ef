"""Rank each pair by counting the lower entries in its bucket. One thread takes one pair.

The work is quadratic in a bucket's size, so the host keeps such L2 groups short. A warp's threads
mostly share a bucket, and so each load.
"""

import cutlass
from cutlass import Int32, cute

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, Bucket, L2Group, OrderPairs


class Kernel(PerThread):
    @cute.jit
    def run(self, p: OrderPairs) -> None:
        if ptx.thread_in_grid() < p.l2_groups[L2Group.PAIRS]:
            entry, rank = p.pair_entries[ptx.thread_in_grid()], Int32(0)
            words = p.places[2 * entry] * BUCKET_WORDS
            first = p.buckets[words + Bucket.FIRST_PAIR]
            for i in cutlass.range(p.buckets[words + Bucket.PAIRS], unroll=16):
                rank += Int32(p.pair_entries[first + i] < entry)
            p.places[2 * entry + 1] = rank
