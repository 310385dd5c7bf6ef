"""Where a tile lies in the queries, and its spans and their steps."""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from ..cache.pages import Chunk, find_holes
from ..hardware.ptx import divide, select
from .params import HAS_EDGE, HOLES_SHIFT, SPAN_WORDS, AttendTiles, PlanSlabs, PlanTiles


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


def dense_keys(
    span: Span, first: Int32, keys: Int32, step: Int32, size: int
) -> tuple[Int32, Chunk]:
    """Without lists: a step's block and its keys, given the two words that the first step has."""
    block = first + step
    return block, span.step_keys(block, cutlass.min(keys - block * size, size), size)


def step_stride(p: AttendTiles, words: int) -> Int32:
    """In the table of steps."""
    return select(p.is_dense != 0, 0, Int32(words))


@cute.jit
def complete_step(p: AttendTiles, span: Span, word: Int32, step: Int32, size: Constexpr) -> Int32:
    """Lane i gives word i of what the table holds for a step, and gets word i of the step."""
    if (p.is_dense != 0) & (step < span.steps):
        first, keys = [cute.arch.shuffle_sync(word, i) for i in (0, 1)]
        block, chunk = dense_keys(span, first, keys, step, size)
        hidden, lane = (
            p.spans[(span.first_slot + span.begin) * SPAN_WORDS + 3],
            cute.arch.lane_idx(),
        )
        extent = chunk.count | find_holes(p.cache.pages, chunk) << HOLES_SHIFT
        extent |= select(block * size < hidden, Int32(HAS_EDGE), 0)
        word = select(lane == 0, block, select(lane == 1, extent, word))
    return word
