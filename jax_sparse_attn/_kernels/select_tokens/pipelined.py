"""score_tokens where tensor cores read shared memory. The grid is persistent.

    warps 0-11    three consumers, each with its own 128 columns. They share each step's keys, so L2
                  serves a third as many. With few queries they take turns instead.
    warps 12-15   copy keys and their scales with cp.async. For 16-bit queries they also dequantize
                  them, some steps later; for NVFP4 queries they move the keys' block scales then.

One pipeline guards the steps. Each warp finds the spans itself. A family supplies `score_run`.
"""

import functools
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..hardware import gather, ptx
from ..hardware.cta import WARPGROUP, sync_warpgroup
from ..hardware.pipeline import Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.swizzle import chunk_offset, swizzled_tile
from ..variant import Variant
from . import scoring
from .params import COLUMNS, CONSUMERS, ScoreTokens
from .scoring import ScoringKernel, Span, Writer

PRODUCER = WARPGROUP * CONSUMERS  # the first such warp
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 152, 56  # 128 each at launch
TILE_BYTES = 216 * 1024


class Steps(NamedTuple):
    pipeline: Pipeline
    base: Int32  # of shared memory: the stages, the consumers' queries, and the stages' scales
    tensor_memory: Any = None  # its address, on SM100


class Run(NamedTuple):
    """A consumer's steps of one span."""

    turn: Int32  # the CTA's steps before the first
    end_turn: Int32
    stride: Int32
    own_turn: Int32  # the consumer's steps before the first
    key: Int32  # of the CTA's step 0, were it in this span
    writer: Writer


