"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent; stray_producer.py says how it shares out the gathered tiles. While one
consumer's softmax runs, the tensor core works for the other.

    warps 0-7    two consumers, with a gathered tile of 128 rows each. A warp gathers its 32 rows
                 with cp.async, a lap ahead, then does their softmax and writes their partials.
    warps 8, 9   MMA warps, one for each consumer
    warp 10      the producer warp: loads keys and values
    warp 11      owns the tensor memory
    warps 12-15  only with a quantized cache: they take warp 10's place, and dequantize

    pipeline   guards                       full after      empty after
    pipeline   a stage of keys and values   its TMA loads   both MMA warps' products
    handoff    one consumer's queries and   Q @ K.T, and    the consumer has its queries in place,
               tensor memory                then P @ V      and then its weights

Shared memory is the stages, then the two query tiles.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..attention import online_softmax
from ..attention.online_softmax_sm100 import exponentiate
from ..attention.products_sm100 import (
    ACC_O,
    CONSUMER_COLUMNS,
    Products,
)
from ..cache import block_loads
from ..hardware import cta, gather, ptx
from ..hardware import tensor_memory as tmem
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import BULK, Pipeline, make_pipeline
from ..hardware.swizzle import chunk_offset
from ..hardware.tensor_memory import WARP_TILES
from ..variant import Variant
from . import partials, stray_producer
from .params import AttendStrays
from .stray_producer import Lookup, Share

CONSUMERS = 2
MMA_WARP = WARPGROUP * CONSUMERS  # the first, with one for each consumer
BLOCK_LOADER = MMA_WARP + CONSUMERS
OWNER = BLOCK_LOADER + 1
CONSUMER_REGISTERS = 216


