"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent. A block takes bursts of consecutive slabs in turn with the other blocks, so
that all work on the same segment and its queries stay in L2. Three slabs, a trio, run at a time.

    warps 0-11   three crews, one slab each. A warp gathers its own 16 query rows with cp.async,
                 a trio ahead, and moves them to registers, so crews share no barrier for queries.
    warp 12      loads keys and values: at the start of a burst, and wherever a bucket begins

The one ring guards two slots of keys and values. Every crew passes through every slot, whether or
not it has a slab there. Shared memory is the two slots, then each warp's query rows.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from ..catalog import Variant
from ..common import fragments, ptx
from ..common.fragments import HALVES
from ..common.pipeline import Ring, load_block, make_ring
from ..signatures import ROUND_WORDS, SLAB_WORDS, AttendStrays
from .products import CONSUMER_REGISTERS, PRODUCER_REGISTERS, ROWS, Products

MAX_BURST = 8  # trios; longer bursts reload fewer blocks but balance worse


class Share(NamedTuple):
    """Which of the round's trios this block computes."""

    first_slab: Int32
    end_slab: Int32
    burst_shift: Int32  # log2 of the trios in a burst


class Lookup(NamedTuple):
    """What a thread reads about a trio, two trios ahead."""

    starts: Int32  # lane i: whether slab i needs a new block
    pairs: Int32  # in this crew's slab
    query: Int32  # the first query row of the pair that holds this lane's row