class PipelinedKernel(ScoringKernel):
    threads = 128 * (CONSUMERS + 1)
    step_keys: int

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        width, self.lags = max(self.row_bytes, 128), self.dequantizes or self.is_scaled
        self.stage_bytes, self.query_bytes = self.step_keys * width, COLUMNS * width
        room = (TILE_BYTES - CONSUMERS * self.query_bytes) // self.stage_bytes
        self.stages = room - room % CONSUMERS  # so that a stage keeps its consumer, taking turns
        self.queries_at = self.stages * self.stage_bytes
        self.scales_at = self.queries_at + CONSUMERS * self.query_bytes
        self.data_bytes = self.scales_at + 4 * self.step_keys * self.stages

    def initialize(self, p: ScoreTokens, pipeline: Pipeline) -> None:
        readers = WARPGROUP * ptx.select(p.takes_turns != 0, 1, Int32(CONSUMERS))
        copies = 0 if self.lags else copy_arrivals(WARPGROUP)
        pipeline.initialize(readers, copies + WARPGROUP)

    def key_tile(self, steps: Steps, turn: Int32) -> Int32:
        return steps.base + steps.pipeline.stage(turn) * self.stage_bytes

    def scale_words(self, steps: Steps, turn: Int32) -> Int32:
        return steps.base + self.scales_at + steps.pipeline.stage(turn) * 4 * self.step_keys

    def query_tile(self, steps: Steps, warp: Int32) -> Int32:
        return steps.base + self.queries_at + (warp >> 2) * self.query_bytes

    def operands(self, steps: Steps, turn: Int32, warp: Int32) -> list[cute.Tensor]:
        tiles = (
            (self.key_tile(steps, turn), self.step_keys),
            (self.query_tile(steps, warp), COLUMNS),
        )
        return [swizzled_tile(self.dtype, *tile, self.head_dim) for tile in tiles]

    def score_run(
        self, p: ScoreTokens, steps: Steps, warp: Int32, state: Any, run: Run, heads: int
    ) -> None:
        """Write the ranks of this warp's keys, and release the steps."""
        raise NotImplementedError

    @cute.jit
    def produce(self, p: ScoreTokens, steps: Steps, warp: Int32) -> None:
        p = self.at_first_key(p)
        turn, span, lag = Int32(0), scoring.first_span(p), self.stages // 2
        while span.exists(p):
            sources = [] if const_expr(self.lags) else self.find_step(p, span, span.first_key, warp)
            for key in cutlass.range(span.first_key, span.end_key, self.step_keys, unroll=1):
                steps.pipeline.wait_empty(turn)
                if const_expr(self.lags):  # which leaves no registers to look ahead
                    self.copy_step(p, steps, self.find_step(p, span, key, warp), turn, warp)
                    cute.arch.cp_async_commit_group()
                    if turn >= lag:
                        cute.arch.cp_async_wait_group(lag)
                        self.finish_step(steps, turn - lag, warp)
                else:
                    following = self.find_step(p, span, key + self.step_keys, warp)
                    self.copy_step(p, steps, sources, turn, warp)
                    sources = following
                    arrive_after_copies(steps.pipeline.full(turn))
                    steps.pipeline.publish(turn)
                turn += 1
            span = scoring.next_span(p, span)
        if const_expr(self.lags):
            for late in cutlass.range(cutlass.max(turn - lag, 0), turn, unroll=1):
                cute.arch.cp_async_wait_group(0)
                self.finish_step(steps, late, warp)

    def copy_rows(
        self, array: Int64, sources: Int32, row_bytes: int, tile: tuple[Int32, int]
    ) -> None:
        """`tile` is the warp tile's address, and the rows of its panels."""
        if row_bytes >= 128:
            gather.gather_swizzled(array, sources, row_bytes // 2, *tile)
        else:
            gather.gather_narrow(array, sources, row_bytes // 2, tile[0])

    def place(self, tile: tuple[Int32, int], row: Int32, vector: int) -> Int32:
        return tile[0] + chunk_offset(tile[1], row, Int32(vector))

    def own_rows(self, warp: Int32) -> list[Int32]:
        """The first of each of a producer warp's warp tiles in a step."""
        return [16 * warp + i for i in range(0, self.step_keys, 16 * WARPGROUP)]

    def find_step(self, p: ScoreTokens, span: Span, key: Int32, warp: Int32) -> list[Int32]:
        return [self.find_keys(p, span, key + first) for first in self.own_rows(warp)]

    def copy_step(
        self, p: ScoreTokens, steps: Steps, sources: list[Int32], turn: Int32, warp: Int32
    ) -> None:
        for source, first in zip(sources, self.own_rows(warp), strict=True):
            tile = self.key_tile(steps, turn) + 128 * first, self.step_keys
            self.copy_keys(p, source, tile, self.scale_words(steps, turn) + 4 * first)

    def finish_step(self, steps: Steps, turn: Int32, warp: Int32) -> None:
        place = functools.partial(chunk_offset, self.step_keys)
        for first in self.own_rows(warp):
            self.dequantize_keys(place, self.key_tile(steps, turn) + 128 * first)
        ptx.fence_async_proxy()
        steps.pipeline.publish(turn)

    def hold_queries(self, p: ScoreTokens, steps: Steps, span: Span, warp: Int32) -> Writer:
        tile, sync = self.query_tile(steps, warp), functools.partial(sync_warpgroup, warp >> 2)
        token = span.begin + ptx.select(
            p.takes_turns != 0, 0, COLUMNS * (warp >> 2) >> p.head_shift
        )
        sync()
        for first in (32 * (warp & 3), 32 * (warp & 3) + 16):
            self.copy_queries(p, span, token, first, (tile + 128 * first, COLUMNS))
        writer = self.make_writer(p, span, token)
        self.finish_queries(p, tile, self.query_bytes, ptx.fresh("tid.x") & 127, 128, sync)
        return writer

    @cute.jit
    def consume(self, p: ScoreTokens, steps: Steps, warp: Int32, state: Any) -> None:
        for i in range_constexpr(len(scoring.HEAD_COUNTS)):  # each has its own loop
            if cutlass.min(p.head_shift, 5) == i + 2:
                self.walk(p, steps, warp, state, scoring.HEAD_COUNTS[i])

    @cute.jit
    def walk(self, p: ScoreTokens, steps: Steps, warp: Int32, state: Any, heads: Constexpr) -> None:
        stride = ptx.select(p.takes_turns != 0, CONSUMERS, Int32(1))
        turn, own_turn = ptx.select(p.takes_turns != 0, warp >> 2, 0), Int32(0)
        first_turn, span = Int32(0), scoring.first_span(p)
        while span.exists(p):
            count = (span.end_key - span.first_key - 1 >> self.step_keys.bit_length() - 1) + 1
            end_turn, key = first_turn + count, span.first_key - first_turn * self.step_keys
            if turn < end_turn:
                writer = self.hold_queries(p, steps, span, warp)
                run = Run(turn, end_turn, stride, own_turn, key, writer)
                self.score_run(p, steps, warp, state, run, heads)
                left = end_turn - turn
                taken = ptx.select(stride == 1, left, ptx.divide(left - 1, CONSUMERS)[0] + 1)
                turn, own_turn = turn + taken * stride, own_turn + taken
            first_turn, span = end_turn, scoring.next_span(p, span)
