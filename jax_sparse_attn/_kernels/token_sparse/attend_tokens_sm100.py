"""Token-sparse attention. The grid is persistent, and a work item's heads are one M = 64 product.

Such a product fills 16 lanes of each warp's 32, so the two halves of the value channels lie in the
same 256 columns of tensor memory, 16 lanes apart. Two chunks of scores follow them.

    warps 0-3    softmax warps. They also rescale `acc_o`, and write it at a work item's end.
    warp 4       the MMA warp, with Q @ KV.T a chunk ahead of P @ V. It owns the tensor memory.
    warps 8-11   producer warps (producer.py)

    pipeline          guards                    full after     empty after
    feed              a chunk                   the gather     its P @ V
    query_pipeline    the work item's queries   the gather     the work item's last Q @ KV.T
    score_pipeline    a chunk's scores          Q @ KV.T       the softmax has read them
    weight_pipeline   P, and `acc_o`            the softmax    P @ V

The next work item's queries load, and its first scores are computed, while this one is written.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline, arrive_after_copies, copy_arrivals, make_pipeline
from ..hardware.swizzle import store_warp_tile, swizzled_tile, transposed
from ..hardware.tcgen05 import multiply
from ..variant import Variant
from . import producer, token_softmax
from .params import CHUNK, HEADS, VALUE_DIM, Tokens
from .producer import Feed, TokenKernel

STAGES, SCORE_STAGES = 4, 2
SOFTMAX_WARPS = WARPGROUP
MMA_WARP, GATHERER = SOFTMAX_WARPS, 2 * WARPGROUP  # a warp, and the first of four
HALF = VALUE_DIM // 2  # columns of accumulators
PART = 64  # columns of them in registers at a time


class Shared(NamedTuple):
    feed: Feed
    query_pipeline: Pipeline
    score_pipeline: Pipeline
    weight_pipeline: Pipeline
    query: Int32
    weights: Int32


class Kernel(TokenKernel):
    threads = 384

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size = (STAGES + 2) * self.stage_bytes + 128 * HEADS

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            words: cute.struct.MemRange[Int64, STAGES]
            barriers: cute.struct.MemRange[Int64, 2 * (STAGES + SCORE_STAGES + 2)]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        storage = SmemAllocator().allocate(self.storage)
        tiles, barriers = storage.tiles.data_ptr().toint(), storage.barriers.data_ptr()
        allocation = storage.tensor_memory.get_tensor(cute.make_layout(1))
        shared = Shared(
            Feed(make_pipeline(barriers + 4, STAGES), tiles, storage.words.data_ptr().toint()),
            make_pipeline(barriers, 1),
            make_pipeline(barriers + 4 + 2 * STAGES, SCORE_STAGES),
            make_pipeline(barriers + 2, 1),
            tiles + STAGES * self.stage_bytes,
            tiles + (STAGES + 2) * self.stage_bytes,
        )
        if cute.arch.thread_idx()[0] == 0:
            shared.feed.pipeline.initialize(BULK, producer.GATHERERS)
            shared.query_pipeline.initialize(BULK, copy_arrivals(WARPGROUP))
            shared.score_pipeline.initialize(SOFTMAX_WARPS, BULK)
            shared.weight_pipeline.initialize(BULK, SOFTMAX_WARPS)
        base = tmem.allocate(allocation, warp, MMA_WARP)

        if warp < MMA_WARP:
            address = tmem.warp_tile_address(base, 32 * warp)
            self.attend(producer.rescaled(p), shared, address, 16 * warp)
        elif warp == MMA_WARP:
            self.issue(p, shared, base)
        elif warp >= GATHERER:
            self.gather(p, shared)
        tmem.sync_threads()
        if warp == MMA_WARP:
            tmem.free(base)

    @cute.jit
    def gather(self, p: Tokens, shared: Shared) -> None:
        turn, number, (first, end, stride) = Int32(0), Int32(0), producer.work_item_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            work_item = producer.locate_work_item(p, index)
            producer.prefetch_list(p, work_item)
            shared.query_pipeline.wait_empty(number)
            self.copy_heads(p, work_item, p.query, self.head_dim, 0, shared.query, HEADS)
            arrive_after_copies(shared.query_pipeline.full(0))
            turn = self.gather_chunks(p, shared.feed, turn, work_item)
            number += 1
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()

    @cute.jit
    def issue_scores(self, shared: Shared, base: Int32, turn: Int32) -> Boolean:
        """Return whether the chunk is its work item's last."""
        shared.feed.pipeline.wait_full(turn)
        last = shared.feed.read(turn)[1]
        shared.score_pipeline.wait_empty(turn)
        ptx.fence_async_proxy()
        tmem.fence_after_sync()
        scores = base + HALF + CHUNK * shared.score_pipeline.stage(turn)
        for first in cutlass.range(0, self.head_dim, 64, unroll=1):
            query = swizzled_tile(self.dtype, shared.query + 2 * HEADS * first, HEADS, 64)
            multiply(scores, query, self.chunk(shared.feed, turn, first, 64), HEADS, first > 0)
        tmem.commit(shared.score_pipeline.full(turn))
        if last:
            tmem.commit(shared.query_pipeline.empty(0))
        return last

    @cute.jit
    def issue(self, p: Tokens, shared: Shared, base: Int32) -> None:
        turn, number, (first, end, stride) = Int32(0), Int32(0), producer.work_item_range(p)
        weights = swizzled_tile(self.dtype, shared.weights, HEADS, CHUNK)
        for _ in cutlass.range(first, end, stride, unroll=1):
            shared.query_pipeline.wait_full(number)
            first_turn, last, done = turn, self.issue_scores(shared, base, turn), Boolean(False)
            while ~done:
                done = last
                if ~done:
                    last = self.issue_scores(shared, base, turn + 1)
                tmem.await_mma_warp(shared.weight_pipeline, turn)
                for i in range_constexpr(2):
                    values = transposed(self.chunk(shared.feed, turn, i * HALF, HALF))
                    multiply(
                        tmem.warp_tile_address(base, 16 * i),
                        weights,
                        values,
                        HEADS,
                        turn > first_turn,
                    )
                tmem.commit(shared.feed.pipeline.empty(turn))
                tmem.commit(shared.weight_pipeline.empty(0))
                turn += 1
            number += 1

    @cute.jit
    def attend(self, p: Tokens, shared: Shared, address: Int32, first_row: Int32) -> None:
        turn, (first, end, stride) = Int32(0), producer.work_item_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            rows, last = token_softmax.empty_token_rows(), Boolean(False)
            while ~last:
                shared.feed.pipeline.wait_full(turn)
                counted, last = shared.feed.read(turn)
                tmem.await_mma_warp(shared.score_pipeline, turn)
                [scores] = tmem.load(
                    [address + HALF + CHUNK * shared.score_pipeline.stage(turn)], CHUNK
                )
                tmem.fence_before_sync()
                shared.score_pipeline.release(turn)
                factors = rows.step(p, scores, counted)
                tmem.await_consumer(shared.weight_pipeline, turn)
                if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
                    for channel in cutlass.range(0, VALUE_DIM, PART, unroll=1):
                        tmem.rescale(_acc_o(address, channel), PART, factors)
                    tmem.await_stores()
                store_warp_tile(
                    shared.weights, first_row, fragments.round_weights(scores, self.dtype)
                )
                ptx.fence_async_proxy()
                tmem.fence_before_sync()
                shared.weight_pipeline.publish(0)
                turn += 1
            work_item = producer.locate_work_item(p, index)
            final = rows.finish(p, work_item, first_row)
            tmem.await_consumer(shared.weight_pipeline, turn)
            for channel in cutlass.range(0, VALUE_DIM, PART, unroll=1):
                [acc_o] = tmem.load([_acc_o(address, channel)], PART)
                target = p.output + 2 * channel, VALUE_DIM
                token_softmax.store_channels(
                    p, work_item, first_row, acc_o, final, target, self.dtype
                )


def _acc_o(address: Int32, channel: Int32) -> Int32:
    half, column = ptx.divide(channel, HALF)
    return tmem.warp_tile_address(address, 16 * half) + column