class Kernel:
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        self.products = products = Products(variant)
        self.stages = stages = stray_producer.stage_count(products.block_bytes)
        self.loaders = (
            range(OWNER + 1, OWNER + 5) if products.quantized else range(BLOCK_LOADER, OWNER)
        )
        tile_bytes = stages * 2 * products.block_bytes + CONSUMERS * products.query_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            pipeline: cute.struct.MemRange[Int64, block_loads.barrier_count(products, stages)]
            handoffs: cute.struct.MemRange[Int64, 2 * CONSUMERS]
            tensor_memory: cute.struct.MemRange[Int32, 1]

        self.producer_registers = 40 if products.quantized else 72
        self.keys = range(products.block_size)
        self.threads = self.products.threads
        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys, handoffs = shared.tiles.data_ptr().toint(), shared.handoffs.data_ptr()
        pipeline = make_pipeline(shared.pipeline.data_ptr(), self.stages)
        allocation = shared.tensor_memory.get_tensor(cute.make_layout(1))
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self.products, pipeline, CONSUMERS * BULK, len(self.loaders))
            for i in range_constexpr(CONSUMERS):
                make_pipeline(handoffs + 2 * i, 1).initialize(WARPGROUP)
        base = tmem.allocate(allocation, warp, OWNER)

        consumer = ptx.select(warp < MMA_WARP, warp >> 2, warp & 1)
        address, handoff = (
            base + consumer * CONSUMER_COLUMNS,
            make_pipeline(handoffs + 2 * consumer, 1),
        )
        queries = keys + self.stages * 2 * self.products.block_bytes
        query = queries + consumer * self.products.query_bytes
        if warp < MMA_WARP:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(
                self.products.rescaled(p),
                stray_producer.make_share(p, CONSUMERS),
                handoff,
                address,
                query,
                warp,
            )
            tmem.sync_threads()
        else:
            cute.arch.setmaxregister_decrease(self.producer_registers)
            share = stray_producer.make_share(p, CONSUMERS)
            if warp < BLOCK_LOADER:
                self.issue(p, share, pipeline, keys, handoff, address, query, consumer)
            elif (warp >= self.loaders.start) & (warp < self.loaders.stop):
                stray_producer.load_blocks(
                    p, share, pipeline, keys, self.products, warp & 3, len(self.loaders)
                )
            tmem.sync_threads()
            if warp == OWNER:
                tmem.free(base)

    @cute.jit
    def issue(
        self,
        p: AttendStrays,
        share: Share,
        pipeline: Pipeline,
        keys: Int32,
        handoff: Pipeline,
        address: Int32,
        query: Int32,
        consumer: Int32,
    ) -> None:
        lap, turn, starts = Int32(0), Int32(-1), share.starts(p, 0)
        while share.gathered_tile(lap) < share.end_gathered_tile:
            before, after = stray_producer.stages_around(starts, consumer)
            starts = share.starts(p, lap + 1)
            turn = stray_producer.advance(pipeline, turn, before, tmem.commit)
            key = keys + pipeline.stage(turn) * 2 * self.products.block_bytes
            tmem.await_consumer(handoff, 2 * lap + 1)
            self.products.scores(address, query, key, self.keys)
            tmem.commit(handoff.full(0))
            tmem.await_consumer(handoff, 2 * lap + 2)
            value = key + self.products.block_bytes
            self.products.weigh_values(address, value, self.keys, False)
            tmem.commit(handoff.full(0))
            turn = stray_producer.advance(pipeline, turn, after, tmem.commit)
            lap += 1
        # No commit may still be on its way to shared memory when the CTA ends.
        tmem.await_consumer(handoff, 2 * lap + 1)
        tmem.commit(handoff.full(0))
        handoff.wait_full(2 * lap)

    def gather_queries(
        self, p: AttendStrays, found: Lookup, first_row: Int32, query: Int32
    ) -> None:
        def place(row: Int32, chunk: Int32) -> Int32:
            return query + chunk_offset(self.products.rows, first_row + row, chunk)

        sources = found.source(p, first_row + cute.arch.lane_idx())
        gather.gather_rows([p.query], sources, 32, self.products.query_width, place)
        cute.arch.cp_async_commit_group()

    def write_weights(
        self, p: AttendStrays, scores: cute.Tensor, address: Int32
    ) -> list[tuple[Float32, Float32]]:
        """Return each row's `normalizer`."""
        row_maxes, biases = online_softmax.block_biases(scores, p.scale_log2)
        dtype = self.products.values.dtype
        words, row_sums = exponentiate(scores, p.scale_log2, biases, self.keys, dtype)
        tmem.store_operand(address, words)
        return [online_softmax.normalizer(*row) for row in zip(row_maxes, row_sums, strict=True)]

    def hand_over_queries(self, handoff: Pipeline) -> None:
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()  # the tensor core reads what cp.async wrote
        tmem.hand_over(handoff)

    @cute.jit
    def attend(
        self,
        p: AttendStrays,
        share: Share,
        handoff: Pipeline,
        address: Int32,
        query: Int32,
        warp: Int32,
    ) -> None:
        products, consumer, first_row = self.products, warp >> 2, (warp & 3) * 32
        row, lap = first_row + cute.arch.lane_idx(), Int32(0)
        addresses = [tmem.warp_tile_address(address, first_row + 16 * i) for i in WARP_TILES]
        current, following = share.look_up(p, 0, consumer, row), share.look_up(p, 1, consumer, row)
        self.gather_queries(p, current, first_row, query)
        self.hand_over_queries(handoff)
        while share.gathered_tile(lap) < share.end_gathered_tile:
            pairs = current.pairs
            tmem.await_mma_warp(handoff, 2 * lap)
            self.gather_queries(p, following, first_row, query)
            current, following = following, share.look_up(p, lap + 2, consumer, row)
            scores, results = tmem.load(addresses, products.block_size), []
            for i in range_constexpr(len(WARP_TILES)):
                results.append(self.write_weights(p, scores[i], addresses[i]))
            tmem.await_stores()
            tmem.hand_over(handoff)

            tmem.await_mma_warp(handoff, 2 * lap + 1)
            acc_o = tmem.load([at + ACC_O for at in addresses], products.head_dim)
            self.hand_over_queries(handoff)
            gathered_tile_row = (
                share.gathered_tile(lap) + consumer - share.first_gathered_tile
            ) * products.rows
            for i in range_constexpr(len(WARP_TILES)):
                live = partials.live_rows(p, first_row + 16 * i, pairs)
                at = gathered_tile_row + first_row + 16 * i
                partials.store_partials(p, acc_o[i], results[i], at, live, products.dtype)
            lap += 1
