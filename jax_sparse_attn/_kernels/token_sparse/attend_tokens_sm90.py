"""Token-sparse attention. The grid is persistent, and a chunk goes through four warpgroups.

    warps 0-3    softmax warps: Q @ KV.T and the softmax. They keep most channels of the queries
                 in registers, which leaves shared memory for one more chunk.
    warps 4-11   output warps: two warpgroups with 256 channels of P @ V each, which they write at a
                 work item's end
    warps 12-15  producer warps (producer.py), which also choose the next work item (claims.py)

    pipeline          guards                     full after    empty after
    feed              heads, or a chunk          the gather    the heads' read, or the chunk's P @ V
    weight_pipeline   a chunk's P, and factors   the softmax   P @ V

The next work item's queries and first chunks pass the softmax warps while the output warps write.
From a 16-bit cache, the softmax warps start the products of two chunks together. Where an even
number of stages fits, those are one product.

With a quantized cache, a list's two groups of heads are a cluster. Each fetches and dequantizes
half of the rows for both.
"""

from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import cluster, cta, fragments, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_as_warp, make_pipeline
from ..hardware.swizzle import (
    chunk_offset,
    half_panel,
    store_half_panel,
    swizzled_tile,
    transposed,
)
from ..variant import Variant
from . import lists, producer, token_softmax, work_items
from .claims import CLAIM_SLOTS, Claims, Turns
from .params import CHUNK, HEADS, VALUE_DIM, Tokens
from .producer import FedKernel, Feed

SOFTMAX_WARPS, OUTPUT_WARPS = WARPGROUP, 2 * WARPGROUP
WEIGHT_STAGES, WEIGHT_BYTES = 4, 2 * HEADS * CHUNK
TAIL = 384  # the first of the queries' channels with a place in shared memory
TILE_BYTES = 224 << 10
PART = 128  # channels in one product; one of 256 needs more registers than a thread starts with
PANEL_BYTES = 128 * HEADS
FACTOR_BYTES = 8 * HEADS  # for each head: before this chunk's product, and for the output
STORE_HINT = ".L1::no_allocate"  # leaves L2 as early as ".cs" does on Hopper, and is faster
# By whether the producer dequantizes: channels of the queries that the softmax warps hold, and the
# registers of those, of the output warps and of the producer.
REGISTERS = {False: (416, 168, 160, 24), True: (384, 144, 160, 48)}


class Shared(NamedTuple):
    feed: Feed
    weight_pipeline: Pipeline
    weights: Int32
    factors: Int32
    query_tail: Int32
    claims: Claims | Turns

    def weight_tile(self, turn: Int32) -> Int32:
        return self.weights + self.weight_pipeline.stage(turn) * WEIGHT_BYTES

    def my_factors(self, turn: Int32, first_row: Int32) -> Int32:
        quad = (first_row >> 1) + (cute.arch.lane_idx() >> 2)
        return self.factors + self.weight_pipeline.stage(turn) * FACTOR_BYTES + 16 * quad


