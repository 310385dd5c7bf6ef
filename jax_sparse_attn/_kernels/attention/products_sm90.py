"""Attention's two products and the weights between them, for one warpgroup and its 64 rows."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ..cache.tiles import SwizzledTiles
from ..hardware import fragments, wgmma
from ..hardware.baton import Baton
from ..hardware.fragments import HALVES
from . import online_softmax
from .online_softmax import Rows

# 65,536 registers: three warpgroups that compute, and one that loads.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 160, 32


class Products(SwizzledTiles):
    def start_scores(self, scores: cute.Tensor, query: Int32, key: Int32) -> None:
        """Q @ K.T, given their addresses in shared memory."""
        wgmma.start(scores, self.tile(query, self.rows), self.tile(key, self.block_size))

    def value_parts(self, value: Int32) -> list[cute.Tensor]:
        """The right operands of P @ V, given the address of the values' stage."""
        return [self.transposed_values(value)]

    def begin_steps(self) -> Rows:
        return online_softmax.empty_rows(self.head_dim)

    def end_steps(self, rows: Rows) -> None:
        """Call before the rows are merged or finished."""

    def exponentiate_block(
        self, scores: cute.Tensor, scale_log2: Float32, baton: Baton, top: float = 0.0
    ) -> list[tuple[Float32, Float32]]:
        """Turn a lone block's scores into weights up to 2 ** top, and return each `normalizer`."""
        row_maxes, biases = online_softmax.quick_block_biases(scores, scale_log2)
        biases = [bias + top for bias in biases] if top else biases
        baton.take()
        row_sums = online_softmax.exponentiate(scores, scale_log2, biases, (3 / 4, baton.hand_on))
        results = [online_softmax.normalizer(row_maxes[h], row_sums[h] * 2**-top) for h in HALVES]
        return [(factor * 2**-top, lse) for factor, lse in results]

    def weigh_block(
        self, scores: cute.Tensor, scale_log2: Float32, baton: Baton
    ) -> tuple[list[Int32], list[tuple[Float32, Float32]]]:
        """A lone block's weights, for `weigh_values`, and each row's `normalizer`."""
        results = self.exponentiate_block(scores, scale_log2, baton)
        return fragments.round_weights(scores, self.values.dtype), results

    def weigh_values(self, acc_o: cute.Tensor, weights: Sequence[Int32], value: Int32) -> None:
        """`acc_o` = P @ V."""
        wgmma.start(acc_o, weights, self.transposed_values(value))
        wgmma.wait()
