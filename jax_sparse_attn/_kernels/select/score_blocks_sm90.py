"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

warps 0-11   three consumers of 64 rows, with their queries in registers
warp 12      loads keys (sweep.py)
warps 13-15  dequantize them, if the queries have 16 bits
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from ..attention.ranks import EMPTY
from ..cache import block_loads
from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import make_pipeline
from ..variant import Variant
from . import ranking
from .params import NARROW, STEP_KEYS, WIDE, ScoreBlocks
from .ranking import Ranking
from .sweep import STAGES, Keys, Steps, SweepKernel

CONSUMERS = 3
DEQUANTIZERS = WARPGROUP - 1  # the last warpgroup, but for the warp that loads


class Kernel(SweepKernel):
    threads = 128 * (CONSUMERS + 1)
    tile_rows = 64 * CONSUMERS

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size, barriers = STAGES * self.key_bytes, block_loads.barrier_count(self, STAGES)

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            holes: cute.struct.MemRange[Int32, STAGES]
            pipeline: cute.struct.MemRange[Int64, barriers]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def sweep(self, p: ScoreBlocks) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = Keys(
            make_pipeline(shared.pipeline.data_ptr(), STAGES),
            shared.tiles.data_ptr().toint(),
            shared.holes.get_tensor(cute.make_layout(STAGES)),
        )
        tile = ranking.locate_tile(p, ranking.this_split(p).tile, self.tile_rows)
        consumers = (tile.end_row - tile.first_row + 63) >> 6  # the others have no rows
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self, keys.pipeline, WARPGROUP * consumers, DEQUANTIZERS)
        cta.publish_barriers()

        if warp < 4 * CONSUMERS:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < 4 * consumers:
                query = ranking.load_queries(p, tile, 16 * warp, self.query_width)
                if const_expr(self.narrow):
                    query = ranking.times_sign(query, ptx.load_factor(p.query_sign))
                self.rank(p, tile, keys, 16 * warp, query)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp & 3 == 0:
                self.load_keys(p, tile, keys)
            elif const_expr(self.quantized):
                self.dequantize_keys(p, tile, keys, (warp & 3) - 1, DEQUANTIZERS)

    @cute.jit
    def offer_steps(
        self, p: ScoreBlocks, state: Ranking, query: list[Int32], keys: Keys, steps: Steps
    ) -> None:
        if p.capacity == NARROW:
            self.walk(p._replace(capacity=Int32(NARROW)), state, query, keys, steps, NARROW)
        else:
            self.walk(p._replace(capacity=Int32(WIDE)), state, query, keys, steps, WIDE)

    @cute.jit
    def walk(
        self,
        p: ScoreBlocks,
        state: Ranking,
        query: list[Int32],
        keys: Keys,
        steps: Steps,
        capacity: Constexpr,
    ) -> None:
        """A usual step takes a short way, and is offered while the next one's product runs."""
        ranks, live, usual = [Int32(EMPTY)] * 2, steps.visible > 0, ranking.first_usual_step(p)
        for step in cutlass.range(steps.first, steps.end, unroll=1):
            turn, limit, holes = steps.await_keys(keys, step)
            scores = fragments.accumulator(STEP_KEYS)
            wgmma.start(scores, query, self.tile(self.key_tile(keys, turn), STEP_KEYS))
            ranking.offer_usual(state, ranks, step - 1, live, capacity)
            is_odd = (limit < STEP_KEYS) | ranking.is_local(p, state, step)
            is_odd = cute.arch.vote_any_sync(live & is_odd | (holes != 0) | (step < usual))
            wgmma.wait()
            keys.pipeline.release(turn)
            if ~is_odd:
                ranks, is_wrong = ranking.usual_ranks(scores, self.gain)
                is_odd = cute.arch.vote_any_sync(is_wrong)
            if is_odd:
                ranking.hide_keys(scores, 0, limit, holes)
                maxima = [ranking.largest(scores, first) for first in (0, 64)]
                ranking.offer_step(p, state, maxima, step, limit, holes, self.gain)
                ranks = [Int32(EMPTY)] * 2
        ranking.offer_usual(state, ranks, steps.end - 1, live, capacity)
