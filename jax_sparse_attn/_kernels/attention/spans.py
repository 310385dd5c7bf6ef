"""Cut neighbouring tokens into spans, each of one sequence."""

from typing import Protocol

import cutlass
from cutlass import Int32, cute

from ..hardware import ptx


class HasRanges(Protocol):
    @property
    def key_start(self) -> cute.Tensor: ...
    @property
    def visible(self) -> cute.Tensor: ...


@cute.jit
def find_span(p: HasRanges, first: Int32, begin: Int32, last: Int32) -> tuple[Int32, Int32, Int32]:
    """Where the sequence at token `begin` ends, at most `last`; its start; the most keys it sees.

    Tokens count from `first`. Call from a whole warp. No load waits for another.
    """
    lane, end, keys, key_start = cute.arch.lane_idx(), last, Int32(0), Int32(0)
    for start in cutlass.range(begin, last, 32, unroll=1):
        token = cutlass.min(start + lane, last - 1)
        key_start, own_start = p.key_start[first + begin], p.key_start[first + token]
        visible = p.visible[first + token]
        end = cutlass.min(end, ptx.select(own_start != key_start, token, last))
        end = cute.arch.warp_redux_sync(end, "min")
        keys = cutlass.max(keys, ptx.select(token < end, visible, 0))
    return end, cute.arch.make_warp_uniform(key_start), cute.arch.warp_redux_sync(keys, "max")
