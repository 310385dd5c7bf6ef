"""Block selection: dot products, each block's maximum and a running top-k, in one pass.

warps 0-11   three consumers of 64 rows, with their queries in registers
warp 12      loads keys (sweep.py)
warps 13-15  dequantize them, if they are fp8
"""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from ..attention.products_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Products
from ..cache import block_loads
from ..hardware import cta, ptx
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import make_pipeline
from ..variant import Variant
from . import ranking
from .params import ScoreBlocks
from .sweep import STAGES, Keys, SweepKernel

CONSUMERS = 3
DEQUANTIZERS = WARPGROUP - 1  # the last warpgroup, but for the warp that loads


class Kernel(SweepKernel, Products):
    threads = 128 * (CONSUMERS + 1)
    tile_rows = 64 * CONSUMERS

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        size, barriers = STAGES * self.block_bytes, block_loads.barrier_count(self, STAGES)

        @cute.struct
        class Shared:
            tiles: cute.struct.Align[cute.struct.MemRange[cutlass.Uint8, size], 1024]
            holes: cute.struct.MemRange[Int32, STAGES]
            pipeline: cute.struct.MemRange[Int64, barriers]

        self.shared, self.shared_bytes = Shared, ptx.struct_bytes(Shared)

    @cute.jit
    def sweep(self, p: ScoreBlocks) -> None:
        warp = cta.warp_number()
        shared = SmemAllocator().allocate(self.shared)
        keys = Keys(
            make_pipeline(shared.pipeline.data_ptr(), STAGES),
            shared.tiles.data_ptr().toint(),
            shared.holes.get_tensor(cute.make_layout(STAGES)),
        )
        tile = ranking.locate_tile(p, ranking.this_split(p).tile, self.tile_rows)
        consumers = (tile.end_row - tile.first_row + 63) >> 6  # the others have no rows
        if cute.arch.thread_idx()[0] == 0:
            block_loads.initialize(self, keys.pipeline, WARPGROUP * consumers, DEQUANTIZERS)
        cta.publish_barriers()

        if warp < 4 * CONSUMERS:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if warp < 4 * consumers:
                query = ranking.load_queries(p, tile, 16 * warp, self.head_dim)
                self.rank(p, tile, keys, 16 * warp, query)
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp & 3 == 0:
                self.load_keys(p, tile, keys)
            elif const_expr(self.quantized):
                self.dequantize_keys(p, tile, keys, (warp & 3) - 1, DEQUANTIZERS)

    def step_maxima(
        self, query: list[Int32], keys: Keys, turn: Int32, limit: Int32, holes: Int32
    ) -> list[list[Float32]]:
        scores = self.scores(query, self.key_tile(keys, turn))
        keys.pipeline.release(turn)
        ranking.hide_keys(scores, 0, limit, holes)
        return [ranking.largest(scores, first) for first in (0, 64)]
