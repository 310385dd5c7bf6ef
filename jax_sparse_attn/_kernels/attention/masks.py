"""Hide the columns of an accumulator that a row must not see."""

from collections.abc import Sequence

import cutlass
from cutlass import Constexpr, Int32, cute

from ..hardware import ptx
from ..hardware.fragments import HALVES, elements


def hide_columns(scores: cute.Tensor, limits: Sequence[Int32], holes: Int32, filler: float) -> None:
    """Hide each row's columns from its limit on, and 16 columns for each bit of `holes`."""
    for half in HALVES:
        limit = limits[half] - 2 * (ptx.fresh("laneid") & 3)
        for i in elements(scores, half):
            end = ptx.select(holes >> (i // 8) & 1 != 0, 0, limit)
            scores[i] = ptx.select(i // 4 * 8 + i % 2 < end, scores[i], filler)


def hide_first_columns(scores: cute.Tensor, counts: Sequence[Int32], filler: float) -> None:
    for half in HALVES:
        count = counts[half] - 2 * (ptx.fresh("laneid") & 3)
        for i in elements(scores, half):
            scores[i] = ptx.select(i // 4 * 8 + i % 2 < count, filler, scores[i])


@cute.jit
def hide_entries(scores: cute.Tensor, counted: Int32, filler: Constexpr) -> None:
    if cute.arch.vote_any_sync(counted != -1):
        mine = counted >> 2 * (ptx.fresh("laneid") & 3)
        for i in cutlass.range_constexpr(cute.size(scores)):
            scores[i] = ptx.select(mine >> (i // 4 * 8 + i % 2) & 1 != 0, scores[i], filler)
