"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

A tile is one consumer, and the grid is persistent. The four warps share each load, and a warp skips
the arithmetic of a chunk that none of its rows wants. attention/products_portable.py has the
pipeline.
"""

import functools

import cutlass
from cutlass import Int32, cute

from ..attention import online_softmax
from ..attention.online_softmax import Rows
from ..attention.products_portable import CHUNK, ROWS, Products, uniform
from ..cache.pages import PIECE, Chunk
from ..hardware import cta, ptx
from ..hardware.fragments import HALVES
from .params import HAS_EDGE, HOLES_SHIFT, ROUND_WORDS, AttendTiles
from .tiles import Span, complete_step, locate_tile, read_span, step_stride
from .warp_tile import WarpTile, make_warp_tile

STEP_WORDS = 4  # the block, its extent, and the consumer's mask


class Kernel(Products):
    @cute.jit
    def run(self, p: AttendTiles) -> None:
        p = self.rescaled(p)
        tiles, warp_tile = self.allocate(), make_warp_tile(p, Int32(0), cta.warp_number() * 16)
        first, end = uniform(p.this_round[0]), uniform(p.this_round[ROUND_WORDS])
        for index in range(first + cute.arch.block_idx()[0], end, cute.arch.grid_dim()[0]):
            tile, begin = locate_tile(p, index, 1), Int32(0)
            while begin < tile.tokens:
                span = Span(*map(uniform, read_span(p, tile, begin)))
                rows = online_softmax.empty_rows(self.head_dim)
                if span.steps > 0:
                    cache = self.at_head(p.cache, span.kv_head)
                    self.walk(p._replace(cache=cache), tiles, warp_tile, span, rows)
                warp_tile.merge(p, span, rows, ROWS, self.dtype)
                warp_tile.finish(p, span, rows, self)
                begin = span.end

    @cute.jit
    def walk(
        self, p: AttendTiles, tiles: Int32, warp_tile: WarpTile, span: Span, rows: Rows
    ) -> None:
        lane, visible = cute.arch.lane_idx(), warp_tile.visible(p, span)
        # Lane i holds word i of a step; a step past the last has no keys.
        address = ptx.address_of(
            p.steps, (span.first_slot + span.begin) * p.top_k * STEP_WORDS + lane
        )
        word = ptx.load_if(lane < STEP_WORDS, address, Int32(0))
        word = complete_step(p, span, word, Int32(0), self.block_size)
        token, head = ptx.divide(warp_tile.first_row + (lane & 15), p.group)
        row = ((span.first_query + token) * p.kv_heads + span.kv_head) * p.group + head
        sources = ptx.select(token < span.end, row, -1)
        query = self.begin(p.cache, p.query, tiles, sources, self.first_chunk(span, word))
        for step in cutlass.range(span.steps, unroll=1):
            address += 4 * step_stride(p, STEP_WORDS)
            following = ptx.load_if(
                (lane < STEP_WORDS) & (step + 1 < span.steps), address, Int32(0)
            )
            following = complete_step(p, span, following, step + 1, self.block_size)
            wanted = warp_tile.wanted(*[cute.arch.shuffle_sync(word, i) for i in (2, 3)])
            block = self.first_chunk(span, word)
            for done in cutlass.range(0, block.count, CHUNK, unroll=1):
                chunk, after = block.after(done), block.after(done + CHUNK)
                if after.count <= 0:
                    after = self.first_chunk(span, following)
                first_key = chunk.first_key - span.key_start
                limits = [keys - first_key for keys in visible]
                seen = [wanted[half] & (limits[half] > 0) for half in HALVES]
                holes = cute.arch.shuffle_sync(word, 1) >> (HOLES_SHIFT + done // PIECE)
                holes &= HAS_EDGE | 15
                hidden = functools.partial(warp_tile.hidden, p, span, first_key)
                self.attend(p, tiles, rows, query, (chunk, after), seen, limits, holes, hidden)
            word = following

    def first_chunk(self, span: Span, word: Int32) -> Chunk:
        block, extent = (cute.arch.shuffle_sync(word, i) for i in (0, 1))
        return span.step_keys(block, extent, self.block_size)
