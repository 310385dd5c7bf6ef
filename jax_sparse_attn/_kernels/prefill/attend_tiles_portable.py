"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

A tile is one crew, and the grid is persistent. The four warps share each load, and a warp skips the
arithmetic of a chunk that none of its rows wants. attention/products_portable.py has the pipeline.
"""

from typing import Any

import cutlass
from cutlass import Int32, cute

from ..attention import online_softmax
from ..attention.online_softmax import Rows
from ..attention.products_portable import CHUNK, ROWS, Products, uniform
from ..cache.pages import PIECE, Chunk
from ..hardware import cta, ptx
from ..hardware.fragments import HALVES
from .params import HOLES_SHIFT, ROUND_WORDS
from .tiles import Run, locate_tile, read_run
from .warp_tile import Strip, make_strip

STEP_WORDS = 4  # the block, its extent, and the crew's mask


class Kernel(Products):
    @cute.jit
    def run(self, p: Any) -> None:
        p = self.rescaled(p)
        tiles, strip = self.allocate(), make_strip(p, Int32(0), cta.warp_number() * 16)
        first, end = uniform(p.this_round[0]), uniform(p.this_round[ROUND_WORDS])
        for index in range(first + cute.arch.block_idx()[0], end, cute.arch.grid_dim()[0]):
            tile, begin = locate_tile(p, index, 1), Int32(0)
            while begin < tile.tokens:
                run = Run(*map(uniform, read_run(p, tile, begin)))
                rows = online_softmax.empty_rows(self.head_dim)
                if run.steps > 0:
                    self.walk(p, tiles, strip, run, rows)
                strip.merge(p, run, rows, ROWS, self.dtype)
                strip.finish(p, run, rows, self)
                begin = run.end

    @cute.jit
    def walk(self, p: Any, tiles: Int32, strip: Strip, run: Run, rows: Rows) -> None:
        lane, visible = cute.arch.lane_idx(), strip.visible(p, run)
        # Lane i holds word i of a step; a step past the last has no keys.
        address = ptx.address_of(
            p.steps, (run.first_slot + run.begin) * p.top_k * STEP_WORDS + lane
        )
        word = ptx.load_if(lane < STEP_WORDS, address, Int32(0))
        token, head = ptx.divide(strip.first_row + (lane & 15), p.group)
        row = ((run.first_query + token) * p.kv_heads + run.kv_head) * p.group + head
        sources = ptx.select(token < run.end, row, -1)
        query = self.begin(p, tiles, sources, self.first_chunk(run, word))
        for step in cutlass.range(run.steps, unroll=1):
            address += 4 * STEP_WORDS
            following = ptx.load_if((lane < STEP_WORDS) & (step + 1 < run.steps), address, Int32(0))
            wanted = strip.wanted(*[cute.arch.shuffle_sync(word, i) for i in (2, 3)])
            block = self.first_chunk(run, word)
            for done in cutlass.range(0, block.count, CHUNK, unroll=1):
                chunk, after = block.after(done), block.after(done + CHUNK)
                if after.count <= 0:
                    after = self.first_chunk(run, following)
                limits = [keys - (chunk.first_key - run.key_start) for keys in visible]
                seen = [wanted[half] & (limits[half] > 0) for half in HALVES]
                holes = cute.arch.shuffle_sync(word, 1) >> (HOLES_SHIFT + done // PIECE) & 15
                self.attend(p, tiles, rows, query, (chunk, after), seen, limits, holes)
            word = following

    def first_chunk(self, run: Run, word: Int32) -> Chunk:
        block, extent = (cute.arch.shuffle_sync(word, i) for i in (0, 1))
        return run.step_keys(block, extent, self.block_size)
