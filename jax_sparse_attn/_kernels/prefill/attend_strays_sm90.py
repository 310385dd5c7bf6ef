"""Key-stationary attention: hold one block, gather the queries that chose it, write partials.

The grid is persistent; stray_producer.py says how it shares out the gathered tiles, and what the
pipeline guards.

    warps 0-11   three consumers, with a gathered tile each. A warp gathers its own 16 rows with
                 cp.async, a lap ahead, and moves them to registers, so queries need no barrier.
    warp 12      the producer warp: loads keys and values. From a quantized cache, warps 12-15
                 dequantize them.

Shared memory is the stages of keys and values, then each warp's query rows.
"""

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from ..attention.fp8_products_sm90 import products_for
from ..cache import block_loads
from ..hardware import cta, fragments, gather, ptx, wgmma
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_as_warp, make_pipeline
from ..variant import Variant
from . import partials, stray_producer
from .params import AttendStrays
from .stray_producer import Share

CONSUMERS = 3
BLOCK_LOADER = WARPGROUP * CONSUMERS  # a warp
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 152, 56  # scores and accumulators are never held together


class Kernel:
    threads = 128 * (CONSUMERS + 1)
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        self.products = products = products_for(variant)
        self.stages = stages = stray_producer.stage_count(products.block_bytes)
        self.loaders = WARPGROUP if products.quantized else 1  # warps
        self.warp_tile_bytes = 32 * products.query_width
        tile_bytes = stages * 2 * products.block_bytes + 4 * CONSUMERS * self.warp_tile_bytes

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, tile_bytes], 1024]
            pipeline: cute.struct.MemRange[Int64, block_loads.barrier_count(products, stages)]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def run(self, p: AttendStrays) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = shared.tiles.data_ptr().toint()
        pipeline = make_pipeline(shared.pipeline.data_ptr(), self.stages)
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self.products, pipeline, WARPGROUP * CONSUMERS, self.loaders)
        cta.publish_barriers()

        share = stray_producer.make_share(p, CONSUMERS)
        if warp < BLOCK_LOADER:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.attend(self.products.rescaled(p), share, pipeline, keys, warp)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp < BLOCK_LOADER + self.loaders:
                stray_producer.load_blocks(
                    p, share, pipeline, keys, self.products, warp & 3, self.loaders
                )

    @cute.jit
    def attend(
        self, p: AttendStrays, share: Share, pipeline: Pipeline, keys: Int32, warp: Int32
    ) -> None:
        products, consumer, first_row = self.products, warp >> 2, (warp & 3) * 16
        tile = keys + self.stages * 2 * products.block_bytes + warp * self.warp_tile_bytes
        row, lap, turn = first_row + (cute.arch.lane_idx() & 15), Int32(0), Int32(-1)
        current, following = share.look_up(p, 0, consumer, row), share.look_up(p, 1, consumer, row)
        gather.gather_panels(p.query, current.source(p, row), products.query_width, tile)
        while share.gathered_tile(lap) < share.end_gathered_tile:
            (before, after), pairs = (
                stray_producer.stages_around(current.starts, consumer),
                current.pairs,
            )
            turn = stray_producer.advance(pipeline, turn, before, arrive_as_warp)
            query = gather.read_panels(products.query_width, tile)
            key = keys + pipeline.stage(turn) * 2 * products.block_bytes
            scores = products.start_scores(query, key)
            gather.gather_panels(p.query, following.source(p, row), products.query_width, tile)
            wgmma.wait()
            acc_o = fragments.accumulator(products.head_dim)
            weights, results = products.weigh_block(scores, p.scale_log2)
            # Passes at once, but its loop ends a basic block. Without that the compiler moves the
            # softmax in among the next products, runs out of registers and serializes them.
            ptx.keep(*weights, *results[0], *results[1])
            pipeline.wait_full(turn)
            current, following = following, share.look_up(p, lap + 2, consumer, row)
            products.weigh_values(acc_o, weights, key + products.block_bytes)

            at = (
                share.gathered_tile(lap) + consumer - share.first_gathered_tile
            ) * products.rows + first_row
            live = partials.live_rows(p, first_row, pairs)
            partials.store_partials(p, acc_o, results, at, live, products.dtype)
            turn = stray_producer.advance(pipeline, turn, after, arrive_as_warp)
            lap += 1
        cute.arch.cp_async_wait_group(0)
