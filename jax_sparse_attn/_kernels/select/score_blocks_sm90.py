"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

    warps 0-11   three consumers of 64 rows, with their queries in registers
    warp 12      loads keys, 128 a step
    warps 13-15  dequantize them, if they are fp8 (cache/block_loads.py)

One pipeline guards the tiles of keys and their holes. Every warp finds the tile's spans for itself.
"""

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products
from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import find_holes
from ..hardware import cta, ptx
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, make_pipeline
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .ranking import Tile

CONSUMERS, STAGES = 3, 6
DEQUANTIZERS = WARPGROUP - 1  # the last warpgroup, but for the warp that loads
TILE_ROWS = 64 * CONSUMERS


class Kernel(Products):
    threads = 128 * (CONSUMERS + 1)
    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size, barriers = STAGES * self.block_bytes, block_loads.barrier_count(self, STAGES)

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            holes: cute.struct.MemRange[Int32, STAGES]
            pipeline: cute.struct.MemRange[Int64, barriers]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: ScoreBlocks) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = shared.tiles.data_ptr().toint()
        holes = shared.holes.get_tensor(cute.make_layout(STAGES))
        pipeline = make_pipeline(shared.pipeline.data_ptr(), STAGES)
        tile = ranking.locate_tile(p, ranking.this_work_item(p)[0], TILE_ROWS)
        consumers = (tile.end_row - tile.first_row + 63) >> 6  # the others have no rows
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self, pipeline, WARPGROUP * consumers, DEQUANTIZERS)
        cta.publish_barriers()

        if warp < 4 * CONSUMERS:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < 4 * consumers:
                self.rank(p, tile, pipeline, keys, holes, 16 * warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp & 3 == 0:
                self.load_keys(p, tile, pipeline, keys, holes)
            elif const_expr(self.quantized):
                self.dequantize_keys(p, tile, pipeline, keys, (warp & 3) - 1)

    @cute.jit
    def load_keys(
        self, p: ScoreBlocks, tile: Tile, pipeline: Pipeline, keys: Int32, holes: cute.Tensor
    ) -> None:
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                chunk = sweep.keys.after(STEP_KEYS * step)
                at = keys + pipeline.stage(turn) * self.block_bytes
                found, parts = (
                    find_holes(p.cache.pages, chunk),
                    locate_parts(p.cache.pages, chunk, STEP_KEYS),
                )
                pipeline.wait_empty(turn)
                holes[pipeline.stage(turn)] = found
                block_loads.load(p.cache, self, parts, {"key": at}, pipeline, turn)
                turn += 1
            begin = sweep.end

    @cute.jit
    def dequantize_keys(
        self, p: ScoreBlocks, tile: Tile, pipeline: Pipeline, keys: Int32, warp: Int32
    ) -> None:
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            for _ in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                at = keys + pipeline.stage(turn) * self.block_bytes
                block_loads.dequantize(
                    p.cache, self, {"key": at}, pipeline, turn, warp, DEQUANTIZERS
                )
                turn += 1
            begin = sweep.end

    @cute.jit
    def rank(
        self,
        p: ScoreBlocks,
        tile: Tile,
        pipeline: Pipeline,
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
                pipeline.wait_full(turn)
                found, limit = holes[pipeline.stage(turn)], visible - STEP_KEYS * step
                scores = self.scores(query, keys + pipeline.stage(turn) * self.block_bytes)
                pipeline.release(turn)
                ranking.hide_keys(scores, 0, limit, found)
                maxima = [ranking.largest(scores, first) for first in (0, 64)]
                ranking.offer_step(p, state, maxima, step, limit, found)
                turn += 1
            begin = sweep.end
        ranking.write_candidates(p, state, first_row, TILE_ROWS)
