"""The kernel of pipelined.py on wgmma. While two consumers multiply, the third sums its heads."""

from cutlass import Constexpr, Float32, Int32, const_expr, cute

from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.shared_layout import SharedLayout
from ..variant import Variant
from .params import COLUMNS, ScoreTokens
from .pipelined import CONSUMER_REGISTERS, PRODUCER, PRODUCER_REGISTERS, PipelinedKernel, Run, Steps
from .scoring import OWN, read_scales


class Kernel(PipelinedKernel):
    starts_early = True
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

    @cute.jit
    def score_run(
        self, p: ScoreTokens, steps: Steps, warp: Int32, state: None, run: Run, heads: Constexpr
    ) -> None:
        """A product runs while the last step's ranks are written, and the next one's keys awaited.

        Dequantized keys come too late for that, and need no fence.
        """
        first_row, turn = 16 * (warp & 3), run.turn
        sums, scales = [Float32(0)] * (2 * OWN // heads), [Int32(0)] * 2
        queries, key = Int32(0), Int32(0)  # of the sums that are yet to be written
        if const_expr(not self.dequantizes):
            _await_copies(steps, turn)
        while turn < run.end_turn:
            if const_expr(self.dequantizes):
                steps.pipeline.wait_full(turn)
            products, following = fragments.accumulator(COLUMNS), turn + run.stride
            wgmma.start(products, *self.operands(steps, turn, warp))
            if const_expr(not self.dequantizes):
                _await_copies(steps, ptx.select(following < run.end_turn, following, turn))
            run.writer._replace(queries=queries).write(p, sums, key, scales)
            scales = read_scales(self.scale_words(steps, turn), first_row)
            queries, key = run.writer.queries, run.key + turn * self.step_keys + first_row
            wgmma.wait()
            steps.pipeline.release(turn)
            sums, turn = run.writer.sum_heads(products, heads, self.narrow), following
        run.writer.write(p, sums, key, scales)


def _await_copies(steps: Steps, turn: Int32) -> None:
    steps.pipeline.wait_full(turn)
    ptx.fence_async_proxy()