class Kernel(FedKernel):
    threads, is_forward = 512, True

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.held, *self.registers = REGISTERS[self.quantized]
        self.tail = self.head_dim - TAIL
        self.chunks = 1 if self.quantized else 2
        self.starts_early = not self.quantized  # there it slows a batch with pieces by 3%
        panel_bytes = WEIGHT_STAGES * WEIGHT_BYTES + self.tail // 64 * PANEL_BYTES
        self.stages = stages = (TILE_BYTES - panel_bytes) // self.stage_bytes
        self.joined = 1 if stages % self.chunks else self.chunks  # stages in one Q @ KV.T
        self.panel_rows = CHUNK * (stages if self.joined > 1 else 1)
        # The output warps are woken after so many channels of a lap's last product.
        self.handover = self.held if self.joined == self.chunks else 256
        size = stages * self.stage_bytes + panel_bytes

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            factors: cute.struct.MemRange[cutlass.Uint8, WEIGHT_STAGES * FACTOR_BYTES]
            claims: cute.struct.MemRange[Int32, CLAIM_SLOTS]
            words: cute.struct.MemRange[Int64, stages]
            barriers: cute.struct.MemRange[Int64, 2 * (stages + WEIGHT_STAGES)]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp, offset, readers = cta.warp_number(), None, Int32(producer.READERS)
        if const_expr(self.quantized):
            cluster.require(2)
            offset = ptx.select(p.head_groups == 2, cluster.partner_offset(), 0)
            readers *= p.head_groups
        storage = SmemAllocator().allocate(self.storage)
        tiles, barriers = storage.tiles.data_ptr().toint(), storage.barriers.data_ptr()
        weights = tiles + self.stages * self.stage_bytes
        shared = Shared(
            Feed(
                make_pipeline(barriers, self.stages),
                tiles,
                storage.words.data_ptr().toint(),
                offset,
            ),
            make_pipeline(barriers + 2 * self.stages, WEIGHT_STAGES),
            weights,
            storage.factors.data_ptr().toint(),
            weights + WEIGHT_STAGES * WEIGHT_BYTES,
            self.choose_claims(storage.claims.data_ptr().toint()),
        )
        if cute.arch.thread_idx()[0] == 0:
            shared.feed.pipeline.initialize(readers, producer.GATHERERS)
            shared.weight_pipeline.initialize(consumers=OUTPUT_WARPS, producers=SOFTMAX_WARPS)
        cta.publish_barriers()
        if const_expr(self.quantized):
            cluster.sync()

        if warp < SOFTMAX_WARPS:
            cute.arch.setmaxregister_increase(self.registers[0])
            self.score(work_items.rescaled(p), shared, 16 * warp)
        elif warp < SOFTMAX_WARPS + OUTPUT_WARPS:
            cute.arch.setmaxregister_increase(self.registers[1])
            self.add(p, shared, 16 * (warp & 3), ((warp >> 2) - 1) * (VALUE_DIM // 2))
        else:
            cute.arch.setmaxregister_decrease(self.registers[2])
            self.produce(p, shared)

    def choose_claims(self, slots: Int32) -> Claims | Turns:
        return Turns() if self.quantized else Claims(slots)

    @cute.jit
    def produce(self, p: Tokens, shared: Shared) -> None:
        turn, number = Int32(0), Int32(0)
        index, end, _ = self.work_item_range(p)
        while shared.claims.exists(index, end):
            claimed, work_item = shared.claims.claim(p, index), self.locate(p, index)
            lists.prefetch(p, work_item)
            turn = self.gather_heads(p, shared.feed, turn, work_item, p.query, self.head_dim)
            shared.claims.announce(number, claimed)
            turn = self.gather_chunks(p, shared.feed, turn, work_item)
            index = shared.claims.following(index, number, in_producer=True)
            number += 1
        cute.arch.cp_async_wait_group(0)
        for stage in cutlass.range(self.stages * self.quantized, unroll=1):
            shared.feed.pipeline.wait_empty(turn + stage)  # the partner's last arrivals

    def take_queries(self, shared: Shared, turn: Int32, first_row: Int32) -> list[Int32]:
        tile, lane = self.await_heads(shared.feed, turn, first_row), ptx.fresh("laneid")
        for k in range(self.held - TAIL, self.tail, 16):
            words = self.read_heads(tile, first_row, range(TAIL + k, TAIL + k + 1))
            offset = chunk_offset(HEADS, first_row + (lane & 15), k // 8 + (lane >> 4))
            ptx.store_matrices(shared.query_tail + offset, words)
        query = self.read_heads(tile, first_row, range(0, self.held, 16))
        self.release_heads(shared.feed, turn, first_row)
        cta.sync_warpgroup(0)
        return query

    @cute.jit
    def score(self, p: Tokens, shared: Shared, first_row: Int32) -> None:
        turn, sent, number = Int32(0), Int32(0), Int32(0)
        index, end, _ = self.work_item_range(p)
        while shared.claims.exists(index, end):
            query = self.take_queries(shared, turn, first_row)
            rows, last, held = token_softmax.empty_token_rows(), Boolean(False), Boolean(False)
            turn += 2
            while ~last:
                shared.feed.await_chunks(turn, self.chunks)
                words = [shared.feed.read(turn + i) for i in range(self.chunks)]
                scores = self.start_scores(shared, turn, query, sent - 1, held)
                shared.weight_pipeline.wait_empty(sent + self.chunks - 1)
                wgmma.wait()
                for i in range_constexpr(self.chunks):
                    if const_expr(i):
                        shared.weight_pipeline.publish(sent - 1)
                    factors = rows.step(p, scores[i], words[i][0])
                    weights = fragments.round_weights(scores[i], self.dtype)
                    store_half_panel(shared.weight_tile(sent), first_row, weights)
                    ptx.store_shared(shared.my_factors(sent, first_row), factors)
                    turn += 1
                    sent += 1
                last, held = words[-1][1], Boolean(True)
            final = rows.finish(p, self.locate(p, index), first_row)
            ptx.store_shared(shared.my_factors(sent - 1, first_row) + 8, final)
            if const_expr(self.chunks == 1):  # earlier weights have the fence of `await_chunks`
                ptx.fence_async_proxy()
            shared.weight_pipeline.publish(sent - 1)
            index = shared.claims.following(index, number)
            number += 1

    def start_scores(
        self, shared: Shared, turn: Int32, query: list[Int32], previous: Int32, held: Boolean
    ) -> list[cute.Tensor]:
        """The previous weights are held back until here, so that P @ V overlaps the softmax."""
        firsts = range(0, self.chunks, self.joined)
        scores = [fragments.accumulator(CHUNK * self.joined) for _ in firsts]
        tail = swizzled_tile(self.dtype, shared.query_tail, HEADS, self.tail)
        not_held = range(self.held - TAIL, self.tail)
        for i, result in zip(firsts, scores, strict=True):
            keys = partial(self.chunk, shared.feed, turn + i, stages=self.joined)
            wgmma.start(result, query, keys(0, self.head_dim), depth=range(self.handover))
            if i == firsts[-1]:
                arrive_as_warp(shared.weight_pipeline.full(previous), condition=held)
            if rest := range(self.handover, self.held):
                wgmma.start(result, query, keys(0, self.head_dim), True, rest, continues=True)
            wgmma.start(result, tail, keys(TAIL, self.tail), True, not_held, continues=True)
        return [part for result in scores for part in fragments.split(result, CHUNK)]

    @cute.jit
    def add(self, p: Tokens, shared: Shared, first_row: Int32, first_channel: Int32) -> None:
        turn, received, number = Int32(0), Int32(0), Int32(0)
        index, end, _ = self.work_item_range(p)
        while shared.claims.exists(index, end):
            acc_o, last = [fragments.zeros(PART) for _ in range(2)], Boolean(False)
            factors = [Float32(0)] * 4
            turn += 2
            while ~last:
                shared.weight_pipeline.wait_full(received)
                if const_expr(self.chunks > 1):  # for the softmax warps, which have less time
                    ptx.fence_async_proxy()
                factors = ptx.load_shared(shared.my_factors(received, first_row), 4, Float32)
                last = shared.feed.read(turn)[1] & ((turn + 1) & self.chunks - 1 == 0)
                if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
                    for i in range_constexpr(PART):
                        acc_o[i % 2][i // 2] *= factors[i // 4 % 2]
                weights = half_panel(self.dtype, shared.weight_tile(received), HEADS)
                for i in range_constexpr(2):
                    values = self.chunk(shared.feed, turn, first_channel + i * PART, PART)
                    wgmma.start(acc_o[i], weights, transposed(values), accumulate=True)
                wgmma.wait()
                shared.feed.release(turn)
                shared.weight_pipeline.release(received)
                turn += 1
                received += 1
            work_item = self.locate(p, index)
            for i in range_constexpr(2):
                corner, target = (first_row, first_channel + i * PART), (p.output, VALUE_DIM)
                token_softmax.store_channels(
                    p, work_item, corner, acc_o[i], factors[2:], target, self.dtype, STORE_HINT
                )
            index = shared.claims.following(index, number)
            number += 1
