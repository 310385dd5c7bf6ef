"""The kernel of pipelined.py on tcgen05. A consumer's first warp issues its products.

Each consumer has one accumulator, and a handoff that is full after its product and empty once it is
in registers.
"""

import cutlass
from cutlass import Constexpr, Int32, cute

from ..cache.block_scales import SCALE_COLUMNS, SPARE_VECTOR, hold_scales
from ..hardware import cta, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_as_warp
from ..hardware.shared_layout import SharedLayout
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES, WARP_TILES
from ..variant import Variant
from .params import COLUMNS, CONSUMERS, ScoreTokens
from .pipelined import (
    CONSUMER_REGISTERS,
    PRODUCER,
    PRODUCER_REGISTERS,
    PipelinedKernel,
    Run,
    Steps,
)
from .scoring import Span, Writer, is_negative, read_scales


def _scales(steps: Steps, tile: Int32) -> Int32:
    """In tensor memory, after the accumulators: NVFP4's for each consumer, then for each stage."""
    return steps.tensor_memory + CONSUMERS * COLUMNS + SCALE_COLUMNS * tile


class Kernel(PipelinedKernel):
    step_keys = LANES

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.layout = SharedLayout(self.data_bytes, [self.stages, CONSUMERS])
        self.shared_bytes = self.layout.size

    @cute.jit
    def run(self, p: ScoreTokens) -> None:
        warp = cta.warp_number()
        base, (pipeline, handoffs), allocation = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            self.initialize(p, pipeline)
            handoffs.initialize(WARPGROUP)
        address = tmem.allocate(allocation, warp, PRODUCER)
        if warp < PRODUCER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.consume(p, Steps(pipeline, base, address), warp, handoffs)
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.produce(p, Steps(pipeline, base, address), warp & 3)
            tmem.sync_threads()
            if warp == PRODUCER:
                tmem.free(allocation[0])

    def finish_step(self, steps: Steps, turn: Int32, warp: Int32) -> None:
        if not self.is_scaled:
            return super().finish_step(steps, turn, warp)
        cta.sync_warpgroup(CONSUMERS)
        held = _scales(steps, CONSUMERS + steps.pipeline.stage(turn))
        hold_scales(self.key_tile(steps, turn), SPARE_VECTOR, held, warp)
        return steps.pipeline.publish(turn)

    def hold_queries(self, p: ScoreTokens, steps: Steps, span: Span, warp: Int32) -> Writer:
        writer = super().hold_queries(p, steps, span, warp)
        if self.is_scaled:
            held = _scales(steps, warp >> 2)
            hold_scales(self.query_tile(steps, warp), SPARE_VECTOR, held, warp, is_negative(p))
            cta.sync_warpgroup(warp >> 2)
        return writer

    @cute.jit
    def issue(self, steps: Steps, warp: Int32, handoffs: Pipeline, turn: Int32, own: Int32) -> None:
        if warp & 3 == 0:
            tmem.await_consumer(handoffs, own)
            ptx.fence_async_proxy()
            keys, queries = self.operands(steps, turn, warp)
            tiles = CONSUMERS + steps.pipeline.stage(turn), warp >> 2
            scales = [_scales(steps, tile) for tile in tiles][: 2 * self.is_scaled]
            sums = steps.tensor_memory + COLUMNS * (warp >> 2)
            multiply(sums, keys, queries, LANES, False, scales)
            tmem.commit(handoffs.full(own))

    @cute.jit
    def score_run(
        self,
        p: ScoreTokens,
        steps: Steps,
        warp: Int32,
        handoffs: Pipeline,
        run: Run,
        heads: Constexpr,
    ) -> None:
        turn, own = run.turn, CONSUMERS * run.own_turn + (warp >> 2)
        rows = [32 * (warp & 3) + 16 * i for i in WARP_TILES]
        while turn < run.end_turn:
            steps.pipeline.wait_full(turn)
            self.issue(steps, warp, handoffs, turn, own)
            scales = [read_scales(self.scale_words(steps, turn), first) for first in rows]
            tmem.await_mma_warp(handoffs, own)
            steps.pipeline.release(turn)
            for i in cutlass.range(len(rows), unroll=1):
                row = rows[0] + 16 * i
                address = tmem.warp_tile_address(steps.tensor_memory + COLUMNS * (warp >> 2), row)
                [products] = tmem.load([address], COLUMNS)
                tmem.fence_before_sync()
                arrive_as_warp(handoffs.empty(own), condition=i == 1)
                sums = run.writer.sum_heads(products, heads, self.narrow)
                chosen = [ptx.select(i == 0, *pair) for pair in zip(*scales, strict=True)]
                run.writer.write(p, sums, run.key + turn * self.step_keys + row, chosen)
            turn, own = turn + run.stride, own + CONSUMERS
