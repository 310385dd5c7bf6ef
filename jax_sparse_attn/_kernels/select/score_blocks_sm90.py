"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

    warps 0-11   three crews of 64 rows, with their queries in registers
    warp 12      loads keys, 128 a step
    warps 13-15  widen them, if they are fp8 (cache/block_loads.py)

One ring guards the tiles of keys and their holes. Every warp finds the tile's runs for itself.
"""

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products
from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import find_holes
from ..hardware import cta, ptx
from ..hardware.pipeline import Ring, make_ring
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .ranking import Tile

CREWS, WIDENERS, SLOTS = 3, 3, 6
TILE_ROWS = 64 * CREWS


class Kernel(Products):
    threads = 128 * (CREWS + 1)
    blocks_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size, barriers = SLOTS * self.block_bytes, block_loads.barrier_count(self, SLOTS)

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            holes: cute.struct.MemRange[Int32, SLOTS]
            ring: cute.struct.MemRange[Int64, barriers]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: ScoreBlocks) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = shared.tiles.data_ptr().toint()
        holes = shared.holes.get_tensor(cute.make_layout(SLOTS))
        ring = make_ring(shared.ring.data_ptr(), SLOTS)
        tile = ranking.locate_tile(p, ranking.this_job(p)[0], TILE_ROWS)
        crews = (tile.end_row - tile.first_row + 63) >> 6  # the others have no rows
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self, ring, 4 * crews, WIDENERS)
        cta.publish_barriers()

        if warp < 4 * CREWS:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < 4 * crews:
                self.rank(p, tile, ring, keys, holes, 16 * warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp & 3 == 0:
                self.load_keys(p, tile, ring, keys, holes)
            elif const_expr(self.format is not None):
                self.widen_keys(p, tile, ring, keys, (warp & 3) - 1)

    @cute.jit
    def load_keys(
        self, p: ScoreBlocks, tile: Tile, ring: Ring, keys: Int32, holes: cute.Tensor
    ) -> None:
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                chunk = sweep.keys.after(STEP_KEYS * step)
                at = keys + ring.slot(turn) * self.block_bytes
                found, parts = find_holes(p, chunk), locate_parts(p, chunk, STEP_KEYS)
                ring.wait_empty(turn)
                holes[ring.slot(turn)] = found
                block_loads.load(p, self, parts, {"key": at}, ring, turn)
                turn += 1
            begin = sweep.end

    @cute.jit
    def widen_keys(self, p: ScoreBlocks, tile: Tile, ring: Ring, keys: Int32, warp: Int32) -> None:
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            for _ in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                at = keys + ring.slot(turn) * self.block_bytes
                block_loads.widen(p, self, {"key": at}, ring, turn, warp, WIDENERS)
                turn += 1
            begin = sweep.end

    @cute.jit
    def rank(
        self,
        p: ScoreBlocks,
        tile: Tile,
        ring: Ring,
        keys: Int32,
        holes: cute.Tensor,
        first_row: Int32,
    ) -> None:
        query = ranking.load_queries(p, tile, first_row, self.head_dim)
        state = ranking.begin_ranking(p, tile, first_row, TILE_ROWS)
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            visible = ranking.visible_keys(p, tile, first_row, begin, sweep.end)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                ring.wait_full(turn)
                found, limit = holes[ring.slot(turn)], visible - STEP_KEYS * step
                scores = self.scores(query, keys + ring.slot(turn) * self.block_bytes)
                ring.release(turn)
                ranking.hide_keys(scores, 0, limit, found)
                maxima = [ranking.largest(scores, first) for first in (0, 64)]
                ranking.offer_step(p, state, maxima, step, limit, found)
                turn += 1
            begin = sweep.end
        ranking.write_candidates(p, state, first_row, TILE_ROWS)
