"""The kernel of pipelined.py on wgmma. While two consumers multiply, the third sums its heads."""

from typing import Any

from cutlass import Int32, cute

from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.shared_layout import SharedLayout
from ..variant import Variant
from .params import COLUMNS, ScoreTokens
from .pipelined import CONSUMER_REGISTERS, PRODUCER, PRODUCER_REGISTERS, PipelinedKernel, Steps
from .scoring import read_scales


class Kernel(PipelinedKernel):
    step_keys = 64

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.layout = SharedLayout(self.data_bytes, [self.stages])
        self.shared_bytes = self.layout.size

    @cute.jit
    def run(self, p: ScoreTokens) -> None:
        warp = cta.warp_number()
        base, (pipeline,), _ = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            self.initialize(p, pipeline)
        cta.publish_barriers()
        if warp < PRODUCER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.consume(p, Steps(pipeline, base), warp, None)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.produce(p, Steps(pipeline, base), warp & 3)
            ptx.asm("cp.async.wait_all;")

    def score_step(
        self, steps: Steps, warp: Int32, state: None, turns: tuple[Int32, Int32], write: Any
    ) -> None:
        turn, first_row, products = turns[0], 16 * (warp & 3), fragments.accumulator(COLUMNS)
        steps.pipeline.wait_full(turn)
        ptx.fence_async_proxy()
        wgmma.start(products, *self.operands(steps, turn, warp))
        scales = read_scales(self.scale_words(steps, turn), first_row)
        wgmma.wait()
        steps.pipeline.release(turn)
        write(products, first_row, scales)
