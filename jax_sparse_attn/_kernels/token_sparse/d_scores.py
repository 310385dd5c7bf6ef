"""P and dS of a chunk, and their way through the workspace. params.py has its layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float16, Float32, Int32, Int64, cute

from ..attention import masks, online_softmax, softmax
from ..gradients.params import STATISTICS_BYTES
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from . import producer
from .params import CHUNK, D_SCORE_BYTES, MATRIX_BYTES, Tokens

PREFETCH = 4 * CHUNK  # entries ahead, into L2


class Statistics(NamedTuple):
    """Each for both halves; gradients/prepare_rows.py explains them."""

    biases: list[Float32]
    deltas: list[Float32]
    shares: list[Float32]
    boosted_shares: list[Float32]


def read_statistics(p: Tokens, index: Int32, first_row: Int32, dtype: Any) -> Statistics:
    work_item = producer.locate_work_item(p, index)
    rows = work_item.rows(p, first_row)
    at = [p.statistics + STATISTICS_BYTES * Int64(row - p.first_slot * p.heads) for row in rows]
    biases, deltas, shares = (
        [ptx.load_if(rows[h] >= 0, at[h] + 4 * i, Float32(0)) for h in HALVES] for i in range(3)
    )
    boost = ptx.load_factor(p.boosts, work_item.batch(p)) if dtype is Float16 else 1.0
    return Statistics(biases, deltas, shares, [share * boost for share in shares])


def address(p: Tokens, index: Int32, entry: Int32, first_row: Int32 | int = 0) -> Int64:
    """Of this lane's share of dS, for 16 of a work item's entries and 16 of its heads."""
    block = (Int64(index) * p.padded_top_k + entry) >> 4
    within = (first_row >> 4) * MATRIX_BYTES + 16 * ptx.fresh("laneid")
    return p.d_scores + block * D_SCORE_BYTES + within


def after(start: Int64, entries: Int32) -> Int64:
    return start + Int64(entries) * (D_SCORE_BYTES // 16)


def recompute_weights(
    p: Tokens,
    scores: cute.Tensor,
    counted: Int32,
    rows: Statistics,
    exponent: Any = softmax.below_lse,
) -> None:
    biases = online_softmax.settle_biases(scores, p.scale_log2, rows.biases, exponent, rows.biases)
    online_softmax.exponentiate(scores, p.scale_log2, biases)
    masks.hide_entries(scores, counted, 0.0)


def _transpose(words: Sequence[Int32]) -> list[Int32]:
    """A left operand of 16 x 16."""
    text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return [ptx.asm(text, words[i], outputs=[Int32])[0] for i in (0, 2, 1, 3)]


def _write(target: Int64, warp_tile: cute.Tensor, dtype: Any) -> None:
    words = fragments.round_weights(warp_tile, dtype)
    for i in range(2):
        ptx.store_if(True, target + i * D_SCORE_BYTES, _transpose(words[4 * i : 4 * i + 4]), ".cs")


def write_weights(target: Int64, weights: cute.Tensor, rows: Statistics, dtype: Any) -> None:
    for i in range(cute.size(weights)):
        weights[i] *= rows.shares[i // 2 % 2]
    _write(target + 4 * MATRIX_BYTES, weights, dtype)


def write_d_scores(
    p: Tokens,
    target: Int64,
    weights: Sequence[Float32],
    d_weights: cute.Tensor,
    rows: Statistics,
    dtype: Any,
) -> None:
    """dS carries the scale, because dKV adds its product to that of P."""
    for i, weight in enumerate(weights):
        share, delta = rows.boosted_shares[i // 2 % 2], rows.deltas[i // 2 % 2]
        d_score = p.scale * weight * (share * d_weights[i] - delta)
        d_weights[i] = ptx.select(weight == 0.0, 0.0, d_score)  # a row without keys may be NaN
    _write(target, d_weights, dtype)


def read_chunk(
    p: Tokens, index: Int32, entry: Int32, first_row: Int32, prefetches: Any
) -> list[list[Int32]]:
    """Start reading dS of 16 heads, unless `entry` is negative. `by_heads` completes it."""
    source = address(p, index, entry, first_row)
    for i in range(2):
        later = source + (PREFETCH // 16 + i) * D_SCORE_BYTES
        ptx.prefetch_if((entry >= 0) & (entry + PREFETCH < p.padded_top_k) & prefetches, later)
    return [ptx.load_words_if(entry >= 0, source + i * D_SCORE_BYTES) for i in range(2)]


def by_heads(matrices: list[list[Int32]]) -> list[Int32]:
    """A left operand whose rows are heads."""
    return [word for matrix in matrices for word in _transpose(matrix)]
