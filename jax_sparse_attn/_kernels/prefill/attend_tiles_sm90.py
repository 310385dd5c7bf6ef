"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent, with four warpgroups in a block.

    warps 0-11   three crews of 64 rows. Each runs product, softmax, product in series and skips
                 the steps that it does not want; the other two keep the tensor cores busy.
    warp 12      claims tiles, announces their runs and loads keys (tile_producer.py)
    warps 13-15  load one crew's queries each. Warp 13 loads values; with a quantized cache warp 12
                 does, and all three widen (cache/block_loads.py).

    ring         guards                               full after       empty after
    run_ring     the description of a run             warp 12          the other 15 warps
    block_ring   a tile of keys (and its step)        its TMA load     the 12 crew warps
                 or of values
    query ring   one crew's queries, in one slot      its TMA load     the crew's last Q @ K.T

Shared memory is the three query tiles, then the ring of blocks.
"""

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.online_softmax import Rows
from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products
from ..hardware import cta, fragments, ptx
from ..variant import Variant
from . import tile_producer
from .params import HOLES_SHIFT, AttendTiles
from .tile_producer import Feed
from .warp_tile import Strip, make_strip

CREWS = 3
RUN_LOADER = 4 * CREWS  # a warp; the query loaders follow it
RING_BYTES = 128 * 1024  # more would shrink L1, which bounds the partial results in flight


class Kernel:
    threads = 128 * (CREWS + 1)
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.products = Products(variant)
        self.layout = tile_producer.FeedLayout(variant.family.tiling, self.products, RING_BYTES)
        self.shared_bytes = ptx.struct_bytes(self.layout.storage)

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cta.warp_number()
        feed = self.layout.open(SmemAllocator().allocate(self.layout.storage))
        if cute.arch.thread_idx()[0] == 0:
            feed.initialize(self.products, (5 * CREWS, 4 * CREWS, 4), wideners=CREWS)
        cta.publish_barriers()

        if warp < RUN_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            strip = make_strip(p, warp >> 2, (warp & 3) * 16)
            self.attend(self.products.rescaled(p), feed, strip)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == RUN_LOADER:
                tile_producer.produce_runs(p, feed, CREWS, self.products)
            else:
                tile_producer.load_queries(p, feed, [warp - RUN_LOADER - 1], self.products)

    @cute.jit
    def attend(self, p: AttendTiles, feed: Feed, strip: Strip) -> None:
        products, query_ring = self.products, feed.query_ring(strip.crew)
        turn, block_turn = Int32(0), Int32(0)
        steps = feed.await_steps(turn)
        while steps >= 0:
            visible = strip.visible(p, feed.read_run(turn))
            rows = online_softmax.empty_rows(products.head_dim)
            query_ring.wait_full(turn)
            if steps == 0:
                query_ring.release(turn)
            for step in cutlass.range(steps, unroll=1):
                self.step(p, feed, block_turn, strip, rows, visible, step == steps - 1)
                block_turn += 2
            run = feed.read_run(turn)  # again, rather than held in registers all the while
            feed.run_ring.release(turn)
            strip.merge(p, run, rows, products.rows, products.dtype)
            strip.finish(p, run, rows, products)
            turn += 1
            steps = feed.await_steps(turn)

    @cute.jit
    def step(
        self,
        p: AttendTiles,
        feed: Feed,
        turn: Int32,
        strip: Strip,
        rows: Rows,
        visible: list[Int32],
        last: Boolean,
    ) -> None:
        products, ring, query_ring = self.products, feed.block_ring, feed.query_ring(strip.crew)
        ring.wait_full(turn)
        slot = ring.slot(turn)
        block, holes = feed.steps[0, slot], feed.steps[1, slot] >> HOLES_SHIFT
        low, high = feed.steps[2 + 2 * strip.crew, slot], feed.steps[3 + 2 * strip.crew, slot]
        if cute.arch.vote_any_sync(low | high != 0):
            query = feed.queries + strip.crew * products.query_bytes
            scores = products.scores(query, feed.tile(turn, products))
            ring.release(turn)
            if last:
                query_ring.release(0)
            limits = [keys - block * products.block_size for keys in visible]
            wanted = strip.wanted(low, high)
            online_softmax.softmax_step(rows, scores, wanted, limits, holes, p.scale_log2)
            weights = fragments.round_weights(scores, products.values.dtype)
            ring.wait_full(turn + 1)
            value = feed.tile(turn + 1, products)
            products.weigh_values(rows.sums, weights, value, accumulate=True)
        else:
            ring.release(turn)
            if last:
                query_ring.release(0)
            ring.wait_full(turn + 1)  # or the release could count toward the slot's previous turn
        ring.release(turn + 1)
