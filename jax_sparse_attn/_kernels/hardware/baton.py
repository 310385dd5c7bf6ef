"""Let consumers exponentiate in turn. Each hands the baton on shortly before it is done.

Consumers that share the unit all finish late and together, and then queue for the tensor cores and
for L2. One after another, they stay spread over their lap.
"""

from typing import NamedTuple

from cutlass import Int32

from . import ptx

CONSUMERS = 3  # consumer i waits at named barrier 1 + i


def _in_place(instruction: str, barrier: Int32) -> None:
    """The loop never repeats, but ptxas moves no exponential past it."""
    loop = f"AGAIN: {instruction} $0, 256; @p bra AGAIN;"
    ptx.asm(f"{{ .reg .pred p; setp.eq.s32 p, $0, 0; {loop} }}", barrier)


class Baton(NamedTuple):
    """It goes round the consumers, so each must take it equally often."""

    consumer: Int32

    def start(self) -> None:
        """Call once from each consumer."""
        text = "{ .reg .pred p; setp.eq.s32 p, $0, $1; @p bar.arrive 1, 256; }"
        ptx.asm(text, self.consumer, CONSUMERS - 1)

    def take(self) -> None:
        _in_place("bar.sync", 1 + self.consumer)

    def hand_on(self) -> None:
        _in_place("bar.arrive", ptx.select(self.consumer == CONSUMERS - 1, 1, self.consumer + 2))
