"""The indexer's loss, with the teacher's products on wgmma. Two CTAs share an SM."""

import functools
from collections.abc import Sequence

import cutlass
from cutlass import Int32, cute

from ..hardware import fragments, gather, ptx, wgmma
from ..hardware.swizzle import chunk_offset, swizzled_tile
from ..variant import Variant
from . import divergence
from .loss import IndexLossKernel
from .params import IndexLoss


class Kernel(IndexLossKernel):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.place_key = functools.partial(chunk_offset, self.block_size)

    def keys_are_ready(self) -> None:
        ptx.fence_async_proxy()

    def start(self, query: Sequence[Int32], keys: Int32, half: int) -> cute.Tensor:
        size = self.block_size // 2
        tile = swizzled_tile(self.dtype, keys + 128 * size * half, size, self.head_dim, 2 * size)
        wgmma.start(scores := fragments.accumulator(size), query, tile)
        return scores

    @cute.jit
    def teach(self, p: IndexLoss, keys: Int32, warp_tile: Int32, source: Int32) -> cute.Tensor:
        """Half the keys' product runs beside the other half's exponentials, a head later."""
        total, queries = fragments.zeros(self.block_size), divergence.of_halves(source)
        late, middle = fragments.accumulator(self.block_size // 2), self.block_size // 4
        late.fill(-ptx.INF)
        self.request(p, warp_tile, source, Int32(0))
        for head in cutlass.range(p.teacher_heads, unroll=1):
            lse = divergence.head_lse(p, queries, head)
            query = gather.read_panels(self.head_dim, warp_tile)
            first = self.start(query, keys, 0)
            self.request(p, warp_tile, source, head + 1)
            divergence.add_weights(total, late, middle)
            second = self.start(query, keys, 1)
            wgmma.wait(1)
            divergence.add_head(p, total, first, lse)
            while cute.arch.vote_any_sync(total[middle - 1] < 0.0):  # never; see docs/kernels.md
                total[middle - 1] = 0.0
            wgmma.wait()
            late.store(divergence.log_weights(second, p.teacher_scale_log2, lse).load())
        divergence.add_weights(total, late, middle)
        return total
