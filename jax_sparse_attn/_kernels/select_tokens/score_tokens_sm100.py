"""The kernel of pipelined.py on tcgen05. A consumer's first warp issues its products.

Each consumer has one accumulator, and a handoff that is full after its product and empty once it is
in registers.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from ..hardware import cta, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_as_warp
from ..hardware.shared_layout import SharedLayout
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES, WARP_TILES
from ..variant import Variant
from .params import COLUMNS, CONSUMERS, ScoreTokens
from .pipelined import CONSUMER_REGISTERS, PRODUCER, PRODUCER_REGISTERS, PipelinedKernel, Run, Steps
from .scoring import read_scales


class Accumulators(NamedTuple):
    address: Int32
    handoffs: Pipeline  # a stage for each consumer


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
            self.consume(p, Steps(pipeline, base), warp, Accumulators(address, handoffs))
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.produce(p, Steps(pipeline, base), warp & 3)
            tmem.sync_threads()
            if warp == PRODUCER:
                tmem.free(allocation[0])

    @cute.jit
    def issue(
        self, steps: Steps, warp: Int32, state: Accumulators, turn: Int32, own: Int32
    ) -> None:
        if warp & 3 == 0:
            tmem.await_consumer(state.handoffs, own)
            ptx.fence_async_proxy()
            keys, queries = self.operands(steps, turn, warp)
            multiply(state.address + COLUMNS * (warp >> 2), keys, queries, LANES, False)
            tmem.commit(state.handoffs.full(own))

    @cute.jit
    def score_run(
        self,
        p: ScoreTokens,
        steps: Steps,
        warp: Int32,
        state: Accumulators,
        run: Run,
        heads: Constexpr,
    ) -> None:
        turn, own = run.turn, CONSUMERS * run.own_turn + (warp >> 2)
        rows = [32 * (warp & 3) + 16 * i for i in WARP_TILES]
        while turn < run.end_turn:
            steps.pipeline.wait_full(turn)
            self.issue(steps, warp, state, turn, own)
            scales = [read_scales(self.scale_words(steps, turn), first) for first in rows]
            tmem.await_mma_warp(state.handoffs, own)
            steps.pipeline.release(turn)
            for i in cutlass.range(len(rows), unroll=1):
                row = rows[0] + 16 * i
                address = tmem.warp_tile_address(state.address + COLUMNS * (warp >> 2), row)
                [products] = tmem.load([address], COLUMNS)
                tmem.fence_before_sync()
                arrive_as_warp(state.handoffs.empty(own), condition=i == 1)
                sums = run.writer.sum_heads(products, heads, self.narrow)
                chosen = [ptx.select(i == 0, *pair) for pair in zip(*scales, strict=True)]
                run.writer.write(p, sums, run.key + turn * self.step_keys + row, chosen)
            turn, own = turn + run.stride, own + CONSUMERS
