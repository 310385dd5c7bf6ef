"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent, with three warpgroups in a block. While one crew's softmax runs, the tensor
core works for the other.

    warps 0-7    two crews of 128 rows: softmax between tensor memory and registers, and at the end
                 of a run the merge and the output
    warps 8, 9   issue one crew's products each, and skip the steps that it does not want
    warp 10      claims tiles, announces their runs and loads keys (tile_producer.py)
    warp 11      loads queries and values, and owns the tensor memory; with a quantized cache
                 warp 10 loads values, and this one widens (cache/block_loads.py)

    ring         guards                            full after            empty after
    run_ring     the description of a run          warp 10               the other 11 warps
    block_ring   a tile of keys (and its step)     its TMA load          both issuers' products
                 or of values
    query ring   one crew's queries, in one slot   its TMA load          the run's last Q @ K.T
    handoff      one crew's tensor memory, and     the issuer's message  the crew's four warps have
                 the issuer's message to it        and its products      written their weights

A message is the step whose scores are ready, or a block of -1: the run's sums are ready. Shared
memory is the two query tiles, then the ring of blocks.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.products_sm100 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products, TensorRows
from ..hardware import cta, fragments, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.pipeline import Ring, make_ring
from ..hardware.tensor_memory import STRIPS
from ..variant import Variant
from . import tile_producer
from .params import HOLES_SHIFT, AttendTiles
from .tile_producer import Feed
from .tiles import Run
from .warp_tile import Strip, make_strip

CREWS = 2
ISSUER, RUN_LOADER, QUERY_LOADER = 8, 10, 11  # warps
RING_BYTES = 160 * 1024  # two and a half steps of the largest blocks
MASK_WORDS = 4


class Crew(NamedTuple):
    """What a crew and its issuer share."""

    number: Int32
    address: Int32  # in tensor memory
    handoff: Ring
    message: cute.Tensor  # the crew's mask, the block and its extent


