"""Tell a CTA's warps its next work item, which the producer chooses as it begins one.

Where memory is the bound, some SMs get a fifth more of it than others. So if there is a counter,
the CTAs claim work items from it; otherwise they take turns. `number` counts a CTA's work items.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from ..hardware import ptx
from ..hardware.cta import WARPGROUP
from .params import Tokens

CLAIM_SLOTS = 8  # the stages keep the producer at most three work items ahead of any reader
BARRIER = 2  # a named one, for the producer's warps


def _leads() -> Boolean:
    return ptx.fresh("tid.x") & 32 * WARPGROUP - 1 == 0


def exists(index: Int32, end: Int32) -> Boolean:
    """The vote tells ptxas that all lanes agree."""
    return cute.arch.vote_any_sync(index < end)


def claim(p: Tokens, index: Int32) -> Int32:
    """Call from the producer, and pass the result to `announce` once it has had time to arrive."""
    add = "@p atom.global.add.s32 $0, [$2], 1;"
    text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; mov.b32 $0, $3; {add} }}"
    return ptx.asm(text, _leads() & (p.counter != 0), p.counter, index, outputs=[Int32])[0]


class Claims(NamedTuple):
    slots: Int32

    def _slot(self, number: Int32) -> Int32:
        return self.slots + 4 * (number & CLAIM_SLOTS - 1)

    def announce(self, number: Int32, claimed: Int32) -> None:
        """Call before the work item's first chunk is published."""
        text = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.shared.b32 [$1], $2; }"
        ptx.asm(text, _leads(), self._slot(number), claimed + cute.arch.grid_dim()[0])

    def following(self, number: Int32) -> Int32:
        """For a warp that has seen one of the work item's chunks, or its weights."""
        return cute.arch.make_warp_uniform(ptx.load_shared(self._slot(number))[0])

    def following_in_producer(self, number: Int32) -> Int32:
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=32 * WARPGROUP)
        return self.following(number)
