"""What a warp does for its 16 rows of a tile, apart from the steps themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..attention import softmax
from ..attention.online_softmax import Rows
from ..cache.reader import CacheReader
from ..hardware import ptx
from ..hardware.fragments import HALVES, quad_sum, row_values, store_row
from . import partials
from .params import AttendTiles
from .tiles import Span


def store_output(
    p: AttendTiles,
    rows: Rows,
    half: int,
    row: Int32,
    sink: Float32,
    live: Boolean,
    dtype: Any,
    scale: Any,
    store: Callable[..., None],
) -> None:
    """Finish one half and write it, times `scale`, to `row` of the output and the lse."""
    quad = ptx.fresh("laneid") & 3
    factor, lse = softmax.finish_row(rows.row_max[half], quad_sum(rows.row_sum[half]), sink)
    ptx.store_if(live & (quad == 0), p.lse + Int64(row) * 4, [lse])
    values = row_values(rows.acc_o, half)
    store(p.output + Int64(row) * (8 * len(values)), live, values, factor * scale, dtype)


class WarpTile(NamedTuple):
    """Sixteen rows of a consumer. Methods that return lists give one entry for each half."""

    consumer: Int32
    first_row: Int32  # within the consumer
    seats: Int32  # a byte for each half's token of the consumer, then for its head of the group

    def _seat(self, byte: int) -> Int32:
        """Opaque, so that the bytes are not hoisted into a register each."""
        return ptx.asm(f"bfe.u32 $0, $1, {8 * byte}, 8;", self.seats, outputs=[Int32])[0]

    def _locate(self, p: AttendTiles, span: Span) -> tuple[list[Int32], list[Int32], list[Boolean]]:
        """The token in the tile, the head in the group, and whether the row is the span's."""
        tokens, heads, live = [], [], []
        for member, head in ((self._seat(half), self._seat(2 + half)) for half in HALVES):
            token = self.consumer * p.consumer_tokens + member
            tokens.append(token)
            heads.append(head)
            live.append((member < p.consumer_tokens) & (token >= span.begin) & (token < span.end))
        return tokens, heads, live

    def visible(self, p: AttendTiles, span: Span) -> list[Int32]:
        tokens, _, live = self._locate(p, span)
        addresses = [ptx.address_of(p.visible, span.first_query + token) for token in tokens]
        return [ptx.load_if(live[half], addresses[half], Int32(0)) for half in HALVES]

    def hidden(self, p: AttendTiles, span: Span, first_key: Int32) -> list[Int32]:
        """How many keys from the sequence's `first_key` on lie before the row's window."""
        tokens, _, live = self._locate(p, span)
        addresses = [p.hidden + 4 * Int64(span.first_query + token) for token in tokens]
        return [ptx.load_if(live[half], addresses[half], Int32(0)) - first_key for half in HALVES]

    def wanted(self, low: Int32, high: Int32) -> list[Boolean]:
        """Whether the row wants a step, given two words of the consumer's mask that cover it."""
        mask = Int64(high) << 32 | Int64(low) & 0xFFFFFFFF
        return [Int32(mask >> (self.seats >> 8 * half & 63)) & 1 != 0 for half in HALVES]

    def merge(
        self, p: AttendTiles, span: Span, rows: Rows, gathered_tile_rows: int, dtype: Any
    ) -> None:
        """Add the rows' strays."""
        tokens, heads, live = self._locate(p, span)
        slots = [span.first_slot + token for token in tokens]
        offsets = [head - p.this_round[1] * gathered_tile_rows for head in heads]
        partials.merge_strays(p, rows, slots, live, offsets, dtype)

    def finish(
        self,
        p: AttendTiles,
        span: Span,
        rows: Rows,
        cache: CacheReader,
        store: Callable[..., None] = store_row,
    ) -> None:
        """Write the output and the lse."""
        tokens, heads, live = self._locate(p, span)
        given = p.cache.value_scale  # 16-bit values have one if they were dequantized beforehand
        scale = ptx.load_if(given != 0, given, Float32(1), pure=True) * cache.format.gain
        query_heads = p.kv_heads * p.group
        heads = [span.kv_head * p.group + head for head in heads]
        addresses = [p.sinks + Int64(span.batch * query_heads + n) * 4 for n in heads]
        sinks = [ptx.load_if(p.sinks != 0, at, Float32(-ptx.INF), pure=True) for at in addresses]
        for half in HALVES:
            row = (span.first_query + tokens[half]) * query_heads + heads[half]
            store_output(p, rows, half, row, sinks[half], live[half], cache.dtype, scale, store)


def make_warp_tile(p: AttendTiles, consumer: Int32, first_row: Int32) -> WarpTile:
    """Call once: dividing by G in every step would cost 4% of the time."""
    row, seats = first_row + (cute.arch.lane_idx() >> 2), Int32(0)
    for half in HALVES:
        member, head = ptx.divide(row + 8 * half, p.group)
        seats |= (member | head << 16) << 8 * half
    return WarpTile(consumer, first_row, seats)
