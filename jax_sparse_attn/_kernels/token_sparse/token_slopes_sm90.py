"""The first of three backward kernels: P and dS for every entry and head, into the workspace.

Their products with KV, Q and dO would need more registers and shared memory than an SM has.

    warps 0-3    hold the queries in registers: Q @ KV.T, and the weights
    warps 4-7    hold the output gradients in registers: dO @ V.T, and dS
    warps 8-11   gather (producer.py)

One more ring passes each thread's weights to the same thread of the second warpgroup.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention import masks, online_softmax
from ..gradients.params import STATISTICS_BYTES
from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.pipeline import Ring, make_ring
from ..variant import Variant
from . import producer
from .params import CHUNK, HEADS, MATRIX_BYTES, SLOPE_BYTES, VALUE_DIM, Tokens
from .producer import Feed, TokenKernel

SLOTS, WEIGHT_SLOTS = 6, 2
WEIGHT_BYTES = 2 * HEADS * CHUNK
HOLDER_REGISTERS, GATHER_REGISTERS = 224, 56


class Kernel(TokenKernel):
    threads = 384

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size = SLOTS * self.slot_bytes + WEIGHT_SLOTS * WEIGHT_BYTES

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            words: cute.struct.MemRange[Int64, SLOTS]
            barriers: cute.struct.MemRange[Int64, 2 * (SLOTS + WEIGHT_SLOTS)]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        storage = SmemAllocator().allocate(self.storage)
        tiles, barriers = storage.tiles.data_ptr().toint(), storage.barriers.data_ptr()
        feed = Feed(make_ring(barriers, SLOTS), tiles, storage.words.data_ptr().toint())
        weight_ring = make_ring(barriers + 2 * SLOTS, WEIGHT_SLOTS)
        if cute.arch.thread_idx()[0] == 0:
            feed.ring.initialize(producer.READERS, producer.GATHERERS)
            weight_ring.initialize(consumers=4, producers=4)
        cta.publish_barriers()

        if warp < 8:
            cute.arch.setmaxregister_increase(HOLDER_REGISTERS)
            if warp < 4:
                self.hold(producer.rescaled(p), feed, weight_ring, 16 * warp, True)
            else:
                self.hold(producer.rescaled(p), feed, weight_ring, 16 * (warp & 3), False)
        else:
            cute.arch.setmaxregister_decrease(GATHER_REGISTERS)
            turn, (first, end, stride) = Int32(0), producer.job_range(p)
            for index in cutlass.range(first, end, stride, unroll=1):
                job = producer.locate_job(p, index)
                turn = self.gather_heads(p, feed, turn, job, p.query, self.head_dim)
                turn = self.gather_heads(p, feed, turn, job, p.d_output, VALUE_DIM)
                turn = self.gather_chunks(p, feed, turn, job)
            cute.arch.cp_async_wait_group(0)

    def statistics(self, p: Tokens, index: Int32, first_row: Int32) -> list[list[Float32]]:
        """The bias, the delta and the share, each for both halves."""
        rows = producer.locate_job(p, index).rows(p, first_row)
        at = [p.statistics + STATISTICS_BYTES * Int64(row - p.first_slot * p.heads) for row in rows]
        return [
            [ptx.load_if(rows[h] >= 0, at[h] + 4 * i, Float32(0)) for h in (0, 1)] for i in range(3)
        ]

    @cute.jit
    def hold(
        self, p: Tokens, feed: Feed, weight_ring: Ring, first_row: Int32, is_first: Constexpr
    ) -> None:
        width, skipped = (self.head_dim, 0) if const_expr(is_first) else (VALUE_DIM, 2)
        turn, sent, (first, end, stride) = Int32(0), Int32(0), producer.job_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            statistics = self.statistics(p, index, first_row)
            tile = self.await_heads(feed, turn + skipped, first_row)
            held = self.read_heads(tile, first_row, range(0, width, 16))
            self.release_heads(feed, turn + skipped, first_row)
            start = producer.slopes_address(p, index, Int32(0)) + (first_row >> 4) * MATRIX_BYTES
            entry = Int32(0)
            turn += 4
            while entry >= 0:
                feed.ring.wait_full(turn)
                ptx.fence_async_proxy()
                products = fragments.accumulator(CHUNK)
                wgmma.start(products, held, self.chunk(feed, turn, 0, width))
                target = start + Int64(entry) * (SLOPE_BYTES // 16)
                counted, entry = feed.read_words(turn)
                wgmma.wait()
                feed.ring.release(turn)
                mine = feed.tiles + SLOTS * self.slot_bytes + weight_ring.slot(sent) * WEIGHT_BYTES
                mine += 16 * (ptx.fresh("tid.x") & 127)
                if const_expr(is_first):
                    self.weigh(p, products, counted, statistics, weight_ring, sent, mine)
                    self.write(target + 4 * MATRIX_BYTES, products)
                else:
                    self.slope(p, products, statistics, weight_ring, sent, mine)
                    self.write(target, products)
                turn += 1
                sent += 1

    def weigh(
        self,
        p: Tokens,
        scores: cute.Tensor,
        counted: Int32,
        statistics: Any,
        ring: Ring,
        turn: Int32,
        mine: Int32,
    ) -> None:
        biases, _, shares = statistics
        biases = online_softmax.biases_from_lse(scores, p.scale_log2, biases)
        online_softmax.exponentiate(scores, p.scale_log2, biases)
        masks.hide_entries(scores, counted, 0.0)
        words = fragments.round_weights(scores, self.dtype)
        ring.wait_empty(turn)
        for i in range(2):
            ptx.store_shared(mine + i * WEIGHT_BYTES // 2, words[4 * i : 4 * i + 4])
        ring.publish(turn)
        for i in range(cute.size(scores)):
            scores[i] *= shares[i // 2 % 2]

    def slope(
        self,
        p: Tokens,
        d_weights: cute.Tensor,
        statistics: Any,
        ring: Ring,
        turn: Int32,
        mine: Int32,
    ) -> None:
        """dS carries the scale, because dKV adds its product to that of P."""
        _, deltas, shares = statistics
        ring.wait_full(turn)
        words = [
            word for i in range(2) for word in ptx.load_shared(mine + i * WEIGHT_BYTES // 2, 4)
        ]
        ring.release(turn)
        for i, weight in enumerate(ptx.unpack(self.dtype, words)):
            slope = p.scale * weight * (shares[i // 2 % 2] * d_weights[i] - deltas[i // 2 % 2])
            d_weights[i] = ptx.select(weight == 0.0, 0.0, slope)  # a row without keys may be NaN

    def write(self, target: Int64, strip: cute.Tensor) -> None:
        words = fragments.round_weights(strip, self.dtype)
        for i in range(2):
            matrix = producer.transpose(words[4 * i : 4 * i + 4])
            ptx.store_if(True, target + i * SLOPE_BYTES, matrix, ".cs")
