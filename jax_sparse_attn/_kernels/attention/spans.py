"""Cut neighbouring tokens into spans, each of one sequence."""

from typing import Protocol

import cutlass
from cutlass import Int32, cute


class HasRanges(Protocol):
    @property
    def key_start(self) -> cute.Tensor: ...
    @property
    def visible(self) -> cute.Tensor: ...


@cute.jit
def find_span(p: HasRanges, first: Int32, begin: Int32, last: Int32) -> tuple[Int32, Int32, Int32]:
    """Where the sequence at token `begin` ends, at most `last`; its start; the most keys it sees.

    Tokens count from `first`. Call from a whole warp.
    """
    lane, end, keys = cute.arch.lane_idx(), last, Int32(0)
    key_start = cute.arch.make_warp_uniform(p.key_start[first + begin])
    for token in cutlass.range(begin + lane, last, 32, unroll=1):
        if p.key_start[first + token] != key_start:
            end = cutlass.min(end, token)
    end = cute.arch.warp_redux_sync(end, "min")
    for token in cutlass.range(begin + lane, end, 32, unroll=1):
        keys = cutlass.max(keys, p.visible[first + token])
    return end, key_start, cute.arch.warp_redux_sync(keys, "max")
