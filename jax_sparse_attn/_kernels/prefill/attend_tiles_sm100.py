"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent. While one consumer's softmax runs, the tensor core works for the other, and
P @ V starts once three quarters of P are written.

Q @ K.T takes all of shared memory's rate if both operands lie there. Scores of 64 keys leave room
for Q in tensor memory, so a quantized cache, which needs that rate too, goes 64 keys at a time.
Queries in fp8 take half the rate, and stay in shared memory.

    warps 0-7    two consumers of 128 rows: softmax between tensor memory and registers, and at the
                 end of a span the merge and the output
    warps 8, 9   MMA warps, one for each consumer. They skip the steps that it does not want.
    warp 10      claims tiles, announces their spans and loads keys (tile_producer.py)
    warp 11      loads queries and values, and owns the tensor memory
    warps 12-15  only with a quantized cache: they dequantize (cache/block_loads.py)

    pipeline         guards                        full after       empty after
    span_pipeline    the description of a span     warp 10          the other warps
    block_pipeline   keys and their step, or       its TMA load     both MMA warps' products
                     values
    query_pipeline   one consumer's queries        its TMA load     the span's last Q @ K.T, or
                                                                    their move to tensor memory
    handoff          one consumer's tensor         the message and  the consumer's four warps have
                     memory, and a message to it   its products     written their weights
    early            the same                      that move        they have written the most

A message is the step whose scores are ready, or a block of -1: the span's `acc_o` is ready. Shared
memory is the two query tiles, then the stages of blocks.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.online_softmax_sm100 import weigh_columns
from ..attention.products_sm100 import (
    ACC_O,
    CONSUMER_COLUMNS,
    QUERY,
    Products,
    TensorRows,
)
from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline, make_pipeline
from ..hardware.swizzle import load_warp_tile
from ..hardware.tensor_memory import WARP_TILES
from ..variant import Variant
from . import tile_producer
from .params import HOLES_SHIFT, AttendTiles
from .tile_producer import Feed
from .tiles import Span
from .warp_tile import WarpTile, make_warp_tile

CONSUMERS = 2
MMA_WARP = WARPGROUP * CONSUMERS  # the first, with one for each consumer
SPAN_LOADER = MMA_WARP + CONSUMERS
QUERY_LOADER = SPAN_LOADER + 1
PIPELINE_BYTES = 160 * 1024  # two and a half steps of the largest blocks
MASK_WORDS = 4


class Consumer(NamedTuple):
    """What a consumer and its MMA warp share."""

    number: Int32
    address: Int32  # in tensor memory
    handoff: Pipeline
    early: Pipeline
    message: cute.Tensor  # the consumer's mask, the block and its extent


