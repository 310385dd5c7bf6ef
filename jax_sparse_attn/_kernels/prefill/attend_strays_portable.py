"""Key-stationary attention: gather the queries that chose a block, and write their partials.

The grid is persistent, and a CTA takes one gathered tile at a time. Neighbouring CTAs read the same
keys at about the same time, so those come from L2. attention/products_portable.py has the pipeline.
"""

import cutlass
from cutlass import Int32, cute

from ..attention import online_softmax
from ..attention.products_portable import CHUNK, ROWS, Products, uniform
from ..cache.pages import Chunk
from ..hardware import cta
from ..hardware.fragments import HALVES
from . import partials
from .params import GATHERED_TILE_WORDS, ROUND_WORDS, AttendStrays
from .stray_producer import read_gathered_tile


class Kernel(Products):
    @cute.jit
    def run(self, p: AttendStrays) -> None:
        p = self.rescaled(p)
        tiles, lane = self.allocate(), cute.arch.lane_idx()
        first_row = cta.warp_number() * 16
        first, end = uniform(p.this_round[1]), uniform(p.this_round[ROUND_WORDS + 1])
        for gathered_tile in range(first + cute.arch.block_idx()[0], end, cute.arch.grid_dim()[0]):
            first_key, kv_head = [
                uniform(p.gathered_tiles[gathered_tile * GATHERED_TILE_WORDS + i]) for i in (0, 1)
            ]
            found = read_gathered_tile(p, gathered_tile, end, first_row + (lane & 15), Int32(0))
            sources = found.source(p, first_row + (lane & 15))
            own = p._replace(cache=self.at_head(p.cache, kv_head))
            query = self.begin(
                own.cache, p.query, tiles, sources, Chunk(first_key, Int32(CHUNK), kv_head)
            )
            rows = online_softmax.empty_rows(self.head_dim)
            live = partials.live_rows(p, first_row, found.pairs)
            for done in cutlass.range(0, self.block_size, CHUNK, unroll=1):
                chunk = Chunk(first_key + done, Int32(CHUNK), kv_head)
                after = Chunk(chunk.first_key + CHUNK, self.block_size - CHUNK - done, kv_head)
                self.attend(
                    own, tiles, rows, query, (chunk, after), live, [Int32(CHUNK)] * 2, Int32(0)
                )
            results = [online_softmax.normalizer(rows.row_max[h], rows.row_sum[h]) for h in HALVES]
            row = (gathered_tile - first) * ROWS + first_row
            partials.store_partials(p, rows.acc_o, results, row, live, self.dtype)
