"""What every family's score_tokens does around its products.

Of a consumer's 128 columns each thread of a quad gets 32. They are neighbours in [T, J], so that
the sum over heads stays within a thread, or at J = 64 within two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ..attention.ranks import EMPTY, rank_of
from ..attention.relu import relu
from ..attention.spans import find_span
from ..cache.block_scales import SPARE_VECTOR
from ..cache.formats import FP8_SIGNS
from ..cache.pages import Chunk, head_offset, locate
from ..cache.reader import SCALES, CacheReader
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from ..splits.records import Split, find_split
from ..variant import Variant
from .params import COLUMNS, SPLIT_MULTIPLE, ScoreTokens

OWN = COLUMNS // 4  # a thread's columns
HEAD_COUNTS = (4, 8, 16, 32)  # of one query, that a thread may have
ABSENT = -0x2153  # a NaN, in place of the scale of a key that is not there


class Span(NamedTuple):
    """A tile's tokens of one sequence, and a split of their keys."""

    work_item: Int32  # past the last, once there is no more
    begin: Int32  # in the query chunk
    end: Int32
    key_start: Int32
    first_key: Int32  # from `key_start`
    end_key: Int32

    def exists(self, p: ScoreTokens) -> cutlass.Boolean:
        return self.work_item < p.work_items


def _find_split(p: ScoreTokens, work_item: Int32) -> Split:
    """Even splits go tile by tile, so that those which run together read the same keys."""
    number, tile = ptx.divide(work_item, p.tiles)
    even, planned = Split(tile, number, p.splits.each, tile), find_split(p.splits, work_item)
    pairs = zip(planned, even, strict=True)
    return Split(*(ptx.select(p.splits.by_number != 0, *pair) for pair in pairs))


@cute.jit
def _find(p: ScoreTokens, work_item: Int32, begin: Int32) -> Span:
    """The first span with keys, from a work item's token `begin` on. Call from a whole warp."""
    end, key_start, first_key, end_key = begin, Int32(0), Int32(0), Int32(0)
    while (first_key >= end_key) & (work_item < p.work_items):
        split = _find_split(p, work_item)
        begin = cutlass.max(end, split.tile * p.tile_tokens)
        last = cutlass.min((split.tile + 1) * p.tile_tokens, p.tokens)
        if begin < last:
            end, key_start, keys = find_span(p, p.first_token, begin, last)
            each = ptx.divide(keys + split.count - 1, split.count)[0]
            each = cutlass.max(each + SPLIT_MULTIPLE - 1 & -SPLIT_MULTIPLE, p.least_keys)
            first_key = split.number * each
            end_key = first_key + cutlass.min(keys - first_key, each)
        else:
            following = work_item + cute.arch.grid_dim()[0]
            work_item, end = ptx.select(split.tile < 0, p.work_items, following), Int32(0)
    fields = work_item, begin, end, key_start, first_key, end_key
    return Span(*map(cute.arch.make_warp_uniform, fields))


def first_span(p: ScoreTokens) -> Span:
    return _find(p, cute.arch.block_idx()[0], Int32(0))


def next_span(p: ScoreTokens, span: Span) -> Span:
    return _find(p, span.work_item, span.end)


