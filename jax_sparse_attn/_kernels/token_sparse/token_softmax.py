"""The softmax of a token-sparse work item, whose `acc_o` other warps or tensor memory hold."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, range_constexpr

from ..attention import online_softmax, softmax
from ..attention.masks import hide_entries
from ..attention.online_softmax import Rows
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from .params import Tokens
from .work_items import WorkItem


def _largest(scores: cute.Tensor) -> list[Float32]:
    return [softmax.largest(fragments.row_values(scores, half)) for half in HALVES]


class TokenRows(NamedTuple):
    row_max: cute.Tensor
    row_sum: cute.Tensor
    bias: cute.Tensor
    largest: cute.Tensor  # score, over this thread's columns only

    @cute.jit
    def step(self, p: Tokens, scores: cute.Tensor, counted: Int32) -> list[Float32]:
        """Turn a chunk's scores into weights, and return the factors for the sums so far.

        The usual chunk takes one branch, since this is what bounds the kernel.
        """
        factors = fragments.accumulator(8)
        factors.fill(1.0)
        rows, wanted = Rows(factors, self.row_max, self.row_sum, self.bias), [Boolean(True)] * 2
        best = _largest(scores)
        bounds = [cute.arch.fmax(score * p.scale_log2, softmax.LEAST_BOUND) for score in best]
        if cute.arch.vote_any_sync(
            online_softmax.needs_care(rows, bounds, wanted) | (counted != -1)
        ):
            hide_entries(scores, counted, -ptx.INF)
            best = _largest(scores)
            online_softmax.follow_row_maxes(rows, scores, wanted, p.scale_log2)
        for half in range_constexpr(2):
            self.largest[half] = cute.arch.fmax(self.largest[half], best[half])
        online_softmax.weigh(rows, scores, wanted, p.scale_log2)
        return [factors[2 * half] for half in HALVES]

    def finish(
        self, p: Tokens, work_item: WorkItem, first_row: Int32, writes: Boolean | bool = True
    ) -> list[Float32]:
        """Write the lse and the largest logits, and return the factors for the output."""
        factors, leader = [], (ptx.fresh("laneid") & 3 == 0) & writes
        for half, row in enumerate(work_item.rows(p, first_row)):
            sink = work_item.sink(p, row)
            row_sum = fragments.quad_sum(self.row_sum[half])
            largest = fragments.quad_max(self.largest[half]) * p.scale
            factor, lse = softmax.finish_row(self.row_max[half], row_sum, sink)
            at = 4 * Int64(work_item.piece_row(p, row))
            for name, value in (("lse", lse), ("max_logits", largest)):
                array = ptx.select(work_item.piece < 0, getattr(p, name), getattr(p.pieces, name))
                ptx.store_if(leader & (row >= 0), array + at, [value])
            factors.append(factor)
        return factors


def empty_token_rows() -> TokenRows:
    return TokenRows(*online_softmax.empty_state(), online_softmax.filled_pair(-ptx.INF))


def _below_lse(score: Float32, scale_log2: Float32, bias: Float32) -> Float32:
    """The forward may have summed each logit in another order, and so rounded it otherwise."""
    return softmax.capped(score * scale_log2 + bias, 8 * bias)


def biases_from_lse(p: Tokens, scores: cute.Tensor, biases: list[Float32]) -> list[Float32]:
    return online_softmax.settle_biases(scores, p.scale_log2, biases, _below_lse, biases)


def _store_piece(address: Int64, live: Boolean, values: Sequence[Float32], factor: Float32) -> None:
    address += 16 * (ptx.fresh("laneid") & 3)
    for i in range(0, len(values), 4):
        scaled = [ptx.select(factor == 0.0, 0.0, value * factor) for value in values[i : i + 4]]
        ptx.store_if(live, address + 16 * i, scaled)


@cute.jit
def store_channels(
    p: Tokens,
    work_item: WorkItem,
    corner: tuple[Int32, Int32],
    sums: cute.Tensor,
    factors: Sequence[Float32],
    target: Constexpr,
    dtype: Constexpr,
    hint: Constexpr = ".cs",
) -> None:
    """Write a warp tile times `factors`, from a head and a channel on. `target` is an array and its
    rows' width. A piece stays in float32, so that an output is rounded once."""
    rows = work_item.rows(p, corner[0])
    for half in range_constexpr(2):
        values, live = fragments.row_values(sums, half), rows[half] >= 0
        element = Int64(work_item.piece_row(p, rows[half])) * target[1] + corner[1]
        if work_item.piece < 0:
            fragments.store_row(target[0] + 2 * element, live, values, factors[half], dtype, hint)
        else:
            _store_piece(p.pieces.outputs + 4 * element, live, values, factors[half])
