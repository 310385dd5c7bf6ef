"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

Two consumers of 128 rows keep their queries in tensor memory, so that shared memory serves only
keys. Narrow queries lie in shared memory, with any block scales in tensor memory. The consumers'
products take turns in three accumulators.

    warps 0-15   rank 16 rows each, eight warps to a consumer
    warp 16      the MMA warp, which owns the tensor memory
    warp 17      loads keys (sweep.py)
    warps 20-23  dequantize them; or for NVFP4 queries, move their scales to tensor memory

    pipeline   guards           full after      empty after
    keys       a step's keys    their TMA load  their products, and the holes are read
    queries    all queries                      they are written
    scores     an accumulator   Q @ K.T         it is in registers
"""

from typing import NamedTuple

import cutlass
from cutlass import AddressSpace, Float32, Int32, Int64, const_expr, cute

from ..cache import block_loads
from ..cache.block_scales import SCALE_COLUMNS, SPARE_VECTOR, hold_scales
from ..cache.reader import SCALES
from ..hardware import cta, gather, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import chunk_offset
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES
from ..variant import Variant
from . import ranking
from .params import STEP_KEYS, ScoreBlocks
from .sweep import STAGES, Keys, Steps, SweepKernel

CONSUMERS, CONSUMER_WARPS, SCORE_STAGES = 2, 8, 3
MMA_WARP, KEY_LOADER, DEQUANTIZER = 16, 17, 20
RANKER_REGISTERS, PRODUCER_REGISTERS = 96, 48  # with dequantizers; 80 each at launch
QUERIES, QUERY_COLUMNS = SCORE_STAGES * STEP_KEYS, 64  # in tensor memory, after the scores
KEY_SCALES = QUERIES + CONSUMERS * SCALE_COLUMNS  # where those are only scales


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
        self.queries_at = STAGES * self.key_bytes
        self.holes_at = self.queries_at + CONSUMERS * self.query_bytes * self.narrow
        self.is_scaled = self.narrow and self.scale_bytes > 0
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
                if const_expr(self.narrow):
                    self.copy_queries(p, tile, keys, address, warp)
                else:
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
                    if const_expr(self.is_scaled):
                        self.hold_key_scales(keys, address, warp, self.count_steps(p, tile))
                    else:
                        self.dequantize_keys(p, tile, keys, warp & 3, WARPGROUP)
            tmem.sync_threads()
            if warp == MMA_WARP:
                tmem.free(address)

    def query_tile(self, keys: Keys, consumer: Int32) -> Int32:
        return keys.tiles + self.queries_at + consumer * self.query_bytes

    @cute.jit
    def copy_queries(
        self, p: ScoreBlocks, tile: ranking.Tile, keys: Keys, address: Int32, warp: Int32
    ) -> None:
        consumer, first = warp >> 3, tmem.warp_tile_lane(warp)
        target, lane = self.query_tile(keys, consumer) + 128 * first, cute.arch.lane_idx() & 15
        row = tile.first_row + LANES * consumer + first + lane
        source = ptx.select(row < tile.end_row, tile.batch_token * p.index_heads + row, -1)
        gather.gather_narrow(p.query, source, self.query_width, target)
        if const_expr(self.is_scaled):
            scales = target + chunk_offset(0, lane, Int32(SPARE_VECTOR))
            ptx.copy_async_if(source >= 0, scales, p.query_block_scales + 8 * Int64(source), 8)
        ptx.asm("cp.async.wait_all;")
        cute.arch.sync_warp()
        self.apply_sign(ptx.load_factor(p.query_sign), target)
        ptx.fence_async_proxy()
        if const_expr(self.is_scaled):
            cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=32 * CONSUMER_WARPS)
            if warp & WARPGROUP == 0:
                held = address + QUERIES + SCALE_COLUMNS * consumer
                hold_scales(self.query_tile(keys, consumer), SPARE_VECTOR, held, warp)

    @cute.jit
    def apply_sign(self, sign: Float32, warp_tile: Int32) -> None:
        """To the codes, or with NVFP4 to their scales. A lane takes a row."""
        row = cute.arch.lane_idx()
        first, count = (SPARE_VECTOR, 1) if const_expr(self.is_scaled) else (0, self.head_dim // 16)
        if (sign != 1.0) & (row < 16):
            for vector in cutlass.range(first, first + count, unroll=1):
                address = warp_tile + chunk_offset(0, row, vector)
                ptx.store_shared(address, ranking.times_sign(ptx.load_shared(address, 4), sign))

    @cute.jit
    def hold_key_scales(self, keys: Keys, address: Int32, warp: Int32, steps: Int32) -> None:
        for turn in cutlass.range(steps, unroll=1):
            keys.pipeline.wait_fetched(turn)
            held = address + KEY_SCALES + SCALE_COLUMNS * keys.pipeline.stage(turn)
            hold_scales(self.key_tile(keys, turn), SCALES, held, warp)
            keys.pipeline.publish(turn)

    def multiply(self, keys: Keys, scores: Scores, step: Int32) -> None:
        query, scales = scores.address + QUERIES + QUERY_COLUMNS * scores.consumer, []
        if self.narrow:
            query = self.tile(self.query_tile(keys, scores.consumer), LANES)
        if self.is_scaled:
            places = (QUERIES, scores.consumer), (KEY_SCALES, keys.pipeline.stage(step))
            scales = [scores.address + first + SCALE_COLUMNS * i for first, i in places]
        tile = self.tile(self.key_tile(keys, step), STEP_KEYS)
        multiply(scores.at(scores.turn(step)), query, tile, LANES, False, scales)

    @cute.jit
    def issue(self, keys: Keys, scores: Scores, steps: Int32) -> None:
        for step in cutlass.range(steps, unroll=1):
            keys.pipeline.wait_full(step)
            for consumer in cutlass.range(scores.consumers, unroll=1):
                turn = scores.turn(step) + consumer
                tmem.await_consumer(scores.pipeline, turn)
                self.multiply(keys, scores._replace(consumer=consumer), step)
                if consumer == scores.consumers - 1:  # first, so that none is pending at the end
                    tmem.commit(keys.pipeline.empty(step))
                tmem.commit(scores.pipeline.full(turn))

    @cute.jit
    def offer_steps(
        self, p: ScoreBlocks, state: ranking.Ranking, query: Scores, keys: Keys, steps: Steps
    ) -> None:
        for step in cutlass.range(steps.first, steps.end, unroll=1):
            turn, limit, holes = steps.await_keys(keys, step)
            maxima = self.step_maxima(query, keys, turn, limit, holes)
            ranking.offer_step(p, state, maxima, step, limit, holes, self.gain)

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
