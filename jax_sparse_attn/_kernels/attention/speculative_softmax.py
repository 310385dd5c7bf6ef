"""An online softmax that exponentiates first, and reads from the sums whether a max has to move.

The usual step takes no maximum. Weights that outgrow a row's max are scaled down afterwards. Only
if they may have overflowed does the warpgroup compute the scores again, and take their maximum.
What happens to a row depends on that row alone, so its neighbours never change its bits.
"""

from collections.abc import Sequence

from cutlass import Boolean, Constexpr, Float32, Int32, cute, range_constexpr

from ..hardware import cta, ptx
from ..hardware.fragments import HALVES, quad_max, row_values
from . import online_softmax, softmax
from .online_softmax import Rows

LARGEST_WEIGHT = 2.0**softmax.SLACK
OVERFLOW = 2.0**100  # the reciprocal of a smaller sum is a normal float32


@cute.jit
def exponentiate(
    rows: Rows,
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    limits: Sequence[Int32],
    holes: Int32,
    find_hidden: Constexpr,
    scale_log2: Float32,
) -> list[Float32]:
    """Mask scores and turn them into weights, in place. Return this thread's sum of each row.

    Rows with LARGE_BIAS do take their maximum first: they have none yet, or a large one.
    """
    unsure = [wanted[half] & (rows.bias[half] == softmax.LARGE_BIAS) for half in HALVES]
    masked = online_softmax.needs_mask(scores, wanted, limits, holes)
    if cute.arch.vote_any_sync(masked | unsure[0] | unsure[1]):
        online_softmax.mask_step(scores, wanted, limits, holes, find_hidden)
        if cute.arch.vote_any_sync(unsure[0] | unsure[1]):
            online_softmax.follow_row_maxes(rows, scores, unsure, scale_log2)
    return online_softmax.exponentiate(scores, scale_log2, online_softmax.biases_of(rows, wanted))


def _scale_down(rows: Rows, weights: cute.Tensor, largest: Sequence[Float32]) -> None:
    """Make each row's `largest` weight 1, if it is too large."""
    factors = []
    for half in HALVES:
        moves, old = largest[half] > LARGEST_WEIGHT, rows.row_max[half]
        rows.row_max[half] = new = ptx.select(moves, old + ptx.log2(largest[half]), old)
        rows.bias[half] = softmax.bias_for(new)
        factors.append(ptx.select(moves, ptx.exp2(old - new), 1.0))
        rows.row_sum[half] *= factors[half]
    rows.rescale(factors)
    for i in range(cute.size(weights)):
        weights[i] *= factors[i // 2 % 2]


@cute.jit
def _follow_weights(rows: Rows, weights: cute.Tensor) -> None:
    own = [softmax.upper_bound(row_values(weights, half)) for half in HALVES]
    rare = cute.arch.vote_any_sync(cute.arch.fmax(own[0], own[1]) > LARGEST_WEIGHT)
    while rare:  # at most once; an `if` would become predicates
        _scale_down(rows, weights, [quad_max(weight) for weight in own])
        rare = ptx.fresh("laneid") < 0


@cute.jit
def settle(
    rows: Rows, weights: cute.Tensor, sums: list[Float32], consumer: Int32, is_repeat: Boolean
) -> tuple[Boolean, list[Float32]]:
    """Whether the step must be repeated; if not, what is left of `sums` to add to the rows.

    A consumer's warps call it together, and all repeat or none. A repeat is never repeated.
    """
    top, repeats = cute.arch.fmax(sums[0], sums[1]), Boolean(False)
    if cta.any_in_warpgroup(consumer, top > LARGEST_WEIGHT):
        repeats = cta.any_in_warpgroup(consumer, (top > OVERFLOW) & ~is_repeat)
        if repeats:
            for half in range_constexpr(2):
                overflows = quad_max(sums[half]) > OVERFLOW
                rows.bias[half] = ptx.select(overflows, softmax.LARGE_BIAS, rows.bias[half])
        else:
            online_softmax.add_sums(rows, sums)
            sums = [Float32(0), Float32(0)]
            _follow_weights(rows, weights)
    return repeats, sums
