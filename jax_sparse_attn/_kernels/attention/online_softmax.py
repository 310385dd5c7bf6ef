"""The online softmax on accumulator fragments. softmax.py has the arithmetic of one row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from ..hardware import ptx
from ..hardware.fragments import HALVES, quad_max, quad_sum, row_values, zeros
from . import softmax
from .masks import hide_columns, hide_first_columns

Mask = tuple[Sequence[Int32], Int32, Callable[[], list[Int32]]]  # the last arguments of `mask_step`


class Rows(NamedTuple):
    """A thread's share of the running attention of its two rows."""

    acc_o: cute.Tensor  # weighted values
    row_max: cute.Tensor  # [2]
    row_sum: cute.Tensor  # [2]: over this thread's columns only
    bias: cute.Tensor  # [2]: `softmax.bias_for` the max

    def rescale(self, factors: Sequence[Float32]) -> None:
        for i in range(cute.size(self.acc_o)):
            self.acc_o[i] *= factors[i // 2 % 2]


def filled_pair(value: float) -> cute.Tensor:
    """A number for each half."""
    pair = cute.make_rmem_tensor(2, Float32)
    pair.fill(value)
    return pair


def empty_state() -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """The maxima, sums and biases of rows that have attended to nothing."""
    return filled_pair(-ptx.INF), filled_pair(0.0), filled_pair(softmax.LARGE_BIAS)


def empty_rows(head_dim: int) -> Rows:
    return Rows(zeros(head_dim), *empty_state())


def own_logits(scores: cute.Tensor, scale_log2: Float32) -> list[Float32]:
    """Each row's largest among this thread's columns."""
    return [softmax.largest(row_values(scores, half)) * scale_log2 for half in HALVES]


def largest_logits(own: Sequence[Float32]) -> list[Float32]:
    """Each row's, given `own_logits`."""
    return [quad_max(softmax.candidate_row_max(logit, True)) for logit in own]


def exponentiate(
    scores: cute.Tensor,
    scale_log2: Float32,
    biases: Sequence[Float32],
    midway: tuple[float, Callable[[], None]] | None = None,
) -> list[Float32]:
    """Turn scores into weights, in place, and return this thread's sum of each row.

    `midway` is a share of the weights, and what to call after that many.
    """
    row_sums: dict[int, Float32] = {}
    for i in range(cute.size(scores)):
        half = i // 2 % 2
        scores[i] = weight = ptx.exp2(scores[i] * scale_log2 + biases[half])
        row_sums[half] = row_sums[half] + weight if half in row_sums else weight
        if midway and i == int(cute.size(scores) * midway[0]):
            midway[1]()
    return [row_sums[half] for half in HALVES]


def _rewrite_rows(
    scores: cute.Tensor, scale_log2: Float32, chosen: Sequence[Boolean], logit: Any
) -> None:
    """Give the chosen rows the scores that scale to `logit(score, half)`."""
    inverse = ptx.reciprocal(scale_log2)
    for i in range(cute.size(scores)):
        scores[i] = ptx.select(
            chosen[i // 2 % 2], logit(scores[i], i // 2 % 2) * inverse, scores[i]
        )


def _any_large(sizes: Sequence[Float32]) -> Boolean:
    return cute.arch.vote_any_sync(softmax.is_large(sizes[0]) | softmax.is_large(sizes[1]))


def _settle(
    scores: cute.Tensor, scale_log2: Float32, biases: Sequence[Float32], exponent: Any
) -> list[Float32]:
    large = [softmax.is_large(bias) for bias in biases]
    _rewrite_rows(scores, scale_log2, large, lambda x, h: exponent(x, scale_log2, biases[h]))
    return [ptx.select(large[half], 0.0, biases[half]) for half in HALVES]


@cute.jit
def settle_biases(
    scores: cute.Tensor,
    scale_log2: Float32,
    biases: list[Float32],
    exponent: Constexpr,
    sizes: Sequence[Float32],
) -> list[Float32]:
    """Put the biases of large rows into their scores, and return those that are left to add.

    If a row's bias is large, so is some thread's entry of `sizes`.
    """
    large = _any_large(sizes)
    while large:  # at most once; an `if` would become predicates
        biases = _settle(scores, scale_log2, biases, exponent)
        large = _any_large(biases)
    return biases


def _any_outgrows(candidates: Sequence[Float32], row_max: cute.Tensor) -> Boolean:
    moves = [softmax.outgrows(candidates[half], row_max[half]) for half in HALVES]
    return cute.arch.vote_any_sync(moves[0] | moves[1])


@cute.jit
def raise_row_maxes(rows: Any, candidates: Sequence[Float32]) -> None:
    """`rows` is a `Rows`, or another holder of accumulators with its `rescale`."""
    for half in range_constexpr(2):  # a row's first keys have nothing to rescale
        rows.row_max[half] = ptx.select(
            rows.row_max[half] == -ptx.INF, candidates[half], rows.row_max[half]
        )
    # Runs at most once. An `if` would become predicates, and then every step pays for rescaling.
    while _any_outgrows(candidates, rows.row_max):
        factors = []
        for half in range_constexpr(2):
            rows.row_max[half], factor = softmax.move_row_max(candidates[half], rows.row_max[half])
            rows.row_sum[half] *= factor
            factors.append(factor)
        rows.rescale(factors)


def needs_care(rows: Any, bounds: Sequence[Float32], wanted: Sequence[Any]) -> Boolean:
    doubts = [wanted[half] & softmax.needs_care(bounds[half], rows.bias[half]) for half in HALVES]
    return doubts[0] | doubts[1]


def _shift_rows(
    row_max: Any, scores: cute.Tensor, scale_log2: Float32, large: Sequence[Boolean]
) -> None:
    def logit(score: Float32, half: int) -> Float32:
        return softmax.below_row_max(score, scale_log2, -row_max[half]) - softmax.LARGE_BIAS

    _rewrite_rows(scores, scale_log2, large, logit)


@cute.jit
def shift_large_rows(
    row_max: Any, scores: cute.Tensor, scale_log2: Float32, wanted: Sequence[Any]
) -> None:
    """So that `softmax.bias_for` their max serves them too."""
    large = [wanted[half] & softmax.is_large(row_max[half]) for half in HALVES]
    if cute.arch.vote_any_sync(large[0] | large[1]):
        _shift_rows(row_max, scores, scale_log2, large)


@cute.jit
def follow_row_maxes(
    rows: Any, scores: cute.Tensor, wanted: Sequence[Any], scale_log2: Float32
) -> None:
    """Maxima rarely move, and until one does a quad need not agree on its candidates."""
    own = own_logits(scores, scale_log2)
    bounds = [cute.arch.fmax(logit, softmax.LEAST_BOUND) for logit in own]
    if cute.arch.vote_any_sync(needs_care(rows, bounds, wanted)):
        raise_row_maxes(
            rows, [quad_max(softmax.candidate_row_max(own[h], wanted[h])) for h in HALVES]
        )
        for half in range_constexpr(2):
            rows.bias[half] = softmax.bias_for(rows.row_max[half])
        shift_large_rows(rows.row_max, scores, scale_log2, wanted)


def biases_of(rows: Any, wanted: Sequence[Any]) -> list[Float32]:
    return [ptx.select(wanted[half], rows.bias[half], -ptx.INF) for half in HALVES]


def add_sums(rows: Any, sums: Sequence[Float32]) -> None:
    for half in HALVES:
        rows.row_sum[half] += sums[half]


def weigh(rows: Any, scores: cute.Tensor, wanted: Sequence[Any], scale_log2: Float32) -> None:
    """Turn scores that need no more care into weights, in place."""
    add_sums(rows, exponentiate(scores, scale_log2, biases_of(rows, wanted)))


def weigh_scores(rows: Any, scores: cute.Tensor, scale_log2: Float32) -> None:
    """One step of the online softmax: turn masked scores into weights, in place."""
    wanted = [Boolean(True)] * 2
    follow_row_maxes(rows, scores, wanted, scale_log2)
    weigh(rows, scores, wanted, scale_log2)


def needs_mask(
    scores: cute.Tensor, wanted: Sequence[Boolean], limits: Sequence[Int32], holes: Int32
) -> Boolean:
    cut = [wanted[half] & (limits[half] < 2 * cute.size(scores)) for half in HALVES]
    return cut[0] | cut[1] | (holes != 0)


@cute.jit
def mask_step(
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    limits: Sequence[Int32],
    holes: Int32,
    find_hidden: Constexpr,
) -> None:
    """A row that wants the block sees what `hide_columns` leaves.

    Negative `holes` say that a window may start in it. Then `find_hidden()` says where.
    """
    if cute.arch.vote_any_sync(needs_mask(scores, wanted, limits, holes)):
        hide_columns(scores, limits, holes, -ptx.INF)
        if const_expr(find_hidden is not None):
            if holes < 0:
                hide_first_columns(scores, find_hidden(), -ptx.INF)


@cute.jit
def prepare_step(
    rows: Any,
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    limits: Sequence[Int32],
    holes: Int32,
    scale_log2: Float32,
    find_hidden: Constexpr,
) -> None:
    """Ready a block's scores for `weigh`."""
    mask_step(scores, wanted, limits, holes, find_hidden)
    bounds = [softmax.upper_bound(row_values(scores, half)) * scale_log2 for half in HALVES]
    if cute.arch.vote_any_sync(needs_care(rows, bounds, wanted)):
        follow_row_maxes(rows, scores, wanted, scale_log2)


def softmax_step(
    rows: Rows,
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    limits: Sequence[Int32],
    holes: Int32,
    scale_log2: Float32,
    find_hidden: Any,
) -> None:
    """Turn a block's scores into weights."""
    prepare_step(rows, scores, wanted, limits, holes, scale_log2, find_hidden)
    weigh(rows, scores, wanted, scale_log2)


def normalizer(row_max: Float32, row_sum: Float32) -> tuple[Float32, Float32]:
    """A row's 1 / sum and its lse in units of log2, given this thread's share of the sum."""
    row_sum = quad_sum(row_sum)
    return ptx.select(row_sum == 0.0, 0.0, cute.arch.rcp_approx(row_sum)), row_max + ptx.log2(
        row_sum
    )


def block_biases(scores: cute.Tensor, scale_log2: Float32) -> tuple[list[Float32], list[Float32]]:
    """For a lone block: each row's max, and the bias to exponentiate its scores with."""
    own = own_logits(scores, scale_log2)
    row_maxes = largest_logits(own)
    biases = [-row_max for row_max in row_maxes]
    return row_maxes, settle_biases(scores, scale_log2, biases, softmax.below_row_max, own)


def quick_logits(scores: cute.Tensor, scale_log2: Float32) -> list[Float32]:
    """Each row's largest, wherever that is not `softmax.is_unusual`."""
    bits = [softmax.integer_max(row_values(scores, half)).bitcast(Int32) for half in HALVES]
    for distance in (1, 2):
        bits = [cutlass.max(x, cute.arch.shuffle_sync_bfly(x, distance)) for x in bits]
    return [x.bitcast(Float32) * scale_log2 for x in bits]


@cute.jit
def quick_block_biases(
    scores: cute.Tensor, scale_log2: Float32
) -> tuple[list[Float32], list[Float32]]:
    """`block_biases`, which is left for the unusual rows."""
    row_maxes = quick_logits(scores, scale_log2)
    biases = [-row_max for row_max in row_maxes]
    rare = cute.arch.vote_any_sync(
        softmax.is_unusual(row_maxes[0]) | softmax.is_unusual(row_maxes[1])
    )
    while rare:  # at most once; an `if` would become predicates
        row_maxes, biases = block_biases(scores, scale_log2)
        rare = ptx.fresh("laneid") < 0
    return row_maxes, biases
