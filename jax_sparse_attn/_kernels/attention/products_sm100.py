"""The two products of attention for a consumer of 128 rows, as its MMA warp issues them."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from ..cache.tiles import SwizzledTiles
from ..hardware.swizzle import swizzled_tile, transposed
from ..hardware.tcgen05 import multiply
from ..hardware.tensor_memory import rescale
from ..variant import Variant

CONSUMER_COLUMNS, ACC_O = 256, 128  # of tensor memory: the scores, and then the accumulators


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

    def __init__(self, variant: Variant) -> None:
        """Two warpgroups compute, one loads and issues, and any fourth dequantizes."""
        super().__init__(variant)
        self.block_keys = range(self.block_size)
        self.loaders_dequantize = False
        self.threads = 128 * (3 + self.quantized)
        self.consumer_registers, self.producer_registers = (
            (200, 56) if self.quantized else (216, 72)
        )

    def scores(self, consumer_address: Int32, query: Int32, key: Int32) -> None:
        """Q @ K.T."""
        a, b = self.tile(query, self.rows), self.tile(key, self.block_size)
        multiply(consumer_address, a, b, self.rows, False)

    def weigh_values(
        self, consumer_address: Int32, value: Int32, keys: range, accumulate: Boolean | bool
    ) -> None:
        """`acc_o` (+)= P @ V for some of the keys, with P where the scores were."""
        address, weights = value + 128 * keys.start, consumer_address + keys.start // 2
        b = swizzled_tile(self.values.dtype, address, len(keys), self.head_dim, self.block_size)
        multiply(consumer_address + ACC_O, weights, transposed(b), self.rows, accumulate)
