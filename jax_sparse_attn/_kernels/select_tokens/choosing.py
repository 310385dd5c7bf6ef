"""What both kernels that choose tokens do before and after their radix selection."""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..attention.ranks import EMPTY, FORCED, score_of
from ..hardware import ptx
from ..variant import Variant
from .params import ChooseTokens
from .radix import Radix, Ranks


class ChoosingKernel(Radix):
    """A `row` is a token of the query chunk."""

    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        pass

    def ranks(self, p: ChooseTokens, row: Int32) -> Ranks:
        return Ranks(p.ranks + 4 * Int64(row) * p.stride, p.visible[p.first_token + row])

    @cute.jit
    def force(self, p: ChooseTokens, row: Int32, ranks: Ranks, first: Int32) -> None:
        """Among some of a row's ranks, which begin with its `first`."""
        if (p.local_tokens | p.initial_tokens) != 0:
            position = p.position[p.first_token + row]
            forced = p.initial_tokens + ptx.select(position < 0, 0, p.local_tokens)
            for i in cutlass.range(ptx.fresh("tid.x"), forced, self.threads, unroll=1):
                place = (
                    ptx.select(i < p.initial_tokens, i, position - (i - p.initial_tokens)) - first
                )
                address = ranks.address + 4 * Int64(place)
                rank = ptx.load_if(Uint32(place) < Uint32(ranks.size), address, Int32(EMPTY))
                ptx.store_if(rank != EMPTY, address, [FORCED])

    @cute.jit
    def write_entry(
        self, p: ChooseTokens, row: Int32, ranks: Ranks, entry: Int32, place: Int32
    ) -> None:
        at = 4 * (Int64(p.first_token + row) * p.top_k + entry)
        ptx.store_if(True, p.token_indices + at, [place])
        if p.scores != 0:
            rank = ptx.load_if(place >= 0, ranks.address + 4 * Int64(place), Int32(EMPTY))
            ptx.store_if(True, p.scores + at, [score_of(rank)])
