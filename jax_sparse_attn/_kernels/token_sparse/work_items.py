"""The work items of the token-sparse kernels. params.py explains them."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..hardware import fragments, ptx
from .params import Tokens


class WorkItem(NamedTuple):
    token: Int32  # its list, in [B, T, K] flattened
    first_head: Int32
    first: Int32  # its places in the list
    end: Int32
    piece: Int32  # -1 for a whole list

    def batch(self, p: Tokens) -> Int32:
        return ptx.divide(self.token, p.queries)[0]

    def kv_head(self, p: Tokens) -> Int32:
        return ptx.divide(self.token, p.kv_heads)[1]

    def row(self, p: Tokens, head: Int32) -> Int32:
        """Of a head of the group, in [B, T, N] flattened; -1 if there is no such head."""
        head += self.first_head
        return ptx.select(head < p.heads, self.token * p.heads + head, -1)

    def rows(self, p: Tokens, first: Int32) -> list[Int32]:
        """For each half of the warp tile at the group's head `first`."""
        return [self.row(p, first + (ptx.fresh("laneid") >> 2) + 8 * h) for h in fragments.HALVES]

    def piece_row(self, p: Tokens, row: Int32) -> Int32:
        """Where a row's results go: among those of pieces, unless the list is whole."""
        return row + ptx.select(self.piece < 0, 0, self.piece - self.token) * p.heads

    def sink(self, p: Tokens, row: Int32) -> Float32:
        """-inf for a piece, which leaves it to the merge."""
        head = row + (self.batch(p) * p.kv_heads + self.kv_head(p) - self.token) * p.heads
        present = (row >= 0) & (self.piece < 0) & (p.sinks != 0)
        return ptx.load_if(present, p.sinks + 4 * Int64(head), Float32(-ptx.INF))


def whole_list(p: Tokens, slot: Int32, first_head: Int32 | int = 0) -> WorkItem:
    return WorkItem(p.first_slot + slot, Int32(first_head), Int32(0), p.padded_top_k, Int32(-1))


def locate_whole(p: Tokens, index: Int32, heads: int) -> WorkItem:
    """A list's groups are neighbours, so that they share its rows in L2."""
    slot, group = ptx.divide(index, p.head_groups)
    return whole_list(p, slot, heads * group)


def locate_piece(p: Tokens, index: Int32, heads: int) -> WorkItem:
    """Or a whole list. A piece that is empty has no heads."""
    whole, pieces = locate_whole(p, index, heads), p.pieces
    second = Int32(whole.token >= pieces.whole + pieces.lanes)
    lane = whole.token - pieces.whole - second * pieces.lanes
    gap = pieces.period - p.padded_top_k  # a share that starts in it has nothing of that list
    number = ptx.divide(lane * pieces.share + gap, pieces.period)[0] + second
    first = lane * pieces.share - number * pieces.period
    live = (first + pieces.share > 0) & (pieces.whole + number < p.slots)
    piece = WorkItem(
        ptx.select(live, pieces.whole + number, 0),
        ptx.select(live, whole.first_head, p.heads),
        cutlass.max(first, 0),
        ptx.select(live, first + pieces.share, 0),
        lane + number,
    )
    pairs = zip(whole, piece, strict=True)
    return WorkItem(*(ptx.select(whole.token < pieces.whole, *pair) for pair in pairs))


@cute.jit
def trim(p: Tokens, first: Int32, end: Int32, stride: Int32) -> Int32:
    """The end of a CTA's work items, without the last if that is an empty piece."""
    if (p.pieces.count > p.pieces.lanes) & (first < end):
        last = end - 1 - ptx.divide(end - 1 - first, stride)[1]
        end = ptx.select(locate_piece(p, last, 0).end == 0, last, end)
    return end


def rescaled(p: Tokens) -> Tokens:
    """The parameters, with any traced factor in both scales."""
    scale, scale_log2 = (ptx.times_factor(x, p.scale_factor) for x in (p.scale, p.scale_log2))
    return p._replace(scale=scale, scale_log2=scale_log2)
