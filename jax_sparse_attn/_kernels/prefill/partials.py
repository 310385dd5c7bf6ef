"""Partial results in the workspace: writing a warp tile of them, and merging them into a warp tile.

They keep the order of the accumulators, so that neither writer nor reader shuffles: a row is a
series of 16-byte vectors per thread, and the eight threads of two rows fill a 128-byte line.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr

from ..attention import softmax
from ..attention.online_softmax import Rows, raise_row_maxes
from ..hardware import ptx
from ..hardware.fragments import HALVES, elements, first_vector, row_values
from .params import AttendStrays, AttendTiles
from .tiles import Span

Sources = Sequence[Sequence[tuple[Boolean, Int32]]]  # for each half: if there is a row, and which


def live_rows(p: AttendStrays, first_row: Int32, pairs: Int32) -> list[Boolean]:
    """Whether this thread's rows, of the 16 at a gathered tile's `first_row`, have a pair."""
    return [first_row + (cute.arch.lane_idx() >> 2) + 8 * half < pairs * p.group for half in HALVES]


def _row_bytes(acc_o: cute.Tensor, dtype: Any) -> int:
    return cute.size(acc_o) * dtype.width // 4


def _partial_vectors(
    p: AttendStrays | AttendTiles, row: Int32, acc_o: cute.Tensor, dtype: Any
) -> list[Int64]:
    first = first_vector(p.partials, row, size := _row_bytes(acc_o, dtype))
    return [first + offset for offset in range(0, 2 * size, 128)]


def _store_partial(
    p: AttendStrays,
    acc_o: cute.Tensor,
    half: int,
    factor: Float32,
    row: Int32,
    live: Boolean,
    dtype: Any,
) -> None:
    words = ptx.pack(dtype, [value * factor for value in row_values(acc_o, half)])
    for i, address in enumerate(_partial_vectors(p, row, acc_o, dtype)):
        ptx.store_if(live, address, words[4 * i : 4 * i + 4], ".cs")


@cute.jit
def store_partials(
    p: AttendStrays,
    acc_o: cute.Tensor,
    results: Sequence[tuple[Float32, Float32]],
    first_row: Int32,
    live: Sequence[Boolean],
    dtype: Constexpr,
) -> None:
    """Write a warp tile from partial row `first_row` on, given each half's `normalizer`."""
    for half in range_constexpr(2):
        (factor, lse), row = results[half], first_row + (cute.arch.lane_idx() >> 2) + 8 * half
        leader = live[half] & (cute.arch.lane_idx() & 3 == 0)
        ptx.store_if(leader, p.partial_lse + Int64(row) * 4, [lse])
        if p.wide_partials != 0:
            _store_partial(p, acc_o, half, factor, row, live[half], Float32)
        else:
            _store_partial(p, acc_o, half, factor, row, live[half], dtype)


def _merge_batch(p: AttendTiles, rows: Rows, sources: Sources, dtype: Any) -> None:
    """Add some partial results to each half. All their loads are in flight together."""
    lses, words = [], []
    for half in HALVES:
        missing = Float32(-ptx.INF)
        lses.append(
            [ptx.load_if(ok, p.partial_lse + Int64(row) * 4, missing) for ok, row in sources[half]]
        )
        words.append(
            [
                [ptx.stream_in_if(ok, at) for at in _partial_vectors(p, row, rows.acc_o, dtype)]
                for ok, row in sources[half]
            ]
        )
    raise_row_maxes(
        rows,
        [softmax.candidate_row_max(softmax.largest(lses[h]), sources[h][0][0]) for h in HALVES],
    )
    for half in HALVES:
        for (ok, _), lse, vectors in zip(sources[half], lses[half], words[half], strict=True):
            weight = ptx.select(ok, ptx.exp2(lse - rows.row_max[half]), 0.0)
            rows.row_sum[half] += 0.25 * weight  # each thread of the quad adds a share
            values = [value for vector in vectors for value in ptx.unpack(dtype, vector)]
            for i, value in zip(elements(rows.acc_o, half), values, strict=True):
                rows.acc_o[i] += weight * value


def _find_partial(p: AttendTiles, slot: Int32, entry: Int32, count: Int32) -> Int32:
    return ptx.load_if(entry < count, ptx.address_of(p.strays, slot * p.top_k + entry), Int32(0))


@cute.jit
def _merge_all(
    p: AttendTiles,
    rows: Rows,
    slots: Sequence[Int32],
    counts: Sequence[Int32],
    offsets: Sequence[Int32],
    dtype: Constexpr,
) -> None:
    batch = const_expr(32 // dtype.width)  # as many as fit the registers that scores have freed
    most = cute.arch.warp_redux_sync(cutlass.max(counts[0], counts[1]), "max")
    for first in cutlass.range(0, most, batch, unroll=1):
        entries = [first + i for i in range(batch)]
        sources = [
            [
                (i < counts[h], _find_partial(p, slots[h], i, counts[h]) + offsets[h])
                for i in entries
            ]
            for h in HALVES
        ]
        _merge_batch(p, rows, sources, dtype)


@cute.jit
def merge_strays(
    p: AttendTiles,
    rows: Rows,
    slots: Sequence[Int32],
    live: Sequence[Boolean],
    offsets: Sequence[Int32],
    dtype: Constexpr,
) -> None:
    """Add the partial results of the tokens at `slots`. `offsets` lead from a stray to its row."""
    counts = [
        ptx.load_if(live[half], ptx.address_of(p.stray_count, slots[half]), Int32(0))
        for half in HALVES
    ]
    if p.wide_partials != 0:
        _merge_all(p, rows, slots, counts, offsets, Float32)
    else:
        _merge_all(p, rows, slots, counts, offsets, dtype)


def look_up_first(p: AttendTiles, span: Span, consumer: Int32) -> list[Int32]:
    """For `prefetch`. Each lane takes one of the first strays of the consumer's tokens."""
    entry, member = ptx.divide(ptx.fresh("laneid"), p.consumer_tokens)
    token = consumer * p.consumer_tokens + member
    slot, inside = span.first_slot + token, (token >= span.begin) & (token < span.end)
    count = ptx.load_if(inside, ptx.address_of(p.stray_count, slot), Int32(0))
    return [count, _find_partial(p, slot, entry, ptx.select(inside, p.top_k, 0))]


@cute.jit
def prefetch(p: AttendTiles, found: Sequence[Int32], first_row: Int32, head_dim: Constexpr) -> None:
    """Bring those partial results to L2. The round's start at `first_row`."""
    count, row = found[0], found[1] - first_row
    if ptx.divide(ptx.fresh("laneid"), p.consumer_tokens)[0] < count:
        row_bytes = 2 * head_dim << p.wide_partials
        start, size = p.partials + Int64(row & -2) * row_bytes, (p.group + 1 & -2) * row_bytes
        ptx.asm("cp.async.bulk.prefetch.L2.global [$0], $1;", start, size)
        ptx.prefetch_if(True, p.partial_lse + 4 * Int64(row))
