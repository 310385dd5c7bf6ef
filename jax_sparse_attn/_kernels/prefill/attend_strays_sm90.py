"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent; stray_producer.py says how it shares out the slabs, and what the ring
guards.

    warps 0-11   three crews, one slab each. A warp gathers its own 16 query rows with cp.async,
                 a lap ahead, and moves them to registers, so crews share no barrier for queries.
    warp 12      loads keys and values; from a quantized cache, warps 12-15 widen them

Shared memory is the slots of keys and values, then each warp's query rows.
"""

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.products_sm90 import Products
from ..cache import block_loads
from ..hardware import cta, fragments, gather, mma, ptx
from ..hardware.pipeline import Ring, arrive_as_warp, make_ring
from ..variant import Variant
from . import partials, stray_producer
from .params import AttendStrays
from .stray_producer import Share

CREWS = 3
BLOCK_LOADER = 4 * CREWS  # a warp
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 152, 56  # scores and sums are never held together


class Kernel:
    threads = 128 * (CREWS + 1)
    blocks_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        self.products = products = Products(variant)
        self.slots = slots = stray_producer.slot_count(products.block_bytes)
        self.loaders = 4 if products.format else 1  # warps
        self.strip_bytes = 16 * mma.row_bytes(products.head_dim)
        tile_bytes = slots * 2 * products.block_bytes + 4 * CREWS * self.strip_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            ring: cute.struct.MemRange[Int64, block_loads.barrier_count(products, slots)]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = shared.tiles.data_ptr().toint()
        ring = make_ring(shared.ring.data_ptr(), self.slots)
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self.products, ring, 4 * CREWS, self.loaders)
        cta.publish_barriers()

        share = stray_producer.make_share(p, CREWS)
        if warp < BLOCK_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(self.products.rescaled(p), share, ring, keys, warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp < BLOCK_LOADER + self.loaders:
                stray_producer.load_blocks(
                    p, share, ring, keys, self.products, warp & 3, self.loaders
                )

    @cute.jit
    def attend(self, p: AttendStrays, share: Share, ring: Ring, keys: Int32, warp: Int32) -> None:
        products, crew, first_row = self.products, warp >> 2, (warp & 3) * 16
        tile = keys + self.slots * 2 * products.block_bytes + warp * self.strip_bytes
        row, lap, turn = first_row + (cute.arch.lane_idx() & 15), Int32(0), Int32(-1)
        current, following = share.look_up(p, 0, crew, row), share.look_up(p, 1, crew, row)
        gather.gather_strip(p.query, current.source(p, row), products.head_dim, tile)
        while share.slab(lap) < share.end_slab:
            (before, after), pairs = (
                stray_producer.slots_around(current.starts, crew),
                current.pairs,
            )
            turn = stray_producer.advance(ring, turn, before, arrive_as_warp)
            query = gather.read_strip(products.head_dim, tile)
            gather.gather_strip(p.query, following.source(p, row), products.head_dim, tile)

            key = keys + ring.slot(turn) * 2 * products.block_bytes
            scores, sums = products.scores(query, key), fragments.accumulator(products.head_dim)
            results = online_softmax.softmax_block(scores, p.scale_log2)
            weights = fragments.round_weights(scores, products.values.dtype)
            # Passes at once, but its loop ends a basic block. Without that the compiler moves the
            # softmax in among the next products, runs out of registers and serializes them.
            ptx.keep(*weights, *results[0], *results[1])
            ring.wait_full(turn)
            current, following = following, share.look_up(p, lap + 2, crew, row)
            products.weigh_values(sums, weights, key + products.block_bytes, accumulate=False)

            at = (share.slab(lap) + crew - share.first_slab) * products.rows + first_row
            live = partials.live_rows(p, first_row, pairs)
            partials.store_partials(p, sums, results, at, live, products.dtype)
            turn = stray_producer.advance(ring, turn, after, arrive_as_warp)
            lap += 1
        cute.arch.cp_async_wait_group(0)
