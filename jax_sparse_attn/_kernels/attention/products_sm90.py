"""Attention's two products and the weights between them, for one warpgroup and its 64 rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Float32, Int32, cute, range_constexpr

from ..cache.tiles import SwizzledTiles
from ..hardware import cta, fragments, ptx, wgmma
from . import guessed_softmax, online_softmax
from .online_softmax import Rows

# 65,536 registers: three warpgroups that compute, and one that loads.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 160, 32


@dataclass(frozen=True)
class Step(ptx.Static):
    query: Int32  # addresses in shared memory
    key: Int32
    wanted: Sequence[Boolean]
    mask: tuple[Sequence[Int32], Int32, Callable[[], list[Int32]]]  # for `mask_step`
    barrier: Int32  # the warpgroup's own
    release: Callable[[], None]  # of the queries and keys


class Products(SwizzledTiles):
    def start_scores(self, query: Int32 | Sequence[Int32], key: Int32) -> cute.Tensor:
        """Q @ K.T, for queries at a shared-memory address or in registers."""
        result = fragments.accumulator(self.block_size)
        a = query if isinstance(query, Sequence) else self.tile(query, self.rows)
        wgmma.start(result, a, self.tile(key, self.block_size))
        return result

    def masked_scores(self, step: Step) -> cute.Tensor:
        scores = self.start_scores(step.query, step.key)
        wgmma.wait()
        online_softmax.mask_step(scores, step.wanted, *step.mask)
        return scores

    def begin_steps(self) -> Rows:
        return online_softmax.empty_rows(self.head_dim)

    def end_steps(self, rows: Rows) -> None:
        """Call before the rows are merged or finished."""

    @cute.jit
    def weigh_step(self, rows: Rows, step: Constexpr, scale_log2: Float32) -> Any:
        """A step of the online softmax, for `add_values`. No registers could keep its scores."""
        weights, sums, tries = [Int32(0)] * (self.block_size // 4), [Float32(0)] * 2, Int32(2)
        while tries > 0:
            scores = self.masked_scores(step)
            weights, sums = guessed_softmax.weigh_step(
                rows, scores, step.wanted, scale_log2, self.values.dtype
            )
            tries -= 1
            if cta.any_in_warpgroup(guessed_softmax.is_too_much(sums), step.barrier):
                guessed_softmax.drop_guesses(rows, sums)
            else:
                tries = Int32(0)
        step.release()
        for half in range_constexpr(2):
            rows.row_sum[half] += sums[half]
        return weights

    def add_values(self, acc_o: cute.Tensor, weights: Any, value: Int32) -> None:
        """`acc_o` += P @ V."""
        wgmma.start(acc_o, weights, self.transposed_values(value), accumulate=True)
        wgmma.wait()

    def weigh_block(
        self, scores: cute.Tensor, scale_log2: Float32
    ) -> tuple[list[Int32], list[tuple[Float32, Float32]]]:
        """A lone block's weights, for `weigh_values`, and each row's `normalizer`."""
        return guessed_softmax.weigh_block(scores, scale_log2, self.values.dtype)

    def weigh_values(self, acc_o: cute.Tensor, weights: Sequence[Int32], value: Int32) -> None:
        """`acc_o` = P @ V."""
        wgmma.start(acc_o, weights, self.transposed_values(value))
        wgmma.wait()
