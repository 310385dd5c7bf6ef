"""The softmax of a token-sparse job, whose sums are kept elsewhere: by other warps or hardware."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from ..attention import online_softmax, softmax
from ..attention.masks import hide_entries
from ..attention.online_softmax import Rows
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from .producer import Job


def _largest(scores: cute.Tensor) -> list[Float32]:
    return [softmax.largest(fragments.row_values(scores, half)) for half in HALVES]


class TokenRows(NamedTuple):
    peak: cute.Tensor
    total: cute.Tensor
    bias: cute.Tensor
    largest: cute.Tensor  # score, over this thread's columns only

    @cute.jit
    def step(self, p: Any, scores: cute.Tensor, counted: Int32) -> list[Float32]:
        """Turn a chunk's scores into weights, and return the factors for the sums so far.

        The usual chunk takes one branch, since this is what bounds the kernel.
        """
        factors = fragments.accumulator(8)
        factors.fill(1.0)
        rows, wanted = Rows(factors, self.peak, self.total, self.bias), [Boolean(True)] * 2
        best = _largest(scores)
        bounds = [cute.arch.fmax(score * p.scale_log2, softmax.LEAST_BOUND) for score in best]
        if cute.arch.vote_any_sync(
            online_softmax.needs_care(rows, bounds, wanted) | (counted != -1)
        ):
            hide_entries(scores, counted, -ptx.INF)
            best = _largest(scores)
            online_softmax.follow_peaks(rows, scores, wanted, p.scale_log2)
        for half in range_constexpr(2):
            self.largest[half] = cute.arch.fmax(self.largest[half], best[half])
        online_softmax.weigh(rows, scores, wanted, p.scale_log2)
        return [factors[2 * half] for half in HALVES]

    def finish(self, p: Any, job: Job, first_row: Int32) -> list[Float32]:
        """Write the lse and the largest logits, and return the factors for the output."""
        factors, leader = [], ptx.fresh("laneid") & 3 == 0
        for half, row in enumerate(job.rows(p, first_row)):
            sinks = p.sinks + 4 * Int64(row + (job.batch(p) - job.token) * p.heads)
            sink = ptx.load_if((row >= 0) & (p.splits == 1), sinks, Float32(-ptx.INF))
            total = fragments.quad_sum(self.total[half])
            largest = fragments.quad_max(self.largest[half])
            factor, lse = softmax.finish_row(self.peak[half], total, sink)
            at = 4 * _split_row(p, job, row)
            ptx.store_if(leader & (row >= 0), p.lse + at, [lse])
            ptx.store_if(leader & (row >= 0), p.max_logits + at, [largest * p.scale])
            factors.append(factor)
        return factors


def empty_token_rows() -> TokenRows:
    return TokenRows(*online_softmax.empty_state(), online_softmax.filled_pair(-ptx.INF))


def _split_row(p: Any, job: Job, row: Int32) -> Int64:
    return Int64(job.split * p.slots * p.heads + row)


def store_channels(
    p: Any,
    job: Job,
    first_row: Int32,
    sums: cute.Tensor,
    factors: Sequence[Float32],
    target: tuple[Int64, int],
    dtype: Any,
) -> None:
    """Write a strip, times `factors`. `target` is its first channel and a row's width."""
    for half, row in enumerate(job.rows(p, first_row)):
        address = target[0] + 2 * target[1] * _split_row(p, job, row)
        fragments.store_row(
            address, row >= 0, fragments.row_values(sums, half), factors[half], dtype
        )
