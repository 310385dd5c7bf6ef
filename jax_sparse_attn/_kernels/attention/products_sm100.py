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
QUERY = 64  # where scores of 64 keys leave room for it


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
        self.loaders_dequantize, self.threads = False, 128 * (3 + self.quantized)

    def scores(self, consumer_address: Int32, query: Int32 | None, key: Int32, keys: range) -> None:
        """Q @ K.T for some of the keys. Without a `query` tile, Q is in tensor memory."""
        a = consumer_address + QUERY if query is None else self.tile(query, self.rows)
        address = key + 128 * keys.start
        b = swizzled_tile(self.operand, address, len(keys), self.head_dim, self.block_size)
        multiply(consumer_address, a, b, self.rows, False)

    def weigh_values(
        self, consumer_address: Int32, value: Int32, keys: range, accumulate: Boolean | bool
    ) -> None:
        """`acc_o` (+)= P @ V for some of the keys from `value` on, with P where the scores were."""
        address, weights = value + 128 * keys.start, consumer_address + keys.start // 2
        b = swizzled_tile(self.values.dtype, address, len(keys), self.head_dim, self.block_size)
        multiply(consumer_address + ACC_O, weights, transposed(b), self.rows, accumulate)
