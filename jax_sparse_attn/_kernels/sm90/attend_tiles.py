"""Query-stationary attention: a tile walks its steps, merges its strays and writes the results.

The grid is persistent, with four warpgroups in a block.

    warps 0-11   three crews of 64 rows. Each runs product, softmax, product in series and skips
                 the steps that it does not want; the other two keep the tensor cores busy.
    warp 12      claims tiles, announces their runs and loads keys and values (common/runs.py)
    warps 13-15  load one crew's queries each

    ring         guards                               full after       empty after
    run_ring     the description of a run             warp 12          the other 15 warps
    block_ring   a tile of keys (and its step)        its TMA load     the 12 crew warps
                 or of values
    query ring   one crew's queries, in one slot      its TMA load     the crew's last Q @ K.T

Shared memory is the three query tiles, then the ring of blocks.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..catalog import Variant
from ..common import fragments, ptx
from ..common.fragments import HALVES, Rows
from ..common.pipeline import SWIZZLE_CHANNELS, Ring, load_box, make_ring
from ..common.runs import Feed, Run, produce_runs
from ..signatures import AttendTiles
from .products import CONSUMER_REGISTERS, PRODUCER_REGISTERS, ROWS, Products

RUN_SLOTS = 4
BLOCK_RING_BYTES = 160 * 1024  # two and a half steps of the largest blocks


class Kernel:
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.tiling = tiling = variant.family.tiling
        self.crews, self.threads = tiling.crews, 128 * (tiling.crews + 1)
        self.products = products = Products(variant)
        self.slots = slots = min(8, BLOCK_RING_BYTES // products.block_bytes)
        tile_bytes = tiling.crews * products.query_bytes + slots * products.block_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            steps: cute.struct.MemRange[Int32, slots * tiling.step_words]
            runs: cute.struct.MemRange[Int32, RUN_SLOTS * len(Run._fields)]
            run_ring: cute.struct.MemRange[Int64, 2 * RUN_SLOTS]
            block_ring: cute.struct.MemRange[Int64, 2 * slots]
            query_rings: cute.struct.MemRange[Int64, 2 * tiling.crews]

        self.shared: Any = Shared
        self.shared_bytes = self.shared.size_in_bytes()

    @cute.jit
    def run(self, p: AttendTiles) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared, query_bytes = SmemAllocator().allocate(self.shared), self.products.query_bytes
        queries, query_rings = shared.tiles.data_ptr().toint(), shared.query_rings.data_ptr()
        feed = Feed(
            make_ring(shared.run_ring.data_ptr(), RUN_SLOTS),
            shared.runs.get_tensor(cute.make_layout((len(Run._fields), RUN_SLOTS))),
            make_ring(shared.block_ring.data_ptr(), self.slots),
            shared.steps.get_tensor(cute.make_layout((self.tiling.step_words, self.slots))),
            queries + self.crews * query_bytes,
        )
        if cute.arch.thread_idx()[0] == 0:
            feed.run_ring.initialize(5 * self.crews)
            feed.block_ring.initialize(4 * self.crews)
            for i in range_constexpr(self.crews):
                make_ring(query_rings + 2 * i, 1).initialize(4)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        crew = ptx.select(warp < 4 * self.crews, warp >> 2, warp - 4 * self.crews - 1)
        query_ring, query = make_ring(query_rings + 2 * crew, 1), queries + crew * query_bytes
        if warp < 4 * self.crews:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(p, feed, query_ring, query, crew)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 4 * self.crews:
                produce_runs(p, feed, self.crews, self.products.block_shape)
            else:
                self.load_queries(p, feed, query_ring, query, crew)

    @cute.jit
    def load_queries(
        self, p: AttendTiles, feed: Feed, ring: Ring, query: Int32, crew: Int32
    ) -> None:
        turn = Int32(0)
        while feed.await_steps(turn) >= 0:
            run = feed.read_run(turn)
            feed.run_ring.release(turn)
            ring.wait_empty(turn)
            with cute.arch.elect_one():
                size = 2 * self.products.head_dim * p.group * p.crew_tokens
                cute.arch.mbarrier_arrive_and_expect_tx(ring.full(turn), size)
                head, token = run.kv_head * p.group, run.first_query + crew * p.crew_tokens
                for i in range_constexpr(self.products.head_dim // SWIZZLE_CHANNELS):
                    at, panel = (i * SWIZZLE_CHANNELS, head, token), query + i * ROWS * 128
                    load_box(p.query_map, at, panel, ring.full(turn))
            turn += 1

    def own_rows(
        self, p: AttendTiles, run: Run, crew: Int32
    ) -> tuple[list[Int32], list[Int32], list[Boolean]]:
        """For both halves: the token in the tile, the head in the group, and if it is the run's."""
        tokens, heads, live = [], [], []
        for member, head in crew_members(p):
            token = crew * p.crew_tokens + member
            tokens.append(token)
            heads.append(head)
            live.append((member < p.crew_tokens) & (token >= run.begin) & (token < run.end))
        return tokens, heads, live

    @cute.jit
    def attend(self, p: AttendTiles, feed: Feed, ring: Ring, query: Int32, crew: Int32) -> None:
        turn, block_turn = Int32(0), Int32(0)
        steps = feed.await_steps(turn)
        while steps >= 0:
            run = feed.read_run(turn)
            tokens, _, live = self.own_rows(p, run, crew)
            visible = [
                ptx.load_if(
                    live[h], ptx.address_of(p.visible, run.first_query + tokens[h]), Int32(0)
                )
                for h in HALVES
            ]
            rows = fragments.empty_rows(self.products.accumulator(self.products.head_dim))
            ring.wait_full(turn)
            if steps == 0:
                ring.release(turn)
            # Merging waits on memory, so the crews do it at different times.
            merge_step = ptx.divide(steps * (crew + 1), self.crews + 1)[0]
            if p.tune & 1 != 0:
                merge_step = steps
            for step in cutlass.range(steps + 1, unroll=1):
                if step == merge_step:
                    self.merge(p, feed.read_run(turn), crew, rows)
                if step < steps:
                    last = step == steps - 1
                    self.step(p, feed, block_turn, ring, query, crew, rows, visible, last)
                    block_turn += 2
            run = feed.read_run(turn)  # again, rather than held in registers all the while
            feed.run_ring.release(turn)
            self.finish(p, run, crew, rows)
            turn += 1
            steps = feed.await_steps(turn)

    @cute.jit
    def step(
        self,
        p: AttendTiles,
        feed: Feed,
        turn: Int32,
        query_ring: Ring,
        query: Int32,
        crew: Int32,
        rows: Rows,
        visible: list[Int32],
        last: Boolean,
    ) -> None:
        products, ring = self.products, feed.block_ring
        ring.wait_full(turn)
        slot = ring.slot(turn)
        block = feed.steps[0, slot]
        low, high = feed.steps[2 + 2 * crew, slot], feed.steps[3 + 2 * crew, slot]
        if cute.arch.vote_any_sync(low | high != 0):
            scores = products.scores(query, feed.blocks + slot * products.block_bytes)
            ring.release(turn)
            if last:
                query_ring.release(0)
            mask = Int64(high) << 32 | Int64(cutlass.Uint32(low))
            wanted = [Int32(mask >> member) & 1 != 0 for member, _ in crew_members(p)]
            limits = [keys - block * products.block_size for keys in visible]
            fragments.softmax_step(rows, scores, wanted, limits, p.scale_log2)
            weights = fragments.round_weights(scores, products.dtype)
            ring.wait_full(turn + 1)
            value = feed.blocks + ring.slot(turn + 1) * products.block_bytes
            products.weigh_values(rows.sums, weights, value, accumulate=True)
        else:
            ring.release(turn)
            if last:
                query_ring.release(0)
            ring.wait_full(turn + 1)  # or the release could count toward the slot's previous turn
        ring.release(turn + 1)

    def merge(self, p: AttendTiles, run: Run, crew: Int32, rows: Rows) -> None:
        tokens, heads, live = self.own_rows(p, run, crew)
        slots = [run.first_slot + token for token in tokens]
        offsets = [head - p.this_round[1] * ROWS for head in heads]
        fragments.merge_strays(p, rows, slots, live, offsets, self.products.dtype)

    def finish(self, p: AttendTiles, run: Run, crew: Int32, rows: Rows) -> None:
        tokens, heads, live = self.own_rows(p, run, crew)
        query_heads = p.kv_heads * p.group
        heads = [run.kv_head * p.group + head for head in heads]
        sinks = [ptx.load(p.sinks + Int64(run.batch * query_heads + n) * 4, Float32) for n in heads]
        for half in HALVES:
            row = (run.first_query + tokens[half]) * query_heads + heads[half]
            fragments.store_output(p, rows, half, row, sinks[half], live[half], self.products.dtype)


def crew_members(p: AttendTiles) -> list[tuple[Int32, Int32]]:
    """For both of a thread's rows: which token of the crew, and which head of the group."""
    thread = cute.arch.thread_idx()[0]
    first = (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
    return [ptx.divide(first + 8 * half, p.group) for half in HALVES]
