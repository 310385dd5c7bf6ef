"""The indexer's loss, with the teacher's products on mma.sync."""

import cutlass
from cutlass import Int32, cute

from ..hardware import fragments, gather, mma
from ..variant import Variant
from . import divergence
from .loss import IndexLossKernel
from .params import IndexLoss


class Kernel(IndexLossKernel):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.place_key = mma.place(self.head_dim)

    @cute.jit
    def teach(self, p: IndexLoss, keys: Int32, warp_tile: Int32, source: Int32) -> cute.Tensor:
        total, queries = fragments.zeros(self.block_size), divergence.of_halves(source)
        self.request(p, warp_tile, source, Int32(0))
        for head in cutlass.range(p.teacher_heads, unroll=1):
            lse = divergence.head_lse(p, queries, head)
            query, scores = (
                gather.read_panels(self.head_dim, warp_tile),
                fragments.zeros(self.block_size),
            )
            self.request(p, warp_tile, source, head + 1)
            mma.add_transposed(scores, query, self.mma_tile(keys, self.head_dim))
            divergence.add_head(p, total, scores, lse)
        return total
