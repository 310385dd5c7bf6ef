"""What a warp does for its 16 rows of a tile, apart from the steps themselves."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..attention import softmax
from ..attention.online_softmax import Rows
from ..cache.reader import Widener
from ..hardware import ptx
from ..hardware.fragments import HALVES, quad_sum, row_values, store_row
from . import partials
from .tiles import Run


def store_output(
    p: Any, rows: Rows, half: int, row: Int32, sink: Float32, live: Boolean, dtype: Any, scale: Any
) -> None:
    """Finish one half and write it, times `scale`, to `row` of the output and the lse."""
    quad = ptx.fresh("laneid") & 3
    factor, lse = softmax.finish_row(rows.peak[half], quad_sum(rows.total[half]), sink)
    ptx.store_if(live & (quad == 0), p.lse + Int64(row) * 4, [lse])
    values = row_values(rows.sums, half)
    store_row(p.output + Int64(row) * (8 * len(values)), live, values, factor * scale, dtype)


class Strip(NamedTuple):
    """Sixteen rows of a crew. Methods that return lists give one entry for each half."""

    crew: Int32
    first_row: Int32  # within the crew
    seats: Int32  # a byte for each half's token of the crew, then for its head of the group

    def _seat(self, byte: int) -> Int32:
        """Opaque, so that the bytes are not hoisted into a register each."""
        return ptx.asm(f"bfe.u32 $0, $1, {8 * byte}, 8;", self.seats, outputs=[Int32])[0]

    def _locate(self, p: Any, run: Run) -> tuple[list[Int32], list[Int32], list[Boolean]]:
        """The token in the tile, the head in the group, and whether the row is the run's."""
        tokens, heads, live = [], [], []
        for member, head in ((self._seat(half), self._seat(2 + half)) for half in HALVES):
            token = self.crew * p.crew_tokens + member
            tokens.append(token)
            heads.append(head)
            live.append((member < p.crew_tokens) & (token >= run.begin) & (token < run.end))
        return tokens, heads, live

    def visible(self, p: Any, run: Run) -> list[Int32]:
        tokens, _, live = self._locate(p, run)
        addresses = [ptx.address_of(p.visible, run.first_query + token) for token in tokens]
        return [ptx.load_if(live[half], addresses[half], Int32(0)) for half in HALVES]

    def wanted(self, low: Int32, high: Int32) -> list[Boolean]:
        """Whether the row wants a step, given two words of the crew's mask that cover it."""
        mask = Int64(high) << 32 | Int64(low) & 0xFFFFFFFF
        return [Int32(mask >> (self.seats >> 8 * half & 63)) & 1 != 0 for half in HALVES]

    def merge(self, p: Any, run: Run, rows: Rows, slab_rows: int, dtype: Any) -> None:
        """Add the rows' strays."""
        tokens, heads, live = self._locate(p, run)
        slots = [run.first_slot + token for token in tokens]
        offsets = [head - p.this_round[1] * slab_rows for head in heads]
        partials.merge_strays(p, rows, slots, live, offsets, dtype)

    def finish(self, p: Any, run: Run, rows: Rows, cache: Widener) -> None:
        """Write the output and the lse."""
        tokens, heads, live = self._locate(p, run)
        scale = cache.tensor_scale(p, "value")
        query_heads = p.kv_heads * p.group
        heads = [run.kv_head * p.group + head for head in heads]
        sinks = [ptx.load(p.sinks + Int64(run.batch * query_heads + n) * 4, Float32) for n in heads]
        for half in HALVES:
            row = (run.first_query + tokens[half]) * query_heads + heads[half]
            store_output(p, rows, half, row, sinks[half], live[half], cache.dtype, scale)


def make_strip(p: Any, crew: Int32, first_row: Int32) -> Strip:
    """Call once: dividing by G in every step would cost 4% of the time."""
    row, seats = first_row + (cute.arch.lane_idx() >> 2), Int32(0)
    for half in HALVES:
        member, head = ptx.divide(row + 8 * half, p.group)
        seats |= (member | head << 16) << 8 * half
    return Strip(crew, first_row, seats)
