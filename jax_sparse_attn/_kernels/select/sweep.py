"""Block selection with TMA: what the warps that load, dequantize and rank keys do.

One pipeline guards the tiles of keys, 128 a step, and their holes. Every warp finds the tile's
spans for itself. A family supplies `sweep` and `offer_steps`.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import find_holes
from ..cache.reader import read_key_scale
from ..cache.tiles import SwizzledTiles
from ..hardware.pipeline import Pipeline
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .ranking import Ranking, Tile

STAGES = 6


class Keys(NamedTuple):
    pipeline: Pipeline
    tiles: Int32
    holes: cute.Tensor  # [stage]


class Steps(NamedTuple):
    """A span's steps, for a thread that ranks."""

    first: Int32
    end: Int32
    turn_0: Int32  # that step 0 would have
    visible: Int32

    def await_keys(self, keys: Keys, step: Int32) -> tuple[Int32, Int32, Int32]:
        """A step's turn, how many keys the row sees from its first on, and its holes."""
        keys.pipeline.wait_full(turn := self.turn_0 + step)
        return turn, self.visible - STEP_KEYS * step, keys.holes[keys.pipeline.stage(turn)]


class SweepKernel(SwizzledTiles):
    ctas_per_sm = 0
    tile_rows: int

    def __init__(self, variant: Variant) -> None:
        """Only keys that need a step between their load and their product count as quantized."""
        super().__init__(variant)
        self.quantized &= not self.narrow or self.scale_bytes > 0
        self.gain = 1.0 if self.narrow else self.format.gain

    @cute.jit
    def run(self, p: ScoreBlocks) -> None:
        if ranking.this_split(p).tile >= 0:
            self.sweep(p)

    def sweep(self, p: ScoreBlocks) -> None:
        raise NotImplementedError

    def key_tile(self, keys: Keys, turn: Int32) -> Int32:
        return keys.tiles + keys.pipeline.stage(turn) * self.key_bytes

    def offer_steps(
        self, p: ScoreBlocks, state: Ranking, query: Any, keys: Keys, steps: Steps
    ) -> None:
        """Release each step's keys, and give its scores to `ranking.offer_step`."""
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
            steps = Steps(sweep.first_step, sweep.end_step, turn - sweep.first_step, visible)
            self.offer_steps(p, state, query, keys, steps)
            turn += cutlass.max(sweep.end_step - sweep.first_step, 0)
            begin = sweep.end
        ranking.write_candidates(p, state, first_row, self.tile_rows)
