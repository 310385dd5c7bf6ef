"""What both kernels that choose do before and after their radix selection."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..attention.ranks import EMPTY, FORCED, score_of
from ..hardware import ptx
from ..splits.records import find_tile
from ..variant import Variant
from .params import Choose
from .radix import Radix, Ranks


class List(NamedTuple):
    token: Int32  # in [B, T] flattened; -1 for a row that nobody has
    number: Int32  # in [B, T, heads] flattened


class ChoosingKernel(Radix):
    ctas_per_sm, starts_early, waits_itself = 0, True, True

    def __init__(self, variant: Variant) -> None:
        self.arch = variant.arch

    @cute.jit
    def find_list(self, p: Choose, row: Int32) -> List:
        token = ptx.divide_by(row, p.per_token)
        head = row - token * p.heads
        if p.splits.lengths != 0:
            place = ptx.divide_by(row, p.per_tile)
            first, within = find_tile(p.splits, place).tile, token - place * p.tile_tokens
            length = ptx.load_if(first >= 0, p.splits.lengths + 4 * Int64(first), Int32(0))
            token = ptx.select(within < length, first + within, -1)
        else:
            token += p.first_token
        return List(token, token * p.heads + head)

    def ranks(self, p: Choose, row: Int32, own: List) -> Ranks:
        keys = p.visible[cutlass.max(own.token, 0)]
        size = ptx.select(keys > 0, ptx.divide_by(keys - 1, p.per_rank) + 1, 0)
        return Ranks(p.ranks + 4 * Int64(row) * p.stride, size)

    @cute.jit
    def force(self, p: Choose, own: List, ranks: Ranks, first: Int32) -> None:
        """Among some of a row's ranks, which begin with its `first`."""
        if (p.local | p.initial) != 0:
            position = p.position[own.token]
            forced = p.initial + ptx.select(position < 0, 0, p.local)
            position = ptx.divide_by(position, p.per_rank)
            for i in cutlass.range(ptx.fresh("tid.x"), forced, self.threads, unroll=1):
                place = ptx.select(i < p.initial, i, position - (i - p.initial)) - first
                address = ranks.address + 4 * Int64(place)
                rank = ptx.load_if(Uint32(place) < Uint32(ranks.size), address, Int32(EMPTY))
                ptx.store_if(rank != EMPTY, address, [FORCED])

    @cute.jit
    def write_entry(self, p: Choose, own: List, ranks: Ranks, entry: Int32, place: Int32) -> None:
        at = 4 * (Int64(own.number) * p.top_k + entry)
        ptx.store_if(True, p.lists + at, [place])
        if p.scores != 0:
            rank = ptx.load_if(place >= 0, ranks.address + 4 * Int64(place), Int32(EMPTY))
            ptx.store_if(True, p.scores + at, [score_of(rank)])
