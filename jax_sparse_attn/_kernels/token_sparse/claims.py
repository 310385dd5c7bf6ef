"""How a CTA's warps learn its next work item: the CTAs take turns, or they claim them.

Lists may differ in length, and where memory is the bound some SMs get a fifth more of it than
others. So the producer claims the next work item as it begins one. `number` counts a CTA's own.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from ..hardware import ptx
from ..hardware.cta import WARPGROUP
from .params import Tokens

CLAIM_SLOTS = 8  # the stages keep the producer at most two work items ahead of any reader
BARRIER = 2  # a named one, for the producer's warps


def _leads() -> Boolean:
    return ptx.fresh("tid.x") & 32 * WARPGROUP - 1 == 0


class Claims(NamedTuple):
    """Without a counter, each CTA claims the work item whose turn it is."""

    slots: Int32

    def _slot(self, number: Int32) -> Int32:
        return self.slots + 4 * (number & CLAIM_SLOTS - 1)

    def exists(self, index: Int32, end: Int32) -> Boolean:
        """The vote tells ptxas that all lanes agree."""
        return cute.arch.vote_any_sync(index < end)

    def claim(self, p: Tokens, index: Int32) -> Int32:
        """Pass the result to `announce` once it has had time to arrive."""
        add = "@p atom.global.add.s32 $0, [$2], 1;"
        text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; mov.b32 $0, $3; {add} }}"
        return ptx.asm(text, _leads() & (p.counter != 0), p.counter, index, outputs=[Int32])[0]

    def announce(self, number: Int32, claimed: Int32) -> None:
        """Call before the work item's first chunk is published."""
        ptx.store_shared_if(_leads(), self._slot(number), claimed + cute.arch.grid_dim()[0])

    def following(self, index: Int32, number: Int32, in_producer: bool = False) -> Int32:
        """Other warps must have seen one of the work item's chunks, or its weights."""
        if in_producer:
            cute.arch.barrier(barrier_id=BARRIER, number_of_threads=32 * WARPGROUP)
        return cute.arch.make_warp_uniform(ptx.load_shared(self._slot(number))[0])


class Turns(ptx.Static):
    """Stands in for `Claims` with a quantized cache, where a cluster's CTAs take the same list."""

    def exists(self, index: Int32, end: Int32) -> Boolean:
        return index < end

    def claim(self, p: Tokens, index: Int32) -> Int32:
        return index

    def announce(self, number: Int32, claimed: Int32) -> None:
        """Each warp knows."""

    def following(self, index: Int32, number: Int32, in_producer: bool = False) -> Int32:
        return index + cute.arch.grid_dim()[0]
