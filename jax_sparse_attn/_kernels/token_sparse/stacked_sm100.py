"""A kernel of chunks_sm100.py that holds two arrays of heads, in a warp's lower and upper lanes.

One product with M = 128 then takes both against a chunk, at the tensor core's full rate.
"""

from cutlass import Boolean, Int32, cute

from ..hardware import tensor_memory as tmem
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import LANES
from .chunks_sm100 import PANEL, ChunkKernel, Shared
from .params import CHUNK

SCORES = 288  # columns of tensor memory, after the heads


class StackedKernel(ChunkKernel):
    score_stages = 2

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

    def receive_products(self, shared: Shared, chunk: Int32) -> list[cute.Tensor]:
        at = self.scores_address(shared, chunk)
        tmem.await_mma_warp(shared.scores, chunk)
        products = tmem.load([at, tmem.warp_tile_address(at, 16)], CHUNK)
        tmem.hand_over(shared.scores, chunk)
        return products
