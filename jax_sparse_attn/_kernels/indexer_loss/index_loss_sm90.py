"""The indexer's loss, with the teacher's products on wgmma. Two CTAs share an SM."""

import functools
from collections.abc import Sequence

from cutlass import Int32, cute

from ..hardware import fragments, ptx, wgmma
from ..hardware.swizzle import chunk_offset, swizzled_tile
from ..variant import Variant
from .loss import IndexLossKernel


class Kernel(IndexLossKernel):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.place_key = functools.partial(chunk_offset, self.block_size)

    def keys_are_ready(self) -> None:
        ptx.fence_async_proxy()

    def teacher_scores(self, query: Sequence[Int32], keys: Int32) -> cute.Tensor:
        scores = fragments.accumulator(self.block_size)
        wgmma.start(scores, query, swizzled_tile(self.dtype, keys, self.block_size, self.head_dim))
        wgmma.wait()
        return scores
