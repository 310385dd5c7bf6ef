"""The first of three backward kernels: P and dS for every entry and head, into the workspace.

It runs on the warps and pipelines of chunks_sm100.py. A warp's lower lanes hold its heads' queries
and its upper lanes their output gradients, so one product with M = 128 gives a thread S and dP.
"""

from cutlass import Boolean, Int32, Int64, cute

from ..hardware import fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES
from . import d_scores
from .chunks_sm100 import PANEL, ChunkKernel, Shared
from .params import CHUNK, VALUE_DIM, Tokens

SCORES = 288  # columns of tensor memory, after the heads


class Kernel(ChunkKernel):
    score_stages = 2

    def head_arrays(self, p: Tokens) -> list[tuple[Int64, int]]:
        return [(p.query, self.head_dim), (p.d_output, VALUE_DIM)]

    def scores_address(self, shared: Shared, chunk: Int32) -> Int32:
        return shared.tensor_memory + SCORES + CHUNK * shared.scores.stage(chunk)

    @cute.jit
    def issue(self, shared: Shared, number: Int32, turn: Int32, chunks: Int32) -> Int32:
        tmem.await_consumer(shared.heads, number + 1)
        count, last = Int32(0), Boolean(False)
        while ~last:
            tmem.await_copies(shared.feed.pipeline, turn + count)
            last = shared.feed.read(turn + count)[1]
            tmem.await_consumer(shared.scores, chunks + count)
            keys = self.chunk(shared.feed, turn + count, 0, self.head_dim)
            multiply(
                self.scores_address(shared, chunks + count),
                shared.tensor_memory,
                keys,
                LANES,
                False,
            )
            tmem.commit(shared.feed.pipeline.empty(turn + count))
            tmem.commit(shared.scores.full(chunks + count))
            count += 1
        return count

    def panel_address(self, shared: Shared, operand: int, panel: Int32 | int) -> Int32:
        return tmem.warp_tile_address(shared.tensor_memory, 16 * operand) + panel * (PANEL // 2)

    def hold_operands(self, shared: Shared, turn: Int32, first_row: Int32) -> None:
        """Zeros fill the output gradients up to the queries' width."""
        self.hold_heads(shared, turn - 4, first_row, 0, self.head_dim)
        self.hold_heads(shared, turn - 2, first_row, 1, VALUE_DIM)
        for panel in range(VALUE_DIM // PANEL, self.head_dim // PANEL):
            tmem.store_operand(self.panel_address(shared, 1, panel), [Int32(0)] * (PANEL // 4))
        tmem.await_stores()
        tmem.hand_over(shared.heads)

    @cute.jit
    def consume(
        self, p: Tokens, shared: Shared, index: Int32, first_row: Int32, turn: Int32, chunks: Int32
    ) -> Int32:
        statistics = d_scores.read_statistics(p, index, first_row, self.dtype)
        self.hold_operands(shared, turn, first_row)
        start, count, entry = d_scores.address(p, index, Int32(0), first_row), Int32(0), Int32(0)
        while entry >= 0:
            target = d_scores.after(start, entry)
            counted, entry = self.receive_words(shared.feed, turn + count)
            at = self.scores_address(shared, chunks + count)
            tmem.await_mma_warp(shared.scores, chunks + count)
            scores, d_weights = tmem.load([at, tmem.warp_tile_address(at, 16)], CHUNK)
            tmem.hand_over(shared.scores, chunks + count)
            d_scores.recompute_weights(p, scores, counted, statistics)
            weights = ptx.unpack(self.dtype, fragments.round_weights(scores, self.dtype))
            d_scores.write_weights(target, scores, statistics, self.dtype)
            d_scores.write_d_scores(p, target, weights, d_weights, statistics, self.dtype)
            count += 1
        return count