class Kernel:
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.products = Products(variant)
        self.registers = (192, 64) if self.products.quantized else (216, 72)
        keys = range(64 if self.products.quantized else self.products.block_size)
        self.width, self.holds_queries = len(keys), len(keys) == 64 and not self.products.narrow
        self.parts = self.products.block_size // self.width
        self.early_keys, self.late_keys = keys[: len(keys) * 3 // 4], keys[len(keys) * 3 // 4 :]
        self.layout = tile_producer.FeedLayout(variant.family.tiling, self.products, PIPELINE_BYTES)

        @cute.struct
        class Shared:
            feed: self.layout.storage  # type: ignore[name-defined]
            handoffs: cute.struct.MemRange[Int64, 4 * CONSUMERS]
            messages: cute.struct.MemRange[Int32, (MASK_WORDS + 2) * CONSUMERS]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.threads = self.products.threads
        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        feed, handoffs = self.layout.open(shared.feed), shared.handoffs.data_ptr()
        messages = shared.messages.get_tensor(cute.make_layout((MASK_WORDS + 2, CONSUMERS)))
        allocation = shared.tensor_memory.get_tensor(cute.make_layout(1))
        if cute.arch.thread_idx()[0] == 0:
            readers = (
                self.threads // 32 - 1,
                CONSUMERS * BULK,
                WARPGROUP if const_expr(self.holds_queries) else BULK,
            )
            feed.initialize(self.products, readers, dequantizers=WARPGROUP)
            for i in range_constexpr(CONSUMERS):
                make_pipeline(handoffs + 4 * i, 1).initialize(WARPGROUP, 1 + BULK)  # see `send`
                make_pipeline(handoffs + 4 * i + 2, 1).initialize(WARPGROUP, WARPGROUP)
        base = tmem.allocate(allocation, warp, QUERY_LOADER)

        number = ptx.select(warp < MMA_WARP, warp >> 2, warp & 1)
        handoff, early = [make_pipeline(handoffs + 4 * number + i, 1) for i in (0, 2)]
        address = base + number * CONSUMER_COLUMNS
        consumer = Consumer(number, address, handoff, early, messages[None, number])
        if warp < MMA_WARP:
            cute.arch.setmaxregister_increase(self.registers[0])
            self.attend(self.products.rescaled(p), feed, consumer, (warp & 3) * 32)
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(self.registers[1])
            if warp < SPAN_LOADER:
                self.issue(feed, consumer)
            elif warp == SPAN_LOADER:
                tile_producer.produce_spans(p, feed, CONSUMERS, self.products)
            elif warp == QUERY_LOADER:
                consumers = [Int32(i) for i in range(CONSUMERS)]
                tile_producer.load_queries(p, feed, consumers, self.products)
            elif const_expr(self.products.quantized):
                tile_producer.dequantize_spans(p, feed, self.products, warp & 3)
            tmem.sync_threads()
            if warp == QUERY_LOADER:
                tmem.free(base)

    @cute.jit
    def issue(self, feed: Feed, consumer: Consumer) -> None:
        lane, pipeline, query_pipeline = (
            cute.arch.lane_idx(),
            feed.block_pipeline,
            feed.query_pipeline(consumer.number),
        )
        turn, block_turn, sent = Int32(0), Int32(0), Int32(0)
        steps = feed.await_steps(turn)
        while steps >= 0:
            feed.span_pipeline.release(turn)
            if const_expr(self.holds_queries):
                consumer.early.wait_full(turn)
            else:
                query_pipeline.wait_full(turn)
                if steps == 0:
                    tmem.commit(query_pipeline.empty(0))
            first = sent
            for step in cutlass.range(steps, unroll=1):
                pipeline.wait_full(block_turn)
                at = ptx.select(
                    lane < MASK_WORDS, 2 + MASK_WORDS * consumer.number + lane, lane & 1
                )
                word = feed.steps[at, pipeline.stage(block_turn)]
                taken = cute.arch.vote_any_sync((lane < MASK_WORDS) & (word != 0))
                for part in range_constexpr(self.parts):
                    if taken:
                        self.issue_scores(feed, consumer, block_turn, part)
                        self.send(consumer, word)
                        sent += 1
                    if const_expr(part == self.parts - 1):
                        tmem.commit(pipeline.empty(block_turn))
                    if const_expr(part == self.parts - 1 and not self.holds_queries):
                        if step == steps - 1:
                            tmem.commit(query_pipeline.empty(0))
                    if const_expr(part == 0):
                        pipeline.wait_full(block_turn + 1)
                    if taken:
                        value = feed.tile(block_turn + 1, self.products) + 128 * self.width * part
                        self.issue_values(consumer, value, sent, turn, sent - first > 1)
                tmem.commit(pipeline.empty(block_turn + 1))
                block_turn += 2
            self.send(consumer, Int32(-1))
            sent += 1
            tmem.await_consumer(consumer.handoff, sent)
            turn += 1
            steps = feed.await_steps(turn)

    def query_tile(self, feed: Feed, consumer: Consumer) -> Int32:
        return feed.queries + consumer.number * self.products.query_bytes

    def issue_scores(self, feed: Feed, consumer: Consumer, turn: Int32, part: int) -> None:
        query = None if self.holds_queries else self.query_tile(feed, consumer)
        keys = range(self.width * part, self.width * (part + 1))
        tmem.fence_after_sync()
        self.products.scores(consumer.address, query, feed.tile(turn, self.products), keys)

    def issue_values(
        self, consumer: Consumer, value: Int32, sent: Int32, spans: Int32, accumulate: Boolean
    ) -> None:
        tmem.await_consumer(consumer.early, sent - spans)  # a span's last message has no weights
        self.products.weigh_values(consumer.address, value, self.early_keys, accumulate)
        tmem.await_consumer(consumer.handoff, sent)
        self.products.weigh_values(consumer.address, value, self.late_keys, True)

    @cute.jit
    def send(self, consumer: Consumer, word: Int32) -> None:
        """Lane i gives word i of the message. It arrives with the products issued so far."""
        if cute.arch.lane_idx() < MASK_WORDS + 2:
            consumer.message[cute.arch.lane_idx()] = word
        consumer.handoff.publish(0)
        tmem.commit(consumer.handoff.full(0))

    @cute.jit
    def attend(self, p: AttendTiles, feed: Feed, consumer: Consumer, first_row: Int32) -> None:
        warp_tiles = [make_warp_tile(p, consumer.number, first_row + 16 * i) for i in WARP_TILES]
        addresses = [
            tmem.warp_tile_address(consumer.address, warp_tile.first_row)
            for warp_tile in warp_tiles
        ]
        columns = cute.make_layout(self.products.head_dim)
        turn, received = Int32(0), Int32(0)
        while feed.await_steps(turn) >= 0:
            visible = [warp_tile.visible(p, feed.read_span(turn)) for warp_tile in warp_tiles]
            rows = [
                TensorRows(at + ACC_O, *online_softmax.empty_state(), columns) for at in addresses
            ]
            if const_expr(self.holds_queries):
                self.hold_queries(feed, consumer, turn, warp_tiles, addresses)
            first = received
            while self.receive(consumer, received) >= 0:
                first_key = self.width * ((received - first) & self.parts - 1)
                self.softmax(
                    p, (feed, turn), consumer, first_key, warp_tiles, addresses, rows, visible
                )
                tmem.hand_over(consumer.handoff)
                received += 1
            # The next span's accumulators are not written before this warp has sent its first
            # weights.
            tmem.hand_over(consumer.handoff)
            span = feed.read_span(turn)
            feed.span_pipeline.release(turn)
            for i in range_constexpr(len(WARP_TILES)):
                self.finish(p, span, warp_tiles[i], rows[i], received > first)
            received += 1
            turn += 1

    def hold_queries(
        self,
        feed: Feed,
        consumer: Consumer,
        turn: Int32,
        warp_tiles: list[WarpTile],
        addresses: list[Int32],
    ) -> None:
        """The last span's products are complete."""
        pipeline, tile = feed.query_pipeline(consumer.number), self.query_tile(feed, consumer)
        tmem.await_mma_warp(pipeline, turn)
        for warp_tile, address in zip(warp_tiles, addresses, strict=True):
            words = load_warp_tile(
                tile, warp_tile.first_row, self.products.rows, self.products.head_dim
            )
            tmem.store_operand(address + QUERY, words)
        tmem.await_stores()
        tmem.hand_over(pipeline)
        consumer.early.publish(0)

    def receive(self, consumer: Consumer, turn: Int32) -> Int32:
        """Wait for a message, and return its block."""
        tmem.await_mma_warp(consumer.handoff, turn)
        return cute.arch.make_warp_uniform(consumer.message[MASK_WORDS])

    def softmax(
        self,
        p: AttendTiles,
        span: tuple[Feed, Int32],
        consumer: Consumer,
        first_key: Int32,
        warp_tiles: list[WarpTile],
        addresses: list[Int32],
        rows: list[TensorRows],
        visible: list[list[Int32]],
    ) -> None:
        size = self.products.block_size
        scores = tmem.load(addresses, self.width)
        # Only at G = 1 has a consumer more than 64 tokens, and then a token is a row.
        pair = ptx.select((p.group == 1) & (warp_tiles[0].first_row >= 64), Int32(2), 0)
        low, high, block = (
            consumer.message[pair],
            consumer.message[pair + 1],
            consumer.message[MASK_WORDS],
        )
        holes = consumer.message[MASK_WORDS + 1] >> HOLES_SHIFT + (first_key >> 4)
        wanted = [warp_tile.wanted(low, high) for warp_tile in warp_tiles]
        for i in WARP_TILES:
            limits = [keys - block * size - first_key for keys in visible[i]]
            hidden = span[0].hidden(p, span[1], warp_tiles[i], block * size + first_key)
            online_softmax.prepare_step(
                rows[i], scores[i], wanted[i], limits, holes, p.scale_log2, hidden
            )

        def write(keys: range) -> None:
            dtype = self.products.values.dtype
            for i in WARP_TILES:
                words = weigh_columns(rows[i], scores[i], wanted[i], p.scale_log2, keys, dtype)
                tmem.store_operand(addresses[i] + keys.start // 2, words)
            tmem.await_stores()

        write(self.early_keys)
        tmem.hand_over(consumer.early)
        write(self.late_keys)

    @cute.jit
    def finish(
        self, p: AttendTiles, span: Span, warp_tile: WarpTile, rows: TensorRows, has_acc_o: Boolean
    ) -> None:
        acc_o = fragments.zeros(self.products.head_dim)
        if has_acc_o:
            acc_o.store(tmem.load([rows.acc_o], self.products.head_dim)[0].load())
        merged = online_softmax.Rows(acc_o, rows.row_max, rows.row_sum, rows.bias)
        warp_tile.merge(p, span, merged, self.products.rows, self.products.dtype)
        warp_tile.finish(p, span, merged, self.products)