class Writer(NamedTuple):
    """Turns a thread's products into ranks."""

    weights: list[Float32]
    ranks: Int64  # of its first query, at its row of the sequence's first warp tile
    queries: Int32  # that are the span's, from that one on

    def sum_heads(self, products: cute.Tensor, heads: int, narrow: bool) -> list[Float32]:
        """For each query, of which a thread has `heads`, and each half of the warp tile."""
        rows = [fragments.row_values(products, half) for half in HALVES]
        parts = [slice(first, first + heads) for first in range(0, OWN, heads)]
        return [_weighted(row[part], self.weights[part], narrow) for part in parts for row in rows]

    def write(self, p: ScoreTokens, totals: list[Float32], key: Int32, scales: list[Int32]) -> None:
        """Those of `sum_heads`, for the warp tile at `key`."""
        for query in range(len(totals) // 2):
            sums = totals[2 * query : 2 * query + 2]
            address = self.ranks + 4 * Int64(key) + 4 * query * Int64(p.stride)
            live = query < self.queries
            if len(totals) == 2:  # at J = 64 the even thread takes one half, and the odd the other
                paired, odd = p.head_shift == 6, cute.arch.lane_idx() & 1 != 0
                other = cute.arch.shuffle_sync_bfly(ptx.select(odd, sums[0], sums[1]), 1)
                other = ptx.select(paired, other, 0.0)
                sums = [total + other for total in sums]
                lives = [live & ~(paired & odd), live & ~(paired & ~odd)]
            else:
                lives = [live, live]
            for half in HALVES:
                score = sums[half] * cute.math.abs(scales[half].bitcast(Float32))
                rank = ptx.select(scales[half] == ABSENT, EMPTY, rank_of(score))
                ptx.store_if(lives[half], address + 32 * half, [rank])


def _weighted(products: list[Float32], weights: list[Float32], narrow: bool) -> Float32:
    """Of their positive parts. Long sums take two chains.

    Narrow products are never infinite, so an addition, at twice the rate, gives twice that part.
    """
    chains: dict[int, Float32] = {}
    for i, (product, weight) in enumerate(zip(products, weights, strict=True)):
        positive = product + cute.math.abs(product) if narrow else relu(product)
        chain = i % 2 if len(products) > 8 else 0
        chains[chain] = positive * weight + chains[chain] if chain in chains else positive * weight
    return chains[0] + chains[1] if 1 in chains else chains[0]


def read_scales(words: Int32, first_row: Int32) -> list[Int32]:
    """Those that `copy_keys` wrote, for the warp tile at a step's `first_row`."""
    row = first_row + (cute.arch.lane_idx() >> 2)
    return [ptx.load_shared(words + 4 * (row + 8 * half))[0] for half in HALVES]


def is_negative(p: ScoreTokens) -> cutlass.Boolean:
    """The product of the tensor scales."""
    return (ptx.load_factor(p.query_scale) < 0.0) != (ptx.load_factor(p.key_scale) < 0.0)


class ScoringKernel(ptx.Static):
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        self.reader = reader = CacheReader(variant)
        self.head_dim, self.narrow, self.dtype = reader.head_dim, reader.narrow, reader.operand
        self.dequantizes = reader.quantized and not self.narrow
        self.is_scaled = self.narrow and reader.scale_bytes > 0  # see cache/block_scales.py
        self.row_bytes = 2 * reader.query_width  # of an operand

    def copy_rows(self, array: Int64, sources: Int32, row_bytes: int, tile: Any) -> None:
        """Start copying a warp tile. Lane i names row i's source, or -1 for zeros."""
        raise NotImplementedError

    def place(self, tile: Any, row: Int32, vector: int) -> Int32:
        """The address of a 16-byte vector of such a warp tile."""
        raise NotImplementedError

    def copy_block_scales(self, array: Int64, sources: Int32, tile: Any) -> None:
        vector = SPARE_VECTOR if self.is_scaled else SCALES
        target = self.place(tile, cute.arch.lane_idx() & 15, vector)
        ptx.copy_async_if(sources >= 0, target, array + 8 * Int64(sources), 8)

    def at_first_key(self, p: ScoreTokens) -> ScoreTokens:
        """For `copy_keys`: with the addresses of a view's first row."""
        tokens, rows = head_offset(p.heads, "key", Int32(0))
        row = Int64(cute.arch.make_warp_uniform(tokens * p.token_rows + rows))
        scales = ptx.select(p.key_scales != 0, p.key_scales + 4 * row, Int64(0))
        p = p._replace(key_block_scales=p.key_block_scales + row * self.reader.scale_bytes)
        return p._replace(key=p.key + row * self.reader.data_bytes, key_scales=scales)

    def find_keys(self, p: ScoreTokens, span: Span, key: Int32) -> Int32:
        """Lanes i and 16 + i get the row of the span's key `key` + i, or -1."""
        keys = Chunk(span.key_start, span.end_key, Int32(0))
        found = locate(p.pages, keys.after(key + (cute.arch.lane_idx() & 15)), 1)
        return ptx.select(found.count > 0, found.first_key * p.token_rows, -1)

    def copy_keys(self, p: ScoreTokens, source: Int32, tile: Any, words: Int32) -> None:
        """A warp starts copying 16 keys that it has found, and a word for each: its scale."""
        row = cute.arch.lane_idx() & 15
        self.copy_rows(p.key, source, self.reader.data_bytes, tile)
        if self.reader.scale_bytes:
            self.copy_block_scales(p.key_block_scales, source, tile)
        word = ptx.select(source < 0, ABSENT, Float32(1).bitcast(Int32))
        copy = "@p cp.async.ca.shared.global [$1], [$2], 4; @!p st.shared.b32 [$1], $3;"
        text = f"{{ .reg .pred p; setp.ne.b32 p, $0, 0; {copy} }}"
        scale = p.key_scales + 4 * Int64(source)
        ptx.asm(text, (source >= 0) & (p.key_scales != 0), words + 4 * row, scale, word)

    def dequantize_keys(self, place: Callable[[Int32, Int32], Int32], tile: Int32) -> None:
        """A warp tile in place, once the warp has waited for its copies. `place` gives offsets."""
        cute.arch.sync_warp()
        for first in (0, 8):
            self.reader.dequantize_eight(place, tile + place(Int32(first), Int32(0)))

    def copy_queries(
        self, p: ScoreTokens, span: Span, token: Int32, first_column: Int32, tile: Any
    ) -> None:
        """A warp starts copying 16 columns of the queries that begin with `token`."""
        column = first_column + (cute.arch.lane_idx() & 15)
        own = OWN * (column >> 1 & 3) + 2 * (column >> 3) + (column & 1)
        source = (p.first_token + token << p.head_shift) + own
        source = ptx.select(token + (own >> p.head_shift) < span.end, source, -1)
        self.copy_rows(p.query, source, self.row_bytes, tile)
        if self.is_scaled:
            self.copy_block_scales(p.query_block_scales, source, tile)

    @cute.jit
    def finish_queries(
        self,
        p: ScoreTokens,
        tile: Int32,
        size: Constexpr,
        thread: Int32,
        threads: Constexpr,
        sync: Constexpr,
    ) -> None:
        """Wait for the copies of some threads. A negative tensor scale negates the queries."""
        negative = is_negative(p)
        ptx.asm("cp.async.wait_all;")
        sync()
        if negative & (not self.is_scaled):
            signs = FP8_SIGNS if cutlass.const_expr(self.narrow) else -0x7FFF8000
            for at in cutlass.range(4 * thread, size, 4 * threads, unroll=1):
                ptx.store_shared(tile + at, [ptx.load_shared(tile + at)[0] ^ signs])
            sync()

    def make_writer(self, p: ScoreTokens, span: Span, token: Int32) -> Writer:
        """For the queries that begin with `token`."""
        lane = cute.arch.lane_idx()
        first, weights = OWN * (lane & 3), []
        factor = cute.math.abs(ptx.load_factor(p.query_scale) * ptx.load_factor(p.key_scale))
        factor *= 0.5 if self.narrow else self.reader.format.gain  # see `_weighted`
        for i in range(0, OWN, 4):
            live = token + (first + i >> p.head_shift) < span.end
            at = 4 * Int64((p.first_token + token << p.head_shift) + first + i)
            given = ptx.load_words_if(live, p.weights + at)
            scales = ptx.load_words_if(live & (p.query_scales != 0), p.query_scales + at)
            for weight, scale in zip(given, scales, strict=True):
                size = ptx.select(p.query_scales != 0, cute.math.abs(scale.bitcast(Float32)), 1.0)
                weights.append(weight.bitcast(Float32) * (size * factor))
        token += first >> p.head_shift
        ranks = p.ranks + 4 * (Int64(token) * p.stride + (lane >> 2))
        # Through a shuffle, or ptxas would work it out again in every step.
        low, high = (cute.arch.shuffle_sync(Int32(x), lane) for x in (ranks, ranks >> 32))
        return Writer(weights, Int64(high) << 32 | Int64(cutlass.Uint32(low)), span.end - token)
