"""The kernel of teacher.py on wgmma. The grid is persistent.

warps 0-7    two consumers, each with 64 heads' queries in registers. They share each chunk.
warps 8-11   gather (producer.py)
"""

import cutlass
from cutlass import Int32, cute

from ..hardware import cta, fragments, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.shared_layout import SharedLayout
from ..variant import Variant
from . import lists, producer, teacher, work_items
from .params import CHUNK, HEADS, Tokens
from .producer import FedKernel, Feed

STAGES = 6
CONSUMER_REGISTERS, GATHER_REGISTERS = 224, 56


class Kernel(FedKernel):
    threads = 384

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.sums_at = STAGES * self.stage_bytes
        self.words_at = self.sums_at + 2 * teacher.SUM_BYTES
        self.layout = SharedLayout(self.words_at + 8 * STAGES, [STAGES])
        self.shared_bytes = self.layout.size

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        base, (pipeline,), _ = self.layout.open()
        feed, consumers = Feed(pipeline, base, base + self.words_at), (p.heads + HEADS - 1) >> 6
        if cute.arch.thread_idx()[0] == 0:
            pipeline.initialize(WARPGROUP * consumers, producer.GATHERERS)
        cta.publish_barriers()

        if warp < 2 * WARPGROUP:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < WARPGROUP * consumers:
                self.consume(work_items.rescaled(p), feed, warp, consumers)
        else:
            cute.arch.setmaxregister_decrease(GATHER_REGISTERS)
            turn, (first, end, stride) = Int32(0), self.work_item_range(p)
            for index in cutlass.range(first, end, stride, unroll=1):
                work_item = self.locate(p, index)
                lists.prefetch(p, work_item)
                for consumer in cutlass.range(consumers, unroll=1):
                    heads = work_item._replace(first_head=HEADS * consumer)
                    turn = self.gather_heads(p, feed, turn, heads, p.query, self.head_dim)
                turn = self.gather_chunks(p, feed, turn, work_item)
            cute.arch.cp_async_wait_group(0)

    @cute.jit
    def consume(self, p: Tokens, feed: Feed, warp: Int32, consumers: Int32) -> None:
        turn, number, (first, end, stride) = Int32(0), Int32(0), self.work_item_range(p)
        words = feed.tiles + self.sums_at + (warp >> 2) * teacher.SUM_BYTES
        for index in cutlass.range(first, end, stride, unroll=1):
            work_item = self.locate(p, index)
            heads = teacher.begin_heads(p, work_item, 16 * warp)
            tile = self.await_heads(feed, turn, 16 * warp)
            query = self.read_heads(tile, 16 * warp, range(0, self.head_dim, 16))
            feed.pipeline.release(turn + (warp >> 1), 2 * consumers)  # two warps read such a stage
            turn += 2 * consumers
            entry = Int32(0)
            while entry >= 0:
                feed.await_chunks(turn, 1)
                scores = fragments.accumulator(CHUNK)
                wgmma.start(scores, query, self.chunk(feed, turn, 0, self.head_dim))
                counted, following = feed.read_words(turn)
                wgmma.wait()
                feed.pipeline.release(turn)
                teacher.take_chunk(p, work_item, [heads], [scores], (entry, counted, number), words)
                entry = following
                turn += 1
                number += 1
            teacher.finish_heads(p, work_item, heads, 16 * warp)
