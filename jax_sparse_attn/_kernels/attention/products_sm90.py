"""The two matrix products of attention, for one warpgroup and its 64 rows."""

from collections.abc import Sequence

from cutlass import Int32, cute

from ..cache.tiles import SwizzledTiles
from ..hardware import fragments, wgmma

# 65,536 registers: three warpgroups that compute, and one that loads.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 160, 32


class Products(SwizzledTiles):
    def scores(self, query: Int32 | Sequence[Int32], key: Int32) -> cute.Tensor:
        """Q @ K.T, for queries at a shared-memory address or in registers."""
        result = fragments.accumulator(self.block_size)
        a = query if isinstance(query, Sequence) else self.tile(query, self.rows)
        wgmma.start(result, a, self.tile(key, self.block_size))
        wgmma.wait()
        return result

    def weigh_values(
        self, acc_o: cute.Tensor, weights: Sequence[Int32], value: Int32, accumulate: bool
    ) -> None:
        """`acc_o` (+)= P @ V."""
        wgmma.start(acc_o, weights, self.transposed_values(value), accumulate)
        wgmma.wait()
