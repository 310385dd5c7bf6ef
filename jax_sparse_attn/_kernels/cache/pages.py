"""Keys are numbered as if each sequence lay in one piece. A page table says where they really are.

Pages are multiples of 16 keys, so a *piece* of 16 keys, counted from a sequence's start, never
straddles two. A *hole* is a piece whose table entry names no page: it is not attended. Kernels that
take smaller pages look up each key.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from ..hardware import ptx
from .params import PIECE, Heads, Pages


class Chunk(NamedTuple):
    """Where some keys or values are."""

    first_key: Int32  # in the keys flattened to [rows, K, H]
    count: Int32  # those past it are zeroed, not read; not positive for no chunk at all
    kv_head: Int32

    def after(self, keys: Int32 | int) -> "Chunk":
        return Chunk(self.first_key + keys, self.count - keys, self.kv_head)


def is_paged(pages: Pages) -> Boolean:
    return pages.is_paged != 0


def locate(pages: Pages | None, chunk: Chunk, size: Int32 | int) -> Chunk:
    """The first `size` keys of a chunk, which share a page, in memory. A hole has a count of 0."""
    count = cutlass.max(cutlass.min(chunk.count, size), 0)
    if pages is None:
        return chunk._replace(count=count)
    number = chunk.first_key >> pages.shift
    page = ptx.load_if(is_paged(pages) & (count > 0), ptx.address_of(pages.table, number), number)
    present = (Uint32(page) < Uint32(pages.total)) & (count > 0)
    first = page * pages.stride + (chunk.first_key - (number << pages.shift))
    return Chunk(ptx.select(present, first, 0), ptx.select(present, count, 0), chunk.kv_head)


def head_offset(heads: Heads, name: str, kv_head: Int32) -> tuple[Int32, Int32]:
    """Tokens and rows, for "key" or "value"."""
    tokens, rows = (ptx.load_optional(heads.offsets, 2 * (name == "value") + i) for i in range(2))
    return tokens + kv_head * heads.tokens, rows + kv_head * heads.rows


def is_hole(pages: Pages, chunk: Chunk) -> Boolean:
    return (chunk.count > 0) & (locate(pages, chunk, PIECE).count == 0)


def find_holes(pages: Pages, chunk: Chunk) -> Int32:
    """Bit i is set if piece i of the chunk's first 128 keys is a hole. Call from a whole warp."""
    piece = chunk.after(PIECE * (cute.arch.lane_idx() & 7))
    return cute.arch.vote_ballot_sync(is_hole(pages, piece)) & 0xFF
