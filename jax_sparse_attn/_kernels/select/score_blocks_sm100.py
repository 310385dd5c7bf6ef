"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

Two consumers of 128 rows keep their queries in tensor memory, so that shared memory serves only
keys. Their products take turns in three accumulators.

    warps 0-15   rank 16 rows each, eight warps to a consumer
    warp 16      the MMA warp, which owns the tensor memory
    warp 17      loads keys (sweep.py)
    warps 20-23  dequantize them, if they are fp8

    pipeline   guards           full after      empty after
    keys       a step's keys    their TMA load  their products, and the holes are read
    queries    all queries                      they are written
    scores     an accumulator   Q @ K.T         it is in registers
"""

from typing import NamedTuple

import cutlass
from cutlass import AddressSpace, Float32, Int32, const_expr, cute

from ..cache import block_loads
from ..hardware import cta
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline
from ..hardware.shared_layout import SharedLayout
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .sweep import STAGES, Keys, SweepKernel

CONSUMERS, CONSUMER_WARPS, SCORE_STAGES = 2, 8, 3
MMA_WARP, KEY_LOADER, DEQUANTIZER = 16, 17, 20
RANKER_REGISTERS, PRODUCER_REGISTERS = 96, 48  # with dequantizers; 80 each at launch
QUERIES, QUERY_COLUMNS = SCORE_STAGES * STEP_KEYS, 64  # in tensor memory, after the scores


class Scores(NamedTuple):
    """Where one consumer's scores arrive."""

    pipeline: Pipeline
    address: Int32
    consumer: Int32
    consumers: Int32  # that have rows

    def turn(self, step: Int32) -> Int32:
        return step * self.consumers + self.consumer

    def at(self, turn: Int32) -> Int32:
        return self.address + STEP_KEYS * self.pipeline.stage(turn)


class Kernel(SweepKernel):
    tile_rows = LANES * CONSUMERS

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.threads = 32 * (DEQUANTIZER + WARPGROUP * self.quantized)
        self.holes_at = STAGES * self.block_bytes
        self.layout = SharedLayout(self.holes_at + 4 * STAGES, (STAGES, 1, SCORE_STAGES))
        self.shared_bytes = self.layout.size

    @cute.jit
    def sweep(self, p: ScoreBlocks) -> None:
        warp = cta.warp_number()
        base, (key_pipeline, queries, scores), allocation = self.layout.open()
        holes = cute.make_ptr(Int32, base + self.holes_at, AddressSpace.smem)
        keys = Keys(key_pipeline, base, cute.make_tensor(holes, cute.make_layout(STAGES)))
        tile = ranking.locate_tile(p, ranking.this_split(p).tile, self.tile_rows)
        consumers = (tile.end_row - tile.first_row + LANES - 1) >> 7  # the other has no rows
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self, key_pipeline, CONSUMER_WARPS * consumers + BULK, WARPGROUP)
            queries.initialize(CONSUMER_WARPS * consumers)
            scores.initialize(CONSUMER_WARPS)
        address = tmem.allocate(allocation, warp, MMA_WARP)

        if warp < MMA_WARP:
            if const_expr(self.quantized):
                cute.arch.setmaxregister_increase(RANKER_REGISTERS)
            if warp < CONSUMER_WARPS * consumers:
                consumer, lane = warp >> 3, tmem.warp_tile_lane(warp)
                mine, first_row = tmem.warp_tile_address(address, lane), LANES * consumer + lane
                query = ranking.load_queries(p, tile, first_row, self.head_dim)
                tmem.store_operand(mine + QUERIES + QUERY_COLUMNS * consumer, query)
                tmem.await_stores()
                tmem.hand_over(queries)
                self.rank(p, tile, keys, first_row, Scores(scores, mine, consumer, consumers))
            tmem.sync_threads()
        else:
            if const_expr(self.quantized):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == MMA_WARP:
                steps = self.count_steps(p, tile)
                tmem.await_consumer(queries, 1)
                self.issue(keys, Scores(scores, address, Int32(0), consumers), steps)
            elif warp == KEY_LOADER:
                self.load_keys(p, tile, keys)
            elif const_expr(self.quantized):
                if warp >= DEQUANTIZER:
                    self.dequantize_keys(p, tile, keys, warp & 3, WARPGROUP)
            tmem.sync_threads()
            if warp == MMA_WARP:
                tmem.free(address)

    @cute.jit
    def issue(self, keys: Keys, scores: Scores, steps: Int32) -> None:
        for step in cutlass.range(steps, unroll=1):
            keys.pipeline.wait_full(step)
            tile = self.tile(self.key_tile(keys, step), STEP_KEYS)
            for consumer in cutlass.range(scores.consumers, unroll=1):
                turn = scores.turn(step) + consumer
                tmem.await_consumer(scores.pipeline, turn)
                query = scores.address + QUERIES + QUERY_COLUMNS * consumer
                multiply(scores.at(turn), query, tile, LANES, False)
                if consumer == scores.consumers - 1:  # first, so that none is pending at the end
                    tmem.commit(keys.pipeline.empty(step))
                tmem.commit(scores.pipeline.full(turn))

    def step_maxima(
        self, query: Scores, keys: Keys, turn: Int32, limit: Int32, holes: Int32
    ) -> list[list[Float32]]:
        """64 keys at a time, which is what the registers hold."""
        keys.pipeline.release(turn)
        turn, maxima = query.turn(turn), []
        tmem.await_mma_warp(query.pipeline, turn)
        for first in (0, 64):
            [scores] = tmem.load([query.at(turn) + first], 64)
            if first:
                tmem.hand_over(query.pipeline, turn)
            ranking.hide_keys(scores, first, limit, holes)
            maxima.append(ranking.largest(scores, 0))
        return maxima
