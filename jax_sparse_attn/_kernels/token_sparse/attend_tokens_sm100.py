"""Token-sparse attention. The grid is persistent, and a job's 64 heads are one M = 64 product.

Such a product fills 16 lanes of each warp's 32, so the two halves of the value channels lie in the
same 256 columns of tensor memory, 16 lanes apart. Two chunks of scores follow them.

    warps 0-3    the softmax; they also rescale the sums, and write them at a job's end
    warp 4       issues the products, Q @ KV.T a chunk ahead of P @ V, and owns the tensor memory
    warps 8-11   gather (producer.py)

    ring          guards                 full after      empty after
    feed          a chunk                the gather      its P @ V
    query_ring    the job's queries      the gather      the job's last Q @ KV.T
    score_ring    a chunk's scores       Q @ KV.T        the softmax has read them
    weight_ring   P, and the sums        the softmax     P @ V

The next job's queries load, and its first scores are computed, while this job's sums are written.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.pipeline import Ring, arrive_after_copies, make_ring
from ..hardware.swizzle import store_strip, swizzled_tile, transposed
from ..hardware.tcgen05 import multiply
from ..variant import Variant
from . import producer, token_softmax
from .params import CHUNK, HEADS, VALUE_DIM, Tokens
from .producer import Feed, TokenKernel

SLOTS, SCORE_SLOTS = 4, 2
ISSUER, GATHERER = 4, 8  # warps
HALF = VALUE_DIM // 2  # columns of sums
PART = 64  # columns of them in registers at a time


class Shared(NamedTuple):
    feed: Feed
    query_ring: Ring
    score_ring: Ring
    weight_ring: Ring
    query: Int32
    weights: Int32


class Kernel(TokenKernel):
    threads = 384

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size = (SLOTS + 2) * self.slot_bytes + 128 * HEADS

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            words: cute.struct.MemRange[Int64, SLOTS]
            barriers: cute.struct.MemRange[Int64, 2 * (SLOTS + SCORE_SLOTS + 2)]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        storage = SmemAllocator().allocate(self.storage)
        tiles, barriers = storage.tiles.data_ptr().toint(), storage.barriers.data_ptr()
        allocation = storage.tensor_memory.get_tensor(cute.make_layout(1))
        shared = Shared(
            Feed(make_ring(barriers + 4, SLOTS), tiles, storage.words.data_ptr().toint()),
            make_ring(barriers, 1),
            make_ring(barriers + 4 + 2 * SLOTS, SCORE_SLOTS),
            make_ring(barriers + 2, 1),
            tiles + SLOTS * self.slot_bytes,
            tiles + (SLOTS + 2) * self.slot_bytes,
        )
        if cute.arch.thread_idx()[0] == 0:
            shared.feed.ring.initialize(1, producer.GATHERERS)
            shared.query_ring.initialize(1, 128)
            shared.score_ring.initialize(4, 1)
            shared.weight_ring.initialize(1, 4)
        base = tmem.allocate(allocation, warp, ISSUER)

        if warp < ISSUER:
            address = tmem.strip_address(base, 32 * warp)
            self.attend(producer.rescaled(p), shared, address, 16 * warp)
        elif warp == ISSUER:
            self.issue(p, shared, base)
        elif warp >= GATHERER:
            self.gather(p, shared)
        tmem.sync_threads()
        if warp == ISSUER:
            tmem.free(base)

    @cute.jit
    def gather(self, p: Tokens, shared: Shared) -> None:
        turn, number, (first, end, stride) = Int32(0), Int32(0), producer.job_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            job = producer.locate_job(p, index)
            shared.query_ring.wait_empty(number)
            self.copy_heads(p, job, p.query, self.head_dim, 0, shared.query, HEADS)
            arrive_after_copies(shared.query_ring.full(0))
            turn = self.gather_chunks(p, shared.feed, turn, job)
            number += 1
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()

    @cute.jit
    def issue_scores(self, shared: Shared, base: Int32, turn: Int32) -> Boolean:
        """Return whether the chunk is its job's last."""
        shared.feed.ring.wait_full(turn)
        last = shared.feed.read(turn)[1]
        shared.score_ring.wait_empty(turn)
        ptx.fence_async_proxy()
        tmem.fence_after_sync()
        scores = base + HALF + CHUNK * shared.score_ring.slot(turn)
        for first in cutlass.range(0, self.head_dim, 64, unroll=1):
            query = swizzled_tile(self.dtype, shared.query + 2 * HEADS * first, HEADS, 64)
            multiply(scores, query, self.chunk(shared.feed, turn, first, 64), HEADS, first > 0)
        tmem.commit(shared.score_ring.full(turn))
        if last:
            tmem.commit(shared.query_ring.empty(0))
        return last

    @cute.jit
    def issue(self, p: Tokens, shared: Shared, base: Int32) -> None:
        turn, number, (first, end, stride) = Int32(0), Int32(0), producer.job_range(p)
        weights = swizzled_tile(self.dtype, shared.weights, HEADS, CHUNK)
        for _ in cutlass.range(first, end, stride, unroll=1):
            shared.query_ring.wait_full(number)
            first_turn, last, done = turn, self.issue_scores(shared, base, turn), Boolean(False)
            while ~done:
                done = last
                if ~done:
                    last = self.issue_scores(shared, base, turn + 1)
                tmem.await_issuer(shared.weight_ring, turn)
                for i in range_constexpr(2):
                    values = transposed(self.chunk(shared.feed, turn, i * HALF, HALF))
                    multiply(
                        tmem.strip_address(base, 16 * i), weights, values, HEADS, turn > first_turn
                    )
                tmem.commit(shared.feed.ring.empty(turn))
                tmem.commit(shared.weight_ring.empty(0))
                turn += 1
            number += 1

    @cute.jit
    def attend(self, p: Tokens, shared: Shared, address: Int32, first_row: Int32) -> None:
        turn, (first, end, stride) = Int32(0), producer.job_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            rows, last = token_softmax.empty_token_rows(), Boolean(False)
            while ~last:
                shared.feed.ring.wait_full(turn)
                counted, last = shared.feed.read(turn)
                tmem.await_issuer(shared.score_ring, turn)
                [scores] = tmem.load([address + HALF + CHUNK * shared.score_ring.slot(turn)], CHUNK)
                tmem.fence_before_sync()
                shared.score_ring.release(turn)
                factors = rows.step(p, scores, counted)
                tmem.await_crew(shared.weight_ring, turn)
                if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
                    for channel in cutlass.range(0, VALUE_DIM, PART, unroll=1):
                        tmem.rescale(_sums(address, channel), PART, factors)
                    tmem.await_stores()
                store_strip(shared.weights, first_row, fragments.round_weights(scores, self.dtype))
                ptx.fence_async_proxy()
                tmem.fence_before_sync()
                shared.weight_ring.publish(0)
                turn += 1
            job = producer.locate_job(p, index)
            final = rows.finish(p, job, first_row)
            tmem.await_crew(shared.weight_ring, turn)
            for channel in cutlass.range(0, VALUE_DIM, PART, unroll=1):
                [sums] = tmem.load([_sums(address, channel)], PART)
                target = p.output + 2 * channel, VALUE_DIM
                token_softmax.store_channels(p, job, first_row, sums, final, target, self.dtype)


def _sums(address: Int32, channel: Int32) -> Int32:
    half, column = ptx.divide(channel, HALF)
    return tmem.strip_address(address, 16 * half) + column