class Kernel:
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.crews = crews = variant.family.tiling.crews
        self.threads = 128 * (crews + 1)
        self.products = products = Products(variant)
        self.slots = slots = min(4, 64 * 1024 // products.block_bytes)
        self.slot_bytes = 2 * products.block_bytes
        self.row_bytes = 2 * products.head_dim + 16  # padded, so that ldmatrix meets every bank
        tile_bytes = slots * self.slot_bytes + crews * ROWS * self.row_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            ring: cute.struct.MemRange[Int64, 2 * slots]

        self.shared: Any = Shared
        self.shared_bytes = self.shared.size_in_bytes()

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = SmemAllocator().allocate(self.shared)
        blocks, ring = (
            shared.tiles.data_ptr().toint(),
            make_ring(shared.ring.data_ptr(), self.slots),
        )
        if cute.arch.thread_idx()[0] == 0:
            ring.initialize(4 * self.crews)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        first, end = p.this_round[1], p.this_round[ROUND_WORDS + 1]
        trios = ptx.divide(end - first, self.crews * cute.arch.grid_dim()[0])[0]
        burst = cutlass.max(1, cutlass.min(trios >> 3, p.tune >> 8))
        share = Share(first, end, cute.arch.make_warp_uniform(Int32(cute.arch.bfind(burst))))
        if warp < 4 * self.crews:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(p, share, ring, blocks, warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 4 * self.crews:
                self.load_blocks(p, share, ring, blocks)

    def first_slab(self, share: Share, trio: Int32) -> Int32:
        """Where this block's trio number `trio` begins."""
        burst = trio >> share.burst_shift
        within = trio - (burst << share.burst_shift)
        burst = burst * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        return share.first_slab + ((burst << share.burst_shift) + within) * self.crews

    @cute.jit
    def load_blocks(self, p: AttendStrays, share: Share, ring: Ring, blocks: Int32) -> None:
        """Lane i reads slab i of a burst."""
        lane, shape = cute.arch.lane_idx(), self.products.block_shape
        trio, turn = Int32(0), Int32(0)
        while self.first_slab(share, trio) < share.end_slab:
            slab = self.first_slab(share, trio) + lane
            inside = (lane < Int32(self.crews) << share.burst_shift) & (slab < share.end_slab)
            first_keys, heads, begins = [
                ptx.load_if(inside, ptx.address_of(p.slabs, slab * SLAB_WORDS + i), Int32(0))
                for i in (0, 1, 3)
            ]
            starts = cute.arch.vote_ballot_sync(begins != 0) | 1
            while starts != 0:
                source = Int32(cute.arch.bfind(starts & -starts))
                starts &= starts - 1
                first_key = cute.arch.shuffle_sync(first_keys, source)
                head = cute.arch.shuffle_sync(heads, source)
                ring.wait_empty(turn)
                with cute.arch.elect_one():
                    full, key = ring.full(turn), blocks + ring.slot(turn) * self.slot_bytes
                    value = key + self.products.block_bytes
                    cute.arch.mbarrier_arrive_and_expect_tx(full, self.slot_bytes)
                    load_block(p.key_map, first_key, shape[0], head, shape, key, full)
                    load_block(p.value_map, first_key, shape[0], head, shape, value, full)
                turn += 1
            trio += Int32(1) << share.burst_shift

    def look_up(self, p: AttendStrays, share: Share, trio: Int32, warp: Int32) -> Lookup:
        lane, first = cute.arch.lane_idx(), self.first_slab(share, trio)
        slab, in_trio = first + (warp >> 2), (lane < self.crews) & (first + lane < share.end_slab)
        opens_burst = (lane == 0) & (trio & ((Int32(1) << share.burst_shift) - 1) == 0)
        begins = ptx.address_of(p.slabs, (first + lane) * SLAB_WORDS + 3)
        place = cutlass.min(gathered_row(p, warp)[0], p.crew_tokens - 1)
        query = ptx.address_of(p.slab_queries, slab * p.crew_tokens + place)
        pairs = ptx.address_of(p.slabs, slab * SLAB_WORDS + 2)
        return Lookup(
            ptx.load_if(in_trio & ~opens_burst, begins, Int32(opens_burst)),
            ptx.load_if(slab < share.end_slab, pairs, Int32(0)),
            ptx.load_if(slab < share.end_slab, query, Int32(0)),
        )

    def gather_queries(self, p: AttendStrays, found: Lookup, warp: Int32, tile: Int32) -> None:
        """Start copying the warp's rows, in 16-byte chunks. Padding copies row 0."""
        lane, chunks = cute.arch.lane_idx(), self.products.head_dim // 8
        place, head = gathered_row(p, warp)
        sources = ptx.select(place < found.pairs, found.query + head, 0)
        for first in range(0, 16, 32 // chunks):
            row, chunk = first + ptx.divide(lane, chunks)[0], lane & (chunks - 1)
            source = Int64(cute.arch.shuffle_sync(sources, row)) * (16 * chunks) + 16 * chunk
            ptx.copy_async(tile + row * self.row_bytes + 16 * chunk, p.query + source)
        cute.arch.cp_async_commit_group()

    def read_queries(self, tile: Int32) -> list[Int32]:
        """Wait for the gathered rows, and move them to registers as the A operand."""
        lane, chunks = cute.arch.lane_idx(), self.products.head_dim // 8
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_warp()
        words = []
        for first in range(0, chunks, 2):
            chunk = first + (lane >> 4)
            words += ptx.load_matrices(tile + (lane & 15) * self.row_bytes + 16 * chunk)
        cute.arch.sync_warp()
        return words

    @cute.jit
    def advance(self, ring: Ring, turn: Int32, starts: Int32) -> Int32:
        """Move on by one slot for each bit of `starts`."""
        for _ in cutlass.range(cute.arch.popc(starts), unroll=1):
            if turn >= 0:
                ring.release(turn)
            turn += 1
            ring.wait_full(turn)
        return turn

    @cute.jit
    def attend(self, p: AttendStrays, share: Share, ring: Ring, blocks: Int32, warp: Int32) -> None:
        products, crew = self.products, warp >> 2
        tile = blocks + self.slots * self.slot_bytes + warp * 16 * self.row_bytes
        trio, turn = Int32(0), Int32(-1)
        current, following = self.look_up(p, share, 0, warp), self.look_up(p, share, 1, warp)
        self.gather_queries(p, current, warp, tile)
        while self.first_slab(share, trio) < share.end_slab:
            starts, pairs = cute.arch.vote_ballot_sync(current.starts != 0), current.pairs
            turn = self.advance(ring, turn, starts & ((2 << crew) - 1))
            query = self.read_queries(tile)
            self.gather_queries(p, following, warp, tile)
            current, following = following, self.look_up(p, share, trio + 2, warp)

            key = blocks + ring.slot(turn) * self.slot_bytes
            scores, sums = products.scores(query, key), products.accumulator(products.head_dim)
            results = fragments.softmax_block(scores, p.scale_log2)
            weights = fragments.round_weights(scores, products.dtype)
            products.weigh_values(sums, weights, key + products.block_bytes, accumulate=False)

            row = (warp & 3) * 16 + (cute.arch.lane_idx() >> 2)
            live = [row + 8 * half < pairs * p.group for half in HALVES]
            row += (self.first_slab(share, trio) + crew - share.first_slab) * ROWS
            fragments.store_partials(p, sums, results, row, live, products.dtype)
            turn = self.advance(ring, turn, starts >> (crew + 1))
            trio += 1
        cute.arch.cp_async_wait_group(0)


def gathered_row(p: AttendStrays, warp: Int32) -> tuple[Int32, Int32]:
    """The slab row whose source this lane knows, as a pair's place and a head of the group."""
    return ptx.divide((warp & 3) * 16 + (cute.arch.lane_idx() & 15), p.group)
