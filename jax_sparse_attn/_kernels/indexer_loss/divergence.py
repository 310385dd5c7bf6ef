"""The arithmetic of the indexer's loss, on a warp tile of pairs against a block of keys.

The teacher's heads come one after another, so their mean is an element-wise sum in registers.

With both softmaxes' lse given, a key adds p * log(p / q) - p + q to the loss. Over all keys the
last two terms cancel, and with them each key's own derivative is the true one, q - p.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from ..attention import masks, softmax
from ..gradients import accumulate
from ..gradients.work_items import Row, unpack_limit
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from .params import IndexLoss


def add_d_query(p: IndexLoss, sums: cute.Tensor, rows: list[Row], how: str) -> None:
    """A pair's `statistics` is its slot, and its `sums` its entry."""
    targets = [ptx.select(p.plan.deterministic != 0, row.sums, row.statistics) for row in rows]
    plan = p.plan._replace(rounds_pairs=Int32(0))
    accumulate.add_query_rows(plan, p.query_sums, sums, targets, 2 * cute.size(sums), 0, how)


def of_halves(value: Int32) -> list[Int32]:
    """Lane i has the value for the warp tile's row i."""
    return [cute.arch.shuffle_sync(value, (ptx.fresh("laneid") >> 2) + 8 * h) for h in HALVES]


def rows_of_halves(pair: Row) -> list[Row]:
    return [Row(*row) for row in zip(*map(of_halves, pair), strict=True)]


def _numbers(array: Int64, rows: Sequence[Int32], step: Any = 1, at: Any = 0) -> list[Float32]:
    return [ptx.load_if(r >= 0, array + 4 * Int64(r * step + at), Float32(0)) for r in rows]


def head_lse(p: IndexLoss, queries: Sequence[Int32], head: Int32) -> list[Float32]:
    return _numbers(p.teacher_lse, queries, p.teacher_heads, head)


def _any_large(biases: list[Float32]) -> Boolean:
    return cute.arch.vote_any_sync(softmax.is_large(biases[0]) | softmax.is_large(biases[1]))


def _cap_large_rows(exponents: cute.Tensor, biases: list[Float32]) -> list[Float32]:
    large = [softmax.is_large(bias) for bias in biases]
    for i in range(cute.size(exponents)):
        capped = softmax.capped(exponents[i], biases[i // 2 % 2])
        exponents[i] = ptx.select(large[i // 2 % 2], capped, exponents[i])
    return [ptx.select(large[half], 0.0, biases[half]) for half in HALVES]


@cute.jit
def log_weights(scores: cute.Tensor, scale_log2: Float32, lse: list[Float32]) -> cute.Tensor:
    """In units of log2, unmasked. Writing the scores would make ptxas wait for every product."""
    biases, result = [-ptx.LOG2_E * x for x in lse], fragments.accumulator(2 * cute.size(scores))
    for i in range_constexpr(cute.size(scores)):
        result[i] = scores[i] * scale_log2 + biases[i // 2 % 2]
    while _any_large(biases):  # at most once; an `if` would become predicates
        biases = _cap_large_rows(result, biases)
    return result


def add_weights(total: cute.Tensor, logs: cute.Tensor, first: int = 0) -> None:
    for i in range(cute.size(logs)):
        total[first + i] += ptx.exp2(logs[i])


def add_head(p: IndexLoss, total: cute.Tensor, scores: cute.Tensor, lse: list[Float32]) -> None:
    add_weights(total, log_weights(scores, p.teacher_scale_log2, lse))


def normalize(p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row]) -> None:
    """Make them p and log2(q), which are 0 and -inf for hidden keys."""
    lse = _numbers(p.student_lse, [row.query for row in rows])
    scale_log2 = ptx.times_factor(p.student_scale_log2, p.index_scale_factor)
    share = 1.0 / Float32(p.teacher_heads)
    hidden, limits = zip(*(unpack_limit(row.limit) for row in rows), strict=True)
    logits.store(log_weights(logits, scale_log2, lse).load())
    for i in range(cute.size(teacher)):
        teacher[i] *= share
    masks.hide_columns(teacher, limits, Int32(0), 0.0)
    masks.hide_columns(logits, limits, Int32(0), -ptx.INF)
    _hide_before_windows(teacher, logits, hidden)


@cute.jit
def _hide_before_windows(
    teacher: cute.Tensor, logits: cute.Tensor, hidden: Sequence[Int32]
) -> None:
    if cute.arch.vote_any_sync(hidden[0] | hidden[1] != 0):
        masks.hide_first_columns(teacher, hidden, 0.0)
        masks.hide_first_columns(logits, hidden, -ptx.INF)


def write_losses(p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row]) -> None:
    for half, row in enumerate(rows):
        loss = Float32(0)
        for i in fragments.elements(teacher, half):
            divergence = teacher[i] * (ptx.log2(teacher[i]) - logits[i]) * (1 / ptx.LOG2_E)
            divergence = ptx.select(teacher[i] < 1e-37, 0.0, divergence)
            loss += divergence + ptx.exp2(logits[i]) - teacher[i]
        entry = Int64(row.query - row.statistics) * p.top_k + row.sums
        leader = (row.limit > 0) & (cute.arch.lane_idx() & 3 == 0)
        ptx.store_if(leader, p.losses + 4 * entry, [fragments.quad_sum(loss)])


def d_scores(
    p: IndexLoss, teacher: cute.Tensor, logits: cute.Tensor, rows: list[Row], dtype: Any
) -> list[Int32]:
    """As a left operand."""
    d_loss, size = _numbers(p.d_loss, [row.query for row in rows]), cute.size(teacher)
    values = [(ptx.exp2(logits[i]) - teacher[i]) * d_loss[i // 2 % 2] for i in range(size)]
    return ptx.pack(dtype, values)