class Kernel:
    threads = 128 * (CREWS + 1)
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.products = Products(variant)
        self.layout = tile_producer.FeedLayout(variant.family.tiling, self.products, RING_BYTES)

        @cute.struct
        class Shared:
            feed: self.layout.storage  # type: ignore[name-defined]
            handoffs: cute.struct.MemRange[Int64, 2 * CREWS]
            messages: cute.struct.MemRange[Int32, (MASK_WORDS + 2) * CREWS]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        feed, handoffs = self.layout.open(shared.feed), shared.handoffs.data_ptr()
        messages = shared.messages.get_tensor(cute.make_layout((MASK_WORDS + 2, CREWS)))
        allocation = shared.tensor_memory.get_tensor(cute.make_layout(1))
        if cute.arch.thread_idx()[0] == 0:
            feed.initialize(self.products, (11, CREWS, 1), wideners=1)
            for i in range_constexpr(CREWS):
                make_ring(handoffs + 2 * i, 1).initialize(consumers=4, producers=2)
        base = tmem.allocate(allocation, warp, QUERY_LOADER)

        number = ptx.select(warp < ISSUER, warp >> 2, warp & 1)
        address, handoff = base + number * tmem.CREW_COLUMNS, make_ring(handoffs + 2 * number, 1)
        crew = Crew(number, address, handoff, messages[None, number])
        if warp < ISSUER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(self.products.rescaled(p), feed, crew, (warp & 3) * 32)
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp < RUN_LOADER:
                self.issue(feed, crew)
            elif warp == RUN_LOADER:
                tile_producer.produce_runs(p, feed, CREWS, self.products)
            else:
                tile_producer.load_queries(p, feed, [Int32(i) for i in range(CREWS)], self.products)
            tmem.sync_threads()
            if warp == QUERY_LOADER:
                tmem.free(base)

    @cute.jit
    def issue(self, feed: Feed, crew: Crew) -> None:
        lane, ring, query_ring = cute.arch.lane_idx(), feed.block_ring, feed.query_ring(crew.number)
        query = feed.queries + crew.number * self.products.query_bytes
        turn, block_turn, sent = Int32(0), Int32(0), Int32(0)
        steps = feed.await_steps(turn)
        while steps >= 0:
            feed.run_ring.release(turn)
            query_ring.wait_full(turn)
            if steps == 0:
                tmem.commit(query_ring.empty(0))
            first = sent
            for step in cutlass.range(steps, unroll=1):
                ring.wait_full(block_turn)
                at = ptx.select(lane < MASK_WORDS, 2 + MASK_WORDS * crew.number + lane, lane & 1)
                word = feed.steps[at, ring.slot(block_turn)]
                taken = cute.arch.vote_any_sync((lane < MASK_WORDS) & (word != 0))
                if taken:
                    tmem.fence_after_sync()
                    self.products.scores(crew.address, query, feed.tile(block_turn, self.products))
                    self.send(crew, word)
                    sent += 1
                tmem.commit(ring.empty(block_turn))
                if step == steps - 1:
                    tmem.commit(query_ring.empty(0))
                ring.wait_full(block_turn + 1)
                if taken:
                    tmem.await_crew(crew.handoff, sent)
                    value = feed.tile(block_turn + 1, self.products)
                    self.products.weigh_values(crew.address, value, sent - first > 1)
                tmem.commit(ring.empty(block_turn + 1))
                block_turn += 2
            self.send(crew, Int32(-1))
            sent += 1
            tmem.await_crew(crew.handoff, sent)
            turn += 1
            steps = feed.await_steps(turn)

    @cute.jit
    def send(self, crew: Crew, word: Int32) -> None:
        """Lane i gives word i of the message. It arrives with the products issued so far."""
        if cute.arch.lane_idx() < MASK_WORDS + 2:
            crew.message[cute.arch.lane_idx()] = word
        crew.handoff.publish(0)
        tmem.commit(crew.handoff.full(0))

    @cute.jit
    def attend(self, p: AttendTiles, feed: Feed, crew: Crew, first_row: Int32) -> None:
        strips = [make_strip(p, crew.number, first_row + 16 * i) for i in STRIPS]
        addresses = [tmem.strip_address(crew.address, strip.first_row) for strip in strips]
        columns = cute.make_layout(self.products.head_dim)
        turn, received = Int32(0), Int32(0)
        while feed.await_steps(turn) >= 0:
            visible = [strip.visible(p, feed.read_run(turn)) for strip in strips]
            rows = [
                TensorRows(at + tmem.SUMS, *online_softmax.empty_state(), columns)
                for at in addresses
            ]
            first = received
            while self.receive(crew, received) >= 0:
                self.softmax(p, crew, strips, addresses, rows, visible)
                tmem.hand_over(crew.handoff)
                received += 1
            # The next run's sums are not written before this warp has sent its first weights.
            tmem.hand_over(crew.handoff)
            run = feed.read_run(turn)
            feed.run_ring.release(turn)
            for i in range_constexpr(len(STRIPS)):
                self.finish(p, run, strips[i], rows[i], received > first)
            received += 1
            turn += 1

    def receive(self, crew: Crew, turn: Int32) -> Int32:
        """Wait for a message, and return its block."""
        tmem.await_issuer(crew.handoff, turn)
        return cute.arch.make_warp_uniform(crew.message[MASK_WORDS])

    def softmax(
        self,
        p: AttendTiles,
        crew: Crew,
        strips: list[Strip],
        addresses: list[Int32],
        rows: list[TensorRows],
        visible: list[list[Int32]],
    ) -> None:
        size = self.products.block_size
        scores = tmem.load(addresses, size)
        # Only at G = 1 has a crew more than 64 tokens, and then a token is a row.
        pair = ptx.select((p.group == 1) & (strips[0].first_row >= 64), Int32(2), 0)
        low, high, block = crew.message[pair], crew.message[pair + 1], crew.message[MASK_WORDS]
        holes = crew.message[MASK_WORDS + 1] >> HOLES_SHIFT
        for i in STRIPS:
            limits = [keys - block * size for keys in visible[i]]
            wanted = strips[i].wanted(low, high)
            online_softmax.softmax_step(rows[i], scores[i], wanted, limits, holes, p.scale_log2)
            tmem.store_weights(addresses[i], scores[i], self.products.values.dtype)
        tmem.await_stores()

    @cute.jit
    def finish(self, p: Any, run: Run, strip: Strip, rows: TensorRows, has_sums: Boolean) -> None:
        sums = fragments.zeros(self.products.head_dim)
        if has_sums:
            sums.store(tmem.load([rows.sums], self.products.head_dim)[0].load())
        merged = online_softmax.Rows(sums, rows.peak, rows.total, rows.bias)
        strip.merge(p, run, merged, self.products.rows, self.products.dtype)
        strip.finish(p, run, merged, self.products)
