"""Number the slabs across segments, and cut the segments into rounds. One warp does it all.

The host launches enough rounds for lists made only of strays. Real lists fill the first few, and
the kernels of the others find nothing to do.
"""

from cutlass import Int32, cute

from ..hardware import ptx
from ..variant import Variant
from .params import ROUND_WORDS, PlanRounds


class Kernel:
    threads = 32
    blocks_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Variant) -> None:
        pass

    @cute.jit
    def run(self, p: PlanRounds) -> None:
        lane, total = cute.arch.lane_idx(), Int32(0)
        for first in range(0, p.segments, 32):
            segment = first + lane
            inside = segment < p.segments
            slabs = ptx.load_if(inside, ptx.address_of(p.segment_slab, segment), Int32(0))
            before, added = ptx.warp_prefix_sum(slabs)
            start, end = total + before, total + before + slabs
            total += added
            if inside:
                p.segment_slab[segment] = start
                next_round = round_of(p, end)
                if next_round > round_of(p, start):
                    begin_round(p, next_round, segment + 1, end)
        if lane == 0:
            begin_round(p, Int32(0), Int32(0), Int32(0))
        for unused in range(round_of(p, total) + 1 + lane, p.round_count + 1, 32):
            begin_round(p, unused, p.segments, total)


def round_of(p: PlanRounds, slab: Int32) -> Int32:
    index = ptx.divide(slab, p.round_slabs)[0]
    return ptx.select(index < p.round_count, index, p.round_count - 1)


def begin_round(p: PlanRounds, index: Int32, segment: Int32, slab: Int32) -> None:
    p.rounds[index * ROUND_WORDS] = segment * p.segment_tiles
    p.rounds[index * ROUND_WORDS + 1] = slab
