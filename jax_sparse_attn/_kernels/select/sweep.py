"""Block selection with TMA: what the warps that load, dequantize and rank keys do.

One pipeline guards the tiles of keys, 128 a step, and their holes. Every warp finds the tile's
spans for itself. A family supplies `sweep` and `step_maxima`.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import find_holes
from ..cache.reader import read_key_scale
from ..cache.tiles import SwizzledTiles
from ..hardware.pipeline import Pipeline
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .ranking import Tile

STAGES = 6


class Keys(NamedTuple):
    pipeline: Pipeline
    tiles: Int32
    holes: cute.Tensor  # [stage]


class SweepKernel(SwizzledTiles):
    ctas_per_sm = 0
    tile_rows: int

    @cute.jit
    def run(self, p: ScoreBlocks) -> None:
        if ranking.this_split(p).tile >= 0:
            self.sweep(p)

    def sweep(self, p: ScoreBlocks) -> None:
        raise NotImplementedError

    def key_tile(self, keys: Keys, turn: Int32) -> Int32:
        return keys.tiles + keys.pipeline.stage(turn) * self.block_bytes

    def step_maxima(
        self, query: Any, keys: Keys, turn: Int32, limit: Int32, holes: Int32
    ) -> list[list[Float32]]:
        """Release the keys, and return `ranking.largest` for both halves of the masked scores."""
        raise NotImplementedError

    @cute.jit
    def load_keys(self, p: ScoreBlocks, tile: Tile, keys: Keys) -> None:
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                chunk, at = sweep.keys.after(STEP_KEYS * step), self.key_tile(keys, turn)
                found = find_holes(p.cache.pages, chunk)
                parts = locate_parts(p.cache.pages, chunk, STEP_KEYS)
                keys.pipeline.wait_empty(turn)
                keys.holes[keys.pipeline.stage(turn)] = found
                block_loads.load(p.cache, self, parts, {"key": at}, keys.pipeline, turn)
                turn += 1
            begin = sweep.end

    @cute.jit
    def count_steps(self, p: ScoreBlocks, tile: Tile) -> Int32:
        begin, last = tile.tokens(p)
        steps = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            steps += cutlass.max(sweep.end_step - sweep.first_step, 0)
            begin = sweep.end
        return steps

    @cute.jit
    def dequantize_keys(
        self, p: ScoreBlocks, tile: Tile, keys: Keys, warp: Int32, warps: Constexpr
    ) -> None:
        key_scale = read_key_scale(p.cache)
        for turn in cutlass.range(self.count_steps(p, tile), unroll=1):
            target = {"key": self.key_tile(keys, turn)}
            block_loads.dequantize(key_scale, self, target, keys.pipeline, turn, warp, warps)

    @cute.jit
    def rank(self, p: ScoreBlocks, tile: Tile, keys: Keys, first_row: Int32, query: Any) -> None:
        """For the warp tile at the tile's `first_row`."""
        state = ranking.begin_ranking(p, tile, first_row, self.tile_rows)
        begin, last = tile.tokens(p)
        turn = Int32(0)
        while begin < last:
            sweep = ranking.next_sweep(p, begin, last)
            visible = ranking.visible_keys(p, tile, first_row, begin, sweep.end)
            for step in cutlass.range(sweep.first_step, sweep.end_step, unroll=1):
                keys.pipeline.wait_full(turn)
                holes, limit = keys.holes[keys.pipeline.stage(turn)], visible - STEP_KEYS * step
                maxima = self.step_maxima(query, keys, turn, limit, holes)
                ranking.offer_step(p, state, maxima, step, limit, holes)
                turn += 1
            begin = sweep.end
        ranking.write_candidates(p, state, first_row, self.tile_rows)
