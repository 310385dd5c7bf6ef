"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

Four warps take 16 rows each. A step's two chunks of keys have a tile each, and one loads while the
other is in use.
"""

import cutlass
from cutlass import Float32, Int32, cute

from ..attention.products_portable import CHUNK, ROWS, Products
from ..cache.pages import Chunk, find_holes
from ..hardware import cta, fragments, mma
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks


class Kernel(Products):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.ctas_per_sm = 0

    @cute.jit
    def run(self, p: ScoreBlocks) -> None:
        if ranking.this_split(p).tile >= 0:
            self.sweep(p._replace(cache=self.at_head(p.cache, Int32(0))))

    @cute.jit
    def sweep(self, p: ScoreBlocks) -> None:
        tiles, first_row = self.allocate(), 16 * cta.warp_number()
        tile = ranking.locate_tile(p, ranking.this_split(p).tile, ROWS)
        query = ranking.load_queries(p, tile, first_row, self.head_dim)
        state = ranking.begin_ranking(p, tile, first_row, ROWS)
        begin, last = tile.tokens(p)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            visible = ranking.visible_keys(p, tile, first_row, begin, sweep.end)
            keys = sweep.keys._replace(
                count=cutlass.min(sweep.keys.count, STEP_KEYS * sweep.end_step)
            )
            self.load_chunk(p.cache, "key", keys.after(STEP_KEYS * sweep.first_step), tiles)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                chunk, limit = keys.after(STEP_KEYS * step), visible - STEP_KEYS * step
                holes = find_holes(p.cache.pages, chunk)
                maxima = [self.largest(p, query, tiles, chunk, i, limit, holes) for i in range(2)]
                ranking.offer_step(p, state, maxima, step, limit, holes, self.format.gain)
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            begin = sweep.end
        ranking.write_candidates(p, state, first_row, ROWS)

    def largest(
        self,
        p: ScoreBlocks,
        query: list[Int32],
        tiles: Int32,
        step: Chunk,
        i: int,
        limit: Int32,
        holes: Int32,
    ) -> list[Float32]:
        """Score the step's chunk i, whose keys are on their way, and request the next one."""
        self.await_chunk(p.cache, "key", tiles + i * self.tile_bytes)
        self.load_chunk(
            p.cache, "key", step.after((i + 1) * CHUNK), tiles + (1 - i) * self.tile_bytes
        )
        keys = mma.Tile(tiles + i * self.tile_bytes, self.head_dim, self.dtype)
        scores = fragments.zeros(CHUNK)
        mma.add_transposed(scores, query, keys)
        ranking.hide_keys(scores, i * CHUNK, limit, holes)
        return ranking.largest(scores, 0)
