"""What the tcgen05 kernels that walk lists share. Their grids are persistent.

    warps 0-3    consumers, with 16 of the work item's heads each
    warp 4       the MMA warp, which owns the tensor memory
    warps 8-11   gather (producer.py)

    pipeline   guards                       full after      empty after
    feed       32 heads, or a chunk         the gather      its last product, and the consumers
    heads      heads, as a left operand                     they are written
    scores     their product with a chunk   that product    it is in registers
    weights    P or dS, and the sums        the consumers   their product with the chunk

A warp's 32 lanes are two warp tiles, which here hold two things about the same 16 heads. Sums over
chunks are products with M = 64, and so fill either one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, range_constexpr

from ..hardware import cta, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline
from ..hardware.shared_layout import SharedLayout
from ..hardware.swizzle import store_warp_tile, swizzled_tile, transposed
from ..hardware.tcgen05 import multiply
from ..variant import Variant
from . import lists, producer, token_softmax, work_items
from .params import CHUNK, HEADS, Tokens
from .producer import FedKernel, Feed
from .work_items import WorkItem

STAGES, WEIGHT_STAGES = 6, 2
MMA_WARP, GATHERER = WARPGROUP, 2 * WARPGROUP  # a warp, and the first of four
PANEL = 64  # channels


class Shared(NamedTuple):
    tensor_memory: Int32  # for a consumer, its own lanes
    feed: Feed
    heads: Pipeline
    scores: Pipeline
    weights: Pipeline


class ChunkKernel(FedKernel):
    threads = 384
    score_stages = 1
    sum_channels: int  # half of them, rounded up to whole panels, lie in the lower lanes

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.weights_at = STAGES * self.stage_bytes  # the stages share rows of 128 bytes
        self.words_at = self.weights_at + 2 * HEADS * CHUNK * WEIGHT_STAGES
        stages = STAGES, 1, self.score_stages, WEIGHT_STAGES
        self.layout = SharedLayout(self.words_at + 8 * STAGES, stages)
        self.shared_bytes = self.layout.size

    def head_arrays(self, p: Tokens) -> Sequence[tuple[Int64, int, int]]:
        """Those that come before a work item's chunks, with their widths and first heads."""
        return ()

    def issue(self, shared: Shared, number: Int32, turn: Int32, chunks: Int32) -> Int32:
        """Issue the CTA's work item `number`, and return its number of chunks.

        `turn` is that of its first chunk in the feed, and `chunks` counts those before it.
        """
        raise NotImplementedError

    def consume(
        self, p: Tokens, shared: Shared, index: Int32, first_row: Int32, turn: Int32, chunks: Int32
    ) -> Int32:
        """The same for a consumer."""
        raise NotImplementedError

    @cute.jit
    def run(self, p: Tokens) -> None:
        warp = cta.warp_number()
        base, (stages, heads, scores, weights), allocation = self.layout.open()
        if cute.arch.thread_idx()[0] == 0:
            stages.initialize(WARPGROUP + BULK, producer.GATHERERS)
            heads.initialize(WARPGROUP)
            scores.initialize(WARPGROUP)
            weights.initialize(BULK, WARPGROUP)
        address = tmem.allocate(allocation, warp, MMA_WARP)
        shared = Shared(address, Feed(stages, base, base + self.words_at), heads, scores, weights)

        first, end, stride = self.work_item_range(p)
        number, turn, chunks, skipped = Int32(0), Int32(0), Int32(0), 2 * len(self.head_arrays(p))
        if warp < MMA_WARP:
            mine = shared._replace(tensor_memory=tmem.warp_tile_address(address, 32 * warp))
            rescaled = work_items.rescaled(p)
            for index in cutlass.range(first, end, stride, unroll=1):
                count = self.consume(rescaled, mine, index, 16 * warp, turn + skipped, chunks)
                turn += skipped + count
                chunks += count
        elif warp == MMA_WARP:
            for _ in cutlass.range(first, end, stride, unroll=1):
                count = self.issue(shared, number, turn + skipped, chunks)
                turn += skipped + count
                chunks += count
                number += 1
        elif warp >= GATHERER:
            self.gather(p, shared.feed)
        tmem.sync_threads()
        if warp == MMA_WARP:
            tmem.free(address)

    @cute.jit
    def gather(self, p: Tokens, feed: Feed) -> None:
        turn, (first, end, stride) = Int32(0), self.work_item_range(p)
        arrays = self.head_arrays(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            work_item = self.locate(p, index)
            lists.prefetch(p, work_item)
            for i in range_constexpr(len(arrays)):
                array, width, first_head = self.head_arrays(p)[i]
                heads = work_item._replace(first_head=work_item.first_head + first_head)
                turn = self.gather_heads(p, feed, turn, heads, array, width)
            turn = self.gather_chunks(p, feed, turn, work_item)
        feed.pipeline.wait_empty(turn - 1 + STAGES)  # no commit may be on its way at the end

    def panel_address(self, shared: Shared, operand: int, panel: Int32) -> Int32:
        """Where a consumer holds a panel of one of the `head_arrays`."""
        raise NotImplementedError

    @cute.jit
    def hold_heads(
        self, shared: Shared, turn: Int32, first_row: Int32, operand: Constexpr, width: Constexpr
    ) -> None:
        """Move a warp tile of heads to tensor memory, and release their two stages."""
        for i in range_constexpr(2):
            tmem.await_mma_warp(shared.feed.pipeline, turn + i)
        tile = self.stage(shared.feed, turn + (first_row >> 5))
        for panel in cutlass.range(width // PANEL, unroll=3):
            words = self.read_heads(tile + 128 * CHUNK * panel, first_row, range(0, PANEL, 16))
            tmem.store_operand(self.panel_address(shared, operand, panel), words)
        tmem.await_stores()
        tmem.fence_before_sync()
        for i in range_constexpr(2):  # one warp also arrives for the MMA warp
            shared.feed.pipeline.release(turn + i, 1 + Int32(first_row == 0))

    def receive_words(self, feed: Feed, turn: Int32) -> tuple[Int32, Int32]:
        feed.pipeline.wait_full(turn)
        words = feed.read_words(turn)
        feed.pipeline.release(turn)
        return words

    def weight_tile(self, shared: Shared) -> Int32:
        return shared.feed.tiles + self.weights_at

    def send_weights(self, shared: Shared, chunk: Int32, first_row: Int32, words: Any) -> None:
        """Their stage must be empty."""
        first_column = CHUNK * shared.weights.stage(chunk)
        store_warp_tile(self.weight_tile(shared), first_row, words, first_column)
        ptx.fence_async_proxy()
        tmem.fence_before_sync()
        shared.weights.publish(chunk)

    def await_sums(self, shared: Shared, chunks: Int32) -> None:
        """Wait for the products of this many chunks."""
        tmem.await_consumer(shared.weights, chunks + WEIGHT_STAGES - 1)

    @property
    def sum_columns(self) -> int:
        return -(-self.sum_channels // (2 * PANEL)) * PANEL

    def sums_address(self, shared: Shared, channel: Int32 | int) -> Int32:
        upper = Int32(channel >= self.sum_columns)
        return (
            tmem.warp_tile_address(shared.tensor_memory, 16 * upper)
            + channel
            - upper * self.sum_columns
        )

    def issue_sums(self, shared: Shared, turn: Int32, chunk: Int32, accumulate: Boolean) -> None:
        """Add the weights times the chunk's first `sum_channels`, and release both."""
        tmem.await_mma_warp(shared.weights, chunk)
        address = self.weight_tile(shared) + 2 * CHUNK * shared.weights.stage(chunk)
        weights = swizzled_tile(self.dtype, address, HEADS, CHUNK, alignment=2 * CHUNK)
        for begin, end in ((0, self.sum_columns), (self.sum_columns, self.sum_channels)):
            for first in range(begin, end, 256):
                values = transposed(self.chunk(shared.feed, turn, first, min(256, end - first)))
                multiply(self.sums_address(shared, first), weights, values, HEADS, accumulate)
        tmem.commit(shared.feed.pipeline.empty(turn))
        tmem.commit(shared.weights.empty(chunk))

    @cute.jit
    def write_sums(
        self,
        p: Tokens,
        shared: Shared,
        work_item: WorkItem,
        first_row: Int32,
        factors: Sequence[Float32],
        array: Int64,
    ) -> None:
        for channel in cutlass.range(0, self.sum_channels, PANEL, unroll=1):
            [sums] = tmem.load([self.sums_address(shared, channel)], PANEL)
            corner, target = (first_row, channel), (array, self.sum_channels)
            token_softmax.store_channels(p, work_item, corner, sums, factors, target, self.dtype)
        tmem.fence_before_sync()
