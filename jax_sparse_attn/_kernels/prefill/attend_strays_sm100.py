"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent; stray_producer.py says how it shares out the slabs. While one crew's softmax
runs, the tensor core works for the other.

    warps 0-7    two crews, one slab of 128 rows each. A warp gathers its 32 query rows with
                 cp.async, a lap ahead, then does their softmax and writes their partial results.
    warps 8, 9   issue one crew's products each
    warp 10      loads keys and values
    warp 11      owns the tensor memory; from a quantized cache, both widen the keys and values

    ring       guards                        full after        empty after
    ring       a slot of keys and values     its TMA loads     both issuers' products
    handoff    one crew's queries and        Q @ K.T, and      the crew has its queries in place,
               tensor memory                 then P @ V        and then its weights

Shared memory is the slots, then the two query tiles.
"""

import cutlass
from cutlass import Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.products_sm100 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products
from ..cache import block_loads
from ..hardware import cta, gather, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.pipeline import Ring, make_ring
from ..hardware.swizzle import chunk_offset
from ..hardware.tensor_memory import STRIPS
from ..variant import Variant
from . import partials, stray_producer
from .params import AttendStrays
from .stray_producer import Lookup, Share

CREWS = 2
ISSUER, BLOCK_LOADER, OWNER = 8, 10, 11  # warps


class Kernel:
    threads = 128 * (CREWS + 1)
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        self.products = products = Products(variant)
        self.slots = slots = stray_producer.slot_count(products.block_bytes)
        self.loaders = 2 if products.format else 1  # warps
        tile_bytes = slots * 2 * products.block_bytes + CREWS * products.query_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            ring: cute.struct.MemRange[Int64, block_loads.barrier_count(products, slots)]
            handoffs: cute.struct.MemRange[Int64, 2 * CREWS]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys, handoffs = shared.tiles.data_ptr().toint(), shared.handoffs.data_ptr()
        ring = make_ring(shared.ring.data_ptr(), self.slots)
        allocation = shared.tensor_memory.get_tensor(cute.make_layout(1))
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self.products, ring, CREWS, self.loaders)
            for i in range_constexpr(CREWS):
                make_ring(handoffs + 2 * i, 1).initialize(4)
        base = tmem.allocate(allocation, warp, OWNER)

        crew = ptx.select(warp < ISSUER, warp >> 2, warp & 1)
        address, handoff = base + crew * tmem.CREW_COLUMNS, make_ring(handoffs + 2 * crew, 1)
        queries = keys + self.slots * 2 * self.products.block_bytes
        query = queries + crew * self.products.query_bytes
        if warp < ISSUER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(
                self.products.rescaled(p),
                stray_producer.make_share(p, CREWS),
                handoff,
                address,
                query,
                warp,
            )
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            share = stray_producer.make_share(p, CREWS)
            if warp < BLOCK_LOADER:
                self.issue(p, share, ring, keys, handoff, address, query, crew)
            elif warp < BLOCK_LOADER + self.loaders:
                stray_producer.load_blocks(
                    p, share, ring, keys, self.products, warp & 1, self.loaders
                )
            tmem.sync_threads()
            if warp == OWNER:
                tmem.free(base)

    @cute.jit
    def issue(
        self,
        p: AttendStrays,
        share: Share,
        ring: Ring,
        keys: Int32,
        handoff: Ring,
        address: Int32,
        query: Int32,
        crew: Int32,
    ) -> None:
        lap, turn, starts = Int32(0), Int32(-1), share.starts(p, 0)
        while share.slab(lap) < share.end_slab:
            before, after = stray_producer.slots_around(starts, crew)
            starts = share.starts(p, lap + 1)
            turn = stray_producer.advance(ring, turn, before, tmem.commit)
            key = keys + ring.slot(turn) * 2 * self.products.block_bytes
            tmem.await_crew(handoff, 2 * lap + 1)
            self.products.scores(address, query, key)
            tmem.commit(handoff.full(0))
            tmem.await_crew(handoff, 2 * lap + 2)
            self.products.weigh_values(address, key + self.products.block_bytes, False)
            tmem.commit(handoff.full(0))
            turn = stray_producer.advance(ring, turn, after, tmem.commit)
            lap += 1
        # No commit may still be on its way to shared memory when the block ends.
        tmem.await_crew(handoff, 2 * lap + 1)
        tmem.commit(handoff.full(0))
        handoff.wait_full(2 * lap)

    def gather_queries(
        self, p: AttendStrays, found: Lookup, first_row: Int32, query: Int32
    ) -> None:
        def place(row: Int32, chunk: Int32) -> Int32:
            return query + chunk_offset(self.products.rows, first_row + row, chunk)

        sources = found.source(p, first_row + cute.arch.lane_idx())
        gather.gather_rows([p.query], sources, 32, self.products.head_dim, place)
        cute.arch.cp_async_commit_group()

    def hand_over_queries(self, handoff: Ring) -> None:
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()  # the tensor core reads what cp.async wrote
        tmem.hand_over(handoff)

    @cute.jit
    def attend(
        self,
        p: AttendStrays,
        share: Share,
        handoff: Ring,
        address: Int32,
        query: Int32,
        warp: Int32,
    ) -> None:
        products, crew, first_row = self.products, warp >> 2, (warp & 3) * 32
        row, lap = first_row + cute.arch.lane_idx(), Int32(0)
        addresses = [tmem.strip_address(address, first_row + 16 * i) for i in STRIPS]
        current, following = share.look_up(p, 0, crew, row), share.look_up(p, 1, crew, row)
        self.gather_queries(p, current, first_row, query)
        self.hand_over_queries(handoff)
        while share.slab(lap) < share.end_slab:
            pairs = current.pairs
            tmem.await_issuer(handoff, 2 * lap)
            self.gather_queries(p, following, first_row, query)
            current, following = following, share.look_up(p, lap + 2, crew, row)
            scores, results = tmem.load(addresses, products.block_size), []
            for i in range_constexpr(len(STRIPS)):
                results.append(online_softmax.softmax_block(scores[i], p.scale_log2))
                tmem.store_weights(addresses[i], scores[i], products.values.dtype)
            tmem.await_stores()
            tmem.hand_over(handoff)

            tmem.await_issuer(handoff, 2 * lap + 1)
            sums = tmem.load([at + tmem.SUMS for at in addresses], products.head_dim)
            self.hand_over_queries(handoff)
            slab_row = (share.slab(lap) + crew - share.first_slab) * products.rows
            for i in range_constexpr(len(STRIPS)):
                live = partials.live_rows(p, first_row + 16 * i, pairs)
                at = slab_row + first_row + 16 * i
                partials.store_partials(p, sums[i], results[i], at, live, products.dtype)
            lap += 1
