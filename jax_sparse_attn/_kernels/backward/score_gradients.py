"""The backward pass between its products, on transposed accumulators.

A warp holds a warp tile of 16 keys, and the columns are query rows. Shared memory holds five
numbers for each column; gradients/statistics.py explains the bias, the delta and the share.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Float16, Float32, Int32, Int64, cute, range_constexpr

from ..attention import softmax
from ..gradients.params import STATISTICS_BYTES, L2Group
from ..gradients.work_items import Row, WorkItem, unbroken, unpack_limit
from ..hardware import ptx
from ..hardware.fragments import HALVES
from .params import AttendBackward

COLUMN_BYTES = 20
_BIAS, _DELTA, _SHARE, _LIMIT, _SUMS = range(5)


class Biases(NamedTuple):
    """What every tile's weights need from its columns."""

    least_limit: Int32  # of one lane's share of the columns
    values: list[Float32]  # for each of this thread's elements


@dataclass(frozen=True)
class Columns(ptx.Static):
    """The numbers about a gathered tile's rows, as five lists."""

    address: Int32
    size: int

    def _at(self, field: Any, column: Int32) -> Int32:
        return self.address + 4 * (field * self.size + column)

    def write(self, p: AttendBackward, first: Int32, row: Row) -> None:
        """Lanes i and 16 + i both describe column `first` + i. Part of this is a cp.async."""
        upper, column = ptx.fresh("laneid") >> 4, first + (ptx.fresh("laneid") & 15)
        source = p.statistics + STATISTICS_BYTES * Int64(row.statistics)
        ptx.copy_async_if(row.limit > 0, self._at(upper, column), source + 4 * upper, 4)
        ptx.copy_async_if(row.limit > 0, self._at(_SHARE, column), source + 4 * _SHARE, 4)
        word = ptx.select(upper == 0, row.limit, row.sums)
        ptx.store_shared(self._at(_LIMIT + upper, column), [word])

    def each(self, field: int, kind: type = Float32) -> Iterator[Any]:
        """For each of this thread's elements of an accumulator, its column's number."""
        own = self.address + 8 * (cute.arch.lane_idx() & 3)
        if self.size > 32:  # an opaque sum, or each load works out its own. With few, it spills.
            offset = 8 * (ptx.fresh("laneid") & 3)
            [own] = ptx.asm("add.s32 $0, $1, $2;", self.address, offset, outputs=[Int32], pure=True)
        for first in range(0, self.size, 8):
            yield from 2 * ptx.load_shared(own + 4 * (field * self.size + first), 2, kind)

    def biases(self) -> Biases:
        share = self.size // 32
        limits = ptx.load_shared(self._at(_LIMIT, share * cute.arch.lane_idx()), share)
        least = ptx.select(limits[0] < limits[-1], limits[0], limits[-1])
        return Biases(least, list(self.each(_BIAS)))

    def deltas(self) -> Iterator[Float32]:
        return self.each(_DELTA)

    def shares(self) -> Iterator[Float32]:
        return self.each(_SHARE)

    def has_large_bias(self) -> Boolean:
        """In one lane's share of the columns."""
        share = self.size // 32
        biases = ptx.load_shared(self._at(_BIAS, share * cute.arch.lane_idx()), share, Float32)
        return softmax.is_large(biases[0]) | softmax.is_large(biases[-1])

    def sum_rows(self, first: Int32) -> list[Int32]:
        """Where the query gradients go, for each half of the warp tile of rows at `first`."""
        row = first + (ptx.fresh("laneid") >> 2)
        return [ptx.load_shared(self._at(_SUMS, row + 8 * half))[0] for half in HALVES]


def _cap_exponents(logits: cute.Tensor, columns: Columns) -> None:
    for i, bias in enumerate(columns.each(_BIAS)):
        logits[i] = softmax.capped(logits[i], bias)


def _hide_keys(logits: cute.Tensor, columns: Columns, first_key: Int32) -> None:
    limits = columns.each(_LIMIT, Int32)
    key = first_key + (ptx.fresh("laneid") >> 2)
    for i, limit in enumerate(limits):
        (hidden, visible), own = unpack_limit(limit), key + i // 2 % 2 * 8
        logits[i] = ptx.select((own >= hidden) & (own < visible), logits[i], -ptx.INF)


def usual_limit(p: AttendBackward, first_key: Int32, has_large: Boolean | None = None) -> Int32:
    """The least that all rows must see for the warp tile at `first_key` to take the short way.

    If any row has a large bias, every tile takes the long one and looks for it.
    """
    has_large = p.plan.l2_groups[L2Group.HAS_LARGE] != 0 if has_large is None else has_large
    return cute.arch.make_warp_uniform(ptx.select(has_large, 2**31 - 1, unbroken(first_key + 16)))


@cute.jit
def recompute_weights(
    p: AttendBackward,
    scores: cute.Tensor,
    biases: Biases,
    columns: Columns,
    first_key: Int32,
    usual: Int32,
) -> None:
    """Turn the scores of the warp tile at the block's `first_key` into weights, in place."""
    for i in range_constexpr(cute.size(scores)):
        scores[i] = scores[i] * p.scale_log2 + biases.values[i]
    if cute.arch.vote_any_sync(biases.least_limit < usual):
        if cute.arch.vote_any_sync(columns.has_large_bias()):
            _cap_exponents(scores, columns)
        _hide_keys(scores, columns, first_key)
    for i in range_constexpr(cute.size(scores)):
        scores[i] = ptx.exp2(scores[i])


def load_boost(p: AttendBackward, work_item: WorkItem, dtype: Any) -> Float32 | float:
    """It keeps small gradients of scores from vanishing in float16. The deltas include it."""
    if dtype is not Float16:
        return 1.0
    return ptx.times_factor(Float32(1), p.boosts + 4 * Int64(work_item.batch))


def times_shares(weights: list[Int32], columns: Columns, dtype: Any) -> list[Int32]:
    shares = columns.shares()
    return ptx.pack(dtype, [weight * next(shares) for weight in ptx.unpack(dtype, weights)])


def differentiate(
    weights: list[Int32],
    d_weights: cute.Tensor,
    deltas: Iterable[Float32],
    dtype: Any,
    boost: Float32 | float,
    shares: Iterable[Float32] | None = None,
) -> list[Int32]:
    """dS, given the rounded weights and dO @ V.T. Only calls with sinks have `shares`."""
    numbers, d_scores = enumerate(zip(shares or repeat(1.0), deltas, strict=False)), []
    for word in weights:
        pair = zip(ptx.unpack(dtype, [word]), numbers, strict=False)
        products = [w * (share * boost * d_weights[i] - delta) for w, (i, (share, delta)) in pair]
        d_scores += ptx.pack(dtype, products)
    return d_scores


@cute.jit
def value_operand(
    p: AttendBackward, weights: list[Int32], columns: Columns, dtype: Constexpr
) -> list[Int32]:
    """The left operand of dV, with sinks or without."""
    if p.has_sinks != 0:
        weights = times_shares(weights, columns, dtype)
    return weights


@cute.jit
def key_operand(
    p: AttendBackward,
    weights: list[Int32],
    d_weights: cute.Tensor,
    columns: Columns,
    dtype: Constexpr,
    boost: Float32 | float,
) -> list[Int32]:
    """The left operand of dK, with sinks or without."""
    d_scores = list(weights)
    if p.has_sinks != 0:
        d_scores = differentiate(
            weights, d_weights, columns.deltas(), dtype, boost, columns.shares()
        )
    else:
        d_scores = differentiate(weights, d_weights, columns.deltas(), dtype, boost)
    return d_scores
