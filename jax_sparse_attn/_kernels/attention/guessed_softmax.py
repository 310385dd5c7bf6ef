"""Softmax that skips the search for a row's max, and looks at the sum of its weights instead.

A row's weights start from a guess: its max so far, or for a lone block the largest of a few logits.
Only a row whose weights then add up to too much is done again, with its max. That depends on the
row alone, so its neighbours never change its bits.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Constexpr, Float32, Int32, cute

from ..hardware import fragments
from ..hardware.fragments import HALVES, quad_max, row_values
from ..hardware.ptx import INF, select
from . import online_softmax, softmax
from .online_softmax import Rows

# Of one thread's weights. They fit float16, and beyond it the largest has outgrown the SLACK.
MOST_SUM = 2.0**14
SAMPLES = 4  # of a thread's logits in a row. In a real model, about 1% of warp tiles need more.


def is_too_much(sums: Sequence[Float32]) -> Boolean:
    return cute.arch.fmax(*sums) > MOST_SUM


def drop_guesses(rows: Rows, sums: Sequence[Float32]) -> None:
    for half in HALVES:
        failed = quad_max(sums[half]) > MOST_SUM
        rows.bias[half] = select(failed, softmax.LARGE_BIAS, rows.bias[half])


def _weigh(
    scores: cute.Tensor, scale_log2: Float32, biases: Sequence[Float32], dtype: Any
) -> tuple[list[Int32], list[Float32]]:
    weights = fragments.accumulator(2 * cute.size(scores))
    weights.store(scores.load())
    sums = online_softmax.exponentiate(weights, scale_log2, biases)
    return fragments.round_weights(weights, dtype), sums


@cute.jit
def weigh_step(
    rows: Rows,
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    scale_log2: Float32,
    dtype: Constexpr,
) -> tuple[list[Int32], list[Float32]]:
    """Masked scores' weights, and this thread's sums of them."""
    doubts = [wanted[half] & (rows.bias[half] == softmax.LARGE_BIAS) for half in HALVES]
    if cute.arch.vote_any_sync(doubts[0] | doubts[1]):  # rows without a guess, or large
        own = online_softmax.own_logits(scores, scale_log2)
        online_softmax.take_row_maxes(rows, scores, own, doubts, scale_log2)
    return _weigh(
        scores, scale_log2, [select(wanted[h], rows.bias[h], -INF) for h in HALVES], dtype
    )


def _guess(scores: cute.Tensor, half: int, scale_log2: Float32) -> Float32:
    values = row_values(scores, half)
    own = softmax.largest(values[:: len(values) // SAMPLES]) * scale_log2
    return quad_max(softmax.candidate_row_max(own, True))


def _second_try(
    scores: cute.Tensor, scale_log2: Float32, guesses: Sequence[Float32], sums: Sequence[Float32]
) -> tuple[list[Float32], list[Float32]]:
    """What `online_softmax.block_biases` gives, but rows whose guess served keep it."""
    own, bases = online_softmax.own_logits(scores, scale_log2), []
    for half in HALVES:
        failed = (quad_max(sums[half]) > MOST_SUM) | softmax.is_large(guesses[half])
        row_max = quad_max(softmax.candidate_row_max(own[half], True))
        bases.append(select(failed, row_max, guesses[half]))
    biases = [-base for base in bases]
    return bases, online_softmax.settle_biases(
        scores, scale_log2, biases, softmax.below_row_max, bases
    )


@cute.jit
def weigh_block(
    scores: cute.Tensor, scale_log2: Float32, dtype: Constexpr
) -> tuple[list[Int32], list[tuple[Float32, Float32]]]:
    """A lone block's weights, and each row's `normalizer`."""
    bases = [_guess(scores, half, scale_log2) for half in HALVES]
    weights, sums = _weigh(scores, scale_log2, [-base for base in bases], dtype)
    is_large = softmax.is_large(bases[0]) | softmax.is_large(bases[1])
    if cute.arch.vote_any_sync(is_too_much(sums) | is_large):
        bases, biases = _second_try(scores, scale_log2, bases, sums)
        weights, sums = _weigh(scores, scale_log2, biases, dtype)
    return weights, [online_softmax.normalizer(bases[half], sums[half]) for half in HALVES]
