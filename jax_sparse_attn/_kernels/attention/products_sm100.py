"""The two products of attention for a consumer of 128 rows, as its MMA warp issues them."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from ..cache.tiles import SwizzledTiles
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import ACC_O, rescale

# 168 registers a thread at launch: two warpgroups that compute, and one that loads and issues.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 216, 72


class TensorRows(NamedTuple):
    """Like `online_softmax.Rows`, while the accumulators are in tensor memory."""

    acc_o: Int32  # their address
    row_max: cute.Tensor
    row_sum: cute.Tensor
    bias: cute.Tensor
    columns: cute.Layout  # static, so that its size is known while tracing

    def rescale(self, factors: Sequence[Float32]) -> None:
        """No product is writing `acc_o`: the scores that led here were issued after the last."""
        rescale(self.acc_o, cute.size(self.columns), factors)


class Products(SwizzledTiles):
    """Products are asynchronous, and run in the order in which one warp issued them."""

    def scores(self, consumer_address: Int32, query: Int32, key: Int32) -> None:
        """Q @ K.T."""
        a, b = self.tile(query, self.rows), self.tile(key, self.block_size)
        multiply(consumer_address, a, b, self.rows, False)

    def weigh_values(
        self, consumer_address: Int32, value: Int32, accumulate: Boolean | bool
    ) -> None:
        """`acc_o` (+)= P @ V, with P where the scores were."""
        b = self.transposed_values(value)
        multiply(consumer_address + ACC_O, consumer_address, b, self.rows, accumulate)
