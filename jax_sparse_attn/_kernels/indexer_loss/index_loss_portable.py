"""The indexer's loss, with the teacher's products on mma.sync."""

from collections.abc import Sequence

from cutlass import Int32, cute

from ..hardware import fragments, mma
from ..variant import Variant
from .loss import IndexLossKernel


class Kernel(IndexLossKernel):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.place_key = mma.place(self.head_dim)

    def teacher_scores(self, query: Sequence[Int32], keys: Int32) -> cute.Tensor:
        scores = fragments.zeros(self.block_size)
        mma.add_transposed(scores, query, self.mma_tile(keys, self.head_dim))
        return scores
