"""Number the gathered tiles across L2 groups, and cut the groups into rounds. One warp does it.

The host launches enough rounds for lists made only of strays. Real lists fill the first few, and
the kernels of the others find nothing to do.
"""

from cutlass import Int32, cute

from ..hardware import ptx
from ..variant import Variant
from .params import ROUND_WORDS, PlanRounds


class Kernel:
    threads = 32
    ctas_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Variant) -> None:
        pass

    @cute.jit
    def run(self, p: PlanRounds) -> None:
        lane, total = cute.arch.lane_idx(), Int32(0)
        for first in range(0, p.l2_groups, 32):
            l2_group = first + lane
            inside = l2_group < p.l2_groups
            gathered_tiles = ptx.load_if(
                inside, ptx.address_of(p.l2_group_gathered_tile, l2_group), Int32(0)
            )
            before, added = ptx.warp_prefix_sum(gathered_tiles)
            start, end = total + before, total + before + gathered_tiles
            total += added
            if inside:
                p.l2_group_gathered_tile[l2_group] = start
                next_round = round_of(p, end)
                if next_round > round_of(p, start):
                    begin_round(p, next_round, l2_group + 1, end)
        if lane == 0:
            begin_round(p, Int32(0), Int32(0), Int32(0))
        for unused in range(round_of(p, total) + 1 + lane, p.round_count + 1, 32):
            begin_round(p, unused, p.l2_groups, total)


def round_of(p: PlanRounds, gathered_tile: Int32) -> Int32:
    index = ptx.divide(gathered_tile, p.round_gathered_tiles)[0]
    return ptx.select(index < p.round_count, index, p.round_count - 1)


def begin_round(p: PlanRounds, index: Int32, l2_group: Int32, gathered_tile: Int32) -> None:
    p.rounds[index * ROUND_WORDS] = l2_group * p.l2_group_tiles
    p.rounds[index * ROUND_WORDS + 1] = gathered_tile
