"""score_tokens on mma.sync, with 16-bit products. The grid is persistent.

The CTA is one consumer. Each of its eight warps copies its own 16 keys of a step, a step ahead.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..hardware import cta, fragments, gather, mma, ptx
from ..variant import Variant
from . import scoring
from .params import COLUMNS, ScoreTokens
from .scoring import ScoringKernel, Span, Writer

WARPS = 8
STEP_KEYS = 16 * WARPS


class Kernel(ScoringKernel):
    threads = 32 * WARPS

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.query_bytes = COLUMNS * self.row_bytes  # the two stages of keys follow
        self.scales_at = self.query_bytes + 2 * STEP_KEYS * self.row_bytes
        self.shared_bytes = self.scales_at + 2 * 4 * STEP_KEYS

    def copy_rows(self, array: Int64, sources: Int32, row_bytes: int, tile: Int32) -> None:
        place = mma.place(self.head_dim)
        gather.gather_rows([array], sources, 16, row_bytes // 2, lambda *at: tile + place(*at))

    def place(self, tile: Int32, row: Int32, vector: int) -> Int32:
        return tile + mma.place(self.head_dim)(row, Int32(vector))

    def stage(self, base: Int32, key: Int32) -> tuple[Int32, Int32]:
        """Where the warp tile that begins with `key` lies, and its scales."""
        row = key & 2 * STEP_KEYS - 1
        return base + self.query_bytes + row * self.row_bytes, base + self.scales_at + 4 * row

    @cute.jit
    def run(self, p: ScoreTokens) -> None:
        base, first_row = cta.allocate_bytes(self.shared_bytes, 128), 16 * cta.warp_number()
        p, span = self.at_first_key(p), scoring.first_span(p)
        while span.exists(p):
            cute.arch.sync_threads()
            writer = self.hold_queries(p, span, base, first_row)
            for i in range_constexpr(len(scoring.HEAD_COUNTS)):  # each has its own loop
                if cutlass.min(p.head_shift, 5) == i + 2:
                    self.walk(p, span, base, first_row, writer, scoring.HEAD_COUNTS[i])
            span = scoring.next_span(p, span)

    def hold_queries(self, p: ScoreTokens, span: Span, base: Int32, first_row: Int32) -> Writer:
        self.copy_queries(p, span, span.begin, first_row, base + first_row * self.row_bytes)
        self.request(p, span, base, span.first_key + first_row)
        writer, thread = self.make_writer(p, span, span.begin), ptx.fresh("tid.x")
        self.finish_queries(p, base, self.query_bytes, thread, self.threads, cute.arch.sync_threads)
        return writer

    def request(self, p: ScoreTokens, span: Span, base: Int32, key: Int32) -> None:
        tile, words = self.stage(base, key)
        self.copy_keys(p, self.find_keys(p, span, key), tile, words)
        cute.arch.cp_async_commit_group()

    @cute.jit
    def walk(
        self,
        p: ScoreTokens,
        span: Span,
        base: Int32,
        first_row: Int32,
        writer: Writer,
        heads: Constexpr,
    ) -> None:
        for key in cutlass.range(span.first_key + first_row, span.end_key, STEP_KEYS, unroll=1):
            self.request(p, span, base, key + STEP_KEYS)
            tile, words = self.stage(base, key)
            cute.arch.cp_async_wait_group(1)
            if const_expr(self.dequantizes):
                self.dequantize_keys(mma.place(self.head_dim), tile)
            cute.arch.sync_warp()
            products, scales = fragments.accumulator(COLUMNS), scoring.read_scales(words, Int32(0))
            keys, queries = [mma.Tile(at, self.head_dim, self.dtype) for at in (tile, base)]
            mma.tile_times_transposed(products, keys, queries, self.head_dim)
            cute.arch.sync_warp()
            writer.write(p, writer.sum_heads(products, heads, False), key, scales)
        cute.arch.cp_async_wait_group(0)
