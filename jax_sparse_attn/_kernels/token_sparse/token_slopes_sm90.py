"""P and dS for every entry and head, into the workspace.

Their products with KV, Q and dO would need more registers and shared memory than an SM has.

    warps 0-3    hold the queries in registers: Q @ KV.T, and the weights
    warps 4-7    hold the output gradients in registers: dO @ V.T, and dS
    warps 8-11   gather (producer.py)

One more pipeline passes each thread's weights to the same thread of the second warpgroup.
A lap takes two chunks in one product. The second warpgroup starts its own after the first's, so
that each has the tensor cores while the other writes.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, make_pipeline
from ..variant import Variant
from . import d_scores, lists, producer, work_items
from .params import CHUNK, HEADS, VALUE_DIM, Tokens
from .producer import FedKernel, Feed

STAGES, WEIGHT_STAGES = 6, 2
WEIGHT_BYTES = 2 * HEADS * CHUNK
HOLDER_REGISTERS, GATHER_REGISTERS = 232, 40


class Kernel(FedKernel):
    threads, chunks, panel_rows = 384, 2, STAGES * CHUNK

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size = STAGES * self.stage_bytes + WEIGHT_STAGES * WEIGHT_BYTES

        @cute.struct
        class Storage:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            words: cute.struct.MemRange[Int64, STAGES]
            barriers: cute.struct.MemRange[Int64, 2 * (STAGES + WEIGHT_STAGES)]

        self.storage, self.shared_bytes = Storage, ptx.struct_bytes(Storage)

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        storage = SmemAllocator().allocate(self.storage)
        tiles, barriers = storage.tiles.data_ptr().toint(), storage.barriers.data_ptr()
        feed = Feed(make_pipeline(barriers, STAGES), tiles, storage.words.data_ptr().toint())
        weight_pipeline = make_pipeline(barriers + 2 * STAGES, WEIGHT_STAGES)
        if cute.arch.thread_idx()[0] == 0:
            feed.pipeline.initialize(producer.READERS, producer.GATHERERS)
            weight_pipeline.initialize(consumers=WARPGROUP, producers=WARPGROUP)
        cta.publish_barriers()

        if warp < 8:
            cute.arch.setmaxregister_increase(HOLDER_REGISTERS)
            if warp < 4:
                self.hold(work_items.rescaled(p), feed, weight_pipeline, 16 * warp, True)
            else:
                self.hold(work_items.rescaled(p), feed, weight_pipeline, 16 * (warp & 3), False)
        else:
            cute.arch.setmaxregister_decrease(GATHER_REGISTERS)
            turn, (first, end, stride) = Int32(0), self.work_item_range(p)
            for index in cutlass.range(first, end, stride, unroll=1):
                work_item = self.locate(p, index)
                lists.prefetch(self.narrowed(p), work_item)
                turn = self.gather_heads(p, feed, turn, work_item, p.query, self.head_dim)
                turn = self.gather_heads(p, feed, turn, work_item, p.d_output, VALUE_DIM)
                turn = self.gather_chunks(p, feed, turn, work_item)
            cute.arch.cp_async_wait_group(0)

    @cute.jit
    def hold(
        self,
        p: Tokens,
        feed: Feed,
        weight_pipeline: Pipeline,
        first_row: Int32,
        is_first: Constexpr,
    ) -> None:
        width, skipped = (self.head_dim, 0) if const_expr(is_first) else (VALUE_DIM, 2)
        turn, lap, (first, end, stride) = Int32(0), Int32(0), self.work_item_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            statistics = d_scores.read_statistics(p, self.locate(p, index), first_row, self.dtype)
            tile = self.await_heads(feed, turn + skipped, first_row)
            held = self.read_heads(tile, first_row, range(0, width, 16))
            self.release_heads(feed, turn + skipped, first_row)
            start = self.workspace.address(p, index, Int32(0), first_row)
            following = Int32(0)
            turn += 4
            feed.await_chunks(turn, self.chunks)
            while following >= 0:
                # The first may come here again before the second has left, so there are two.
                meeting = dict(barrier_id=1 + (lap & 1), number_of_threads=64 * WARPGROUP)
                if const_expr(not is_first):
                    cute.arch.barrier(**meeting)
                products = fragments.accumulator(self.chunks * CHUNK)
                words = [feed.read_words(turn + i) for i in range(self.chunks)]
                wgmma.start(products, held, self.chunk(feed, turn, 0, width, self.chunks))
                if const_expr(is_first):
                    cute.arch.barrier_arrive(**meeting)
                targets = [
                    self.workspace.after(start, following + CHUNK * i) for i in range(self.chunks)
                ]
                following = words[-1][1]
                wgmma.wait()
                for i in range_constexpr(self.chunks):
                    feed.pipeline.release(turn + i)
                turn += self.chunks
                if following >= 0:  # here, or the fence would wait for this lap's stores
                    feed.await_chunks(turn, self.chunks)
                for i in range_constexpr(self.chunks):
                    mine = feed.tiles + STAGES * self.stage_bytes + WEIGHT_BYTES * i
                    mine += 16 * (cute.arch.thread_idx()[0] & 127)
                    product, target = fragments.split(products, CHUNK)[i], targets[i]
                    if const_expr(is_first):
                        d_scores.recompute_weights(p, product, words[i][0], statistics)
                        self.send(product, weight_pipeline, self.chunks * lap + i, mine)
                        self.workspace.write_weights(target, product, statistics)
                    else:
                        weights = self.receive(weight_pipeline, self.chunks * lap + i, mine)
                        self.workspace.write_d_scores(p, target, weights, product, statistics)
                lap += 1

    def send(self, weights: cute.Tensor, pipeline: Pipeline, turn: Int32, mine: Int32) -> None:
        words = fragments.round_weights(weights, self.dtype)
        pipeline.wait_empty(turn)
        for i in range(2):
            ptx.store_shared(mine + i * WEIGHT_BYTES // 2, words[4 * i : 4 * i + 4])
        pipeline.publish(turn)

    def receive(self, pipeline: Pipeline, turn: Int32, mine: Int32) -> list[Float32]:
        pipeline.wait_full(turn)
        halves = [ptx.load_shared(mine + i * WEIGHT_BYTES // 2, 4) for i in range(2)]
        pipeline.release(turn)
        return ptx.unpack(self.dtype, halves[0] + halves[1])
