"""Where a tile lies in the queries, and its spans."""

from typing import NamedTuple

import cutlass
from cutlass import Int32

from ..cache.pages import Chunk
from ..hardware.ptx import divide
from .params import SPAN_WORDS, AttendTiles, PlanSlabs, PlanTiles


class Tile(NamedTuple):
    """Neighbouring tokens of one batch row, under one key-value head."""

    batch: Int32
    kv_head: Int32
    first_query: Int32  # in the tokens flattened to [B * T]
    tokens: Int32  # not positive for the tiles that pad a row's last L2 group
    first_slot: Int32  # where its tokens are in this query chunk's tables


def locate_tile(p: PlanTiles | PlanSlabs | AttendTiles, index: Int32, consumers: int) -> Tile:
    """Find the query chunk's tile `index`, given a kernel's parameters."""
    size = consumers * p.consumer_tokens
    row_and_head, position = divide(p.first_tile + index, p.head_tiles)
    batch, kv_head = divide(row_and_head, p.kv_heads)
    token = position * size
    tokens = cutlass.min(size, p.queries - token)
    return Tile(batch, kv_head, batch * p.queries + token, tokens, index * size)


class Span(NamedTuple):
    """The tokens of one tile that belong to one sequence."""

    steps: Int32  # negative when the kernel is done
    begin: Int32  # tokens, counted from the tile's first
    end: Int32
    batch: Int32
    kv_head: Int32
    first_query: Int32  # of the tile
    first_slot: Int32  # of the tile
    key_start: Int32

    def step_keys(self, block: Int32, extent: Int32, block_size: int) -> Chunk:
        return Chunk(self.key_start + block * block_size, extent & 0xFFFF, self.kv_head)


def read_span(p: AttendTiles, tile: Tile, begin: Int32) -> Span:
    """The span that starts at a tile's token `begin`."""
    steps, end, key_start = (p.spans[(tile.first_slot + begin) * SPAN_WORDS + i] for i in range(3))
    where = tile.batch, tile.kv_head, tile.first_query, tile.first_slot
    return Span(steps, begin, end, *where, key_start)
