"""The softmax of a token-sparse work item, whose `acc_o` other warps or tensor memory hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from ..attention import online_softmax, softmax
from ..attention.masks import hide_entries
from ..attention.online_softmax import Rows
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from .params import Tokens
from .producer import WorkItem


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

    def finish(self, p: Tokens, work_item: WorkItem, first_row: Int32) -> list[Float32]:
        """Write the lse and the largest logits, and return the factors for the output."""
        factors, leader = [], ptx.fresh("laneid") & 3 == 0
        for half, row in enumerate(work_item.rows(p, first_row)):
            sinks = p.sinks + 4 * Int64(row + (work_item.batch(p) - work_item.token) * p.heads)
            sink = ptx.load_if((row >= 0) & (p.splits == 1), sinks, Float32(-ptx.INF))
            row_sum = fragments.quad_sum(self.row_sum[half])
            largest = fragments.quad_max(self.largest[half])
            factor, lse = softmax.finish_row(self.row_max[half], row_sum, sink)
            at = 4 * _split_row(p, work_item, row)
            ptx.store_if(leader & (row >= 0), p.lse + at, [lse])
            ptx.store_if(leader & (row >= 0), p.max_logits + at, [largest * p.scale])
            factors.append(factor)
        return factors


def empty_token_rows() -> TokenRows:
    return TokenRows(*online_softmax.empty_state(), online_softmax.filled_pair(-ptx.INF))


def _split_row(p: Tokens, work_item: WorkItem, row: Int32) -> Int64:
    return Int64(work_item.split * p.slots * p.heads + row)


def store_channels(
    p: Tokens,
    work_item: WorkItem,
    first_row: Int32,
    sums: cute.Tensor,
    factors: Sequence[Float32],
    target: tuple[Int64, int],
    dtype: Any,
) -> None:
    """Write a warp tile, times `factors`. `target` is its first channel and a row's width."""
    for half, row in enumerate(work_item.rows(p, first_row)):
        address = target[0] + 2 * target[1] * _split_row(p, work_item, row)
        fragments.store_row(
            address, row >= 0, fragments.row_values(sums, half), factors[half], dtype
        )
