"""Online softmax, one row at a time, for any register layout.

A row's state is a `row_max`, in units of log2, and a `row_sum` of 2 ** (logit - max). The max is
-inf exactly when the row has attended to nothing, so NaN in an idle row is dropped and NaN in a
live row is passed on.

A weight's exponent is one fused multiply-add, which leaves the rounding error of the max in it.
Beyond LARGE that error would keep a row's top weight from being 1, and in the end make it 0 or inf.
Such rows take a slower way, which costs the others no instruction: every ten are 1% of prefill.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from ..hardware import ptx

LOWEST = -3e38  # the max of a row whose logits are all -inf or NaN
SLACK = 8.0  # weights may reach 2 ** SLACK before the max moves, which spares most rescaling
LARGE = 2.0**10  # its rounding error is an eighth of a float16 weight's
LARGE_BIAS, LEAST_BOUND = 64.0, -48.0
LSE_ERROR = 2.0**-21  # relative: what an lse may have lost on its way through memory and back


def largest(values: Sequence[Float32]) -> Float32:
    """The maximum, in four chains so that their latencies overlap."""
    chains = list(values[:4])
    for i, value in enumerate(values[4:]):
        chains[i % 4] = cute.arch.fmax(chains[i % 4], value)
    while len(chains) > 1:
        chains.append(cute.arch.fmax(chains.pop(0), chains.pop(0)))
    return chains[0]


def _max_of_three(*bits: Int32) -> Int32:
    text = "{ .reg .s32 t; max.s32 t, $1, $2; max.s32 $0, t, $3; }"
    return ptx.asm(text, *bits, outputs=[Int32], pure=True)[0]


def upper_bound(values: Sequence[Float32]) -> Float32:
    """The maximum, or 0 if that is larger; perhaps NaN if a value is. Half the work of `largest`.

    Floats that are not negative sort like integers, and Hopper compares three of those at once.
    """
    chains = [Int32(0)] * 2
    for i in range(0, len(values), 2):
        chains.append(_max_of_three(chains.pop(0), *(x.bitcast(Int32) for x in values[i : i + 2])))
    return cutlass.max(*chains).bitcast(Float32)


def integer_max(values: Sequence[Float32]) -> Float32:
    """The maximum in the same way, unless the result is negative or NaN."""
    bits = [value.bitcast(Int32) for value in values]
    while len(bits) > 2:
        bits = [*bits[3:], _max_of_three(*bits[:3])]
    return cutlass.max(bits[0], bits[-1]).bitcast(Float32)


def bias_for(row_max: Float32) -> Float32:
    """What a row's next exponents start from. LARGE_BIAS makes `needs_care` true for any logits."""
    return ptx.select(is_large(row_max), LARGE_BIAS, -row_max)


def needs_care(bound: Float32, bias: Float32) -> Boolean:
    """Whether a row is large, or logits up to `bound` may outgrow its max.

    `bound` is at least LEAST_BOUND; or NaN, which says nothing about the other values.
    """
    return ~(bound <= SLACK - bias)


def candidate_row_max(logit: Float32, wanted: Boolean | bool) -> Float32:
    """What a largest logit, in units of log2, proposes as the row's max."""
    return ptx.select(wanted, cute.arch.fmax(logit, LOWEST), -ptx.INF)


def outgrows(candidate: Float32, row_max: Float32) -> Boolean:
    """A large max has no slack, since adding that could round up by as much again."""
    return candidate > ptx.select(is_large(row_max), row_max, row_max + SLACK)


def is_large(logit: Float32) -> Boolean:
    return cute.math.abs(logit) > LARGE


def is_unusual(logit: Float32) -> Boolean:
    """Negative, large or NaN."""
    return logit.bitcast(Uint32) > Float32(LARGE).bitcast(Uint32)


def below_row_max(score: Float32, scale_log2: Float32, bias: Float32) -> Float32:
    """A weight's exponent, given the negated max. The logit is rounded just as the max was."""
    return ptx.rounded_product(score, scale_log2) + bias


def capped(exponent: Float32, bias: Float32) -> Float32:
    """No weight is above 1, and one that the lse cannot tell from 1 is 1."""
    return ptx.select(exponent > -LSE_ERROR * cute.math.abs(bias), 0.0, exponent)


def move_row_max(candidate: Float32, row_max: Float32) -> tuple[Float32, Float32]:
    """The new max, and the factor for all that was summed under the old one."""
    moves = outgrows(candidate, row_max)
    return ptx.select(moves, candidate, row_max), ptx.select(
        moves, ptx.exp2(row_max - candidate), 1.0
    )


def finish_row(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The factor that turns a row's accumulators into its output, and its natural lse."""
    empty = (row_max == -ptx.INF) | (row_sum == 0.0)
    factor = cute.arch.rcp_approx(row_sum + ptx.exp2(sink * ptx.LOG2_E - row_max))
    lse = (row_max + ptx.log2(row_sum)) * (1 / ptx.LOG2_E)
    return ptx.select(empty, 0.0, factor), ptx.select(empty, -ptx.INF, lse)
