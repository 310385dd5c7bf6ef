"""Attention with both products in fp8, for one warpgroup and its 64 rows.

e4m3 has little range, and Hopper sums it with fewer bits than float32 has. So each block's weights
are relative to the block's own largest, and its P @ V is a sum of its own, added in float32.

wgmma cannot transpose bytes. The warps that would dequantize values transpose them instead, into
the second half of their stage, with the keys in the order in which a thread holds their weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from ..hardware import fragments, ptx, wgmma
from ..hardware.baton import Baton
from ..hardware.fragments import HALVES
from ..hardware.swizzle import chunk_offset, swizzled_tile
from ..variant import Variant
from . import online_softmax, softmax
from .online_softmax import Rows
from .products_sm90 import Products

TOP = 8.0  # log2 of a block's largest weight
RANGE = 40.0  # the furthest below its row's max that a block is taken to be, so that sums fit
PART = 64  # channels in one product


class Weights(NamedTuple):
    words: list[Int32]
    factors: list[Float32]  # for each half: for the sums so far


def _round(weights: cute.Tensor) -> list[Int32]:
    """As a left operand. A word has a row's two pairs among 16 keys."""
    pair = "cvt.rn.satfinite.e4m3x2.f32"
    text = f"{{ .reg .b16 a, b; {pair} a, $2, $1; {pair} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
    firsts = [i + 2 * half for i in range(0, cute.size(weights), 8) for half in HALVES]
    fours = [[weights[first + i] for i in (0, 1, 4, 5)] for first in firsts]
    return [ptx.asm(text, *four, outputs=[Int32], pure=True)[0] for four in fours]


def _follow(
    rows: Rows, logits: Sequence[Float32], wanted: Sequence[Boolean]
) -> tuple[list[Float32], list[Float32]]:
    """Given a block's largest logits: each row's max, and the base of its weights."""
    logits = [ptx.select(wanted[half], logits[half], -ptx.INF) for half in HALVES]
    peaks = [cute.arch.fmax(rows.bias[half], logits[half]) for half in HALVES]
    bases = [cute.arch.fmax(logits[half], peaks[half] - RANGE) for half in HALVES]
    return peaks, [ptx.select(wanted[half], bases[half], rows.row_max[half]) for half in HALVES]


@cute.jit
def _prepare(
    rows: Rows, scores: cute.Tensor, wanted: Sequence[Boolean], scale_log2: Float32
) -> tuple[list[Float32], list[Float32]]:
    """Raise the rows' maxima, and return their bases and biases. The usual step has one branch."""
    logits = online_softmax.quick_logits(scores, scale_log2)
    peaks, bases = _follow(rows, logits, wanted)
    biases = [ptx.select(wanted[half], TOP - bases[half], -ptx.INF) for half in HALVES]
    unusual = [wanted[half] & softmax.is_unusual(logits[half]) for half in HALVES]
    was_large = cute.arch.fmax(rows.bias[0], rows.bias[1]) > softmax.LARGE
    rare = cute.arch.vote_any_sync(unusual[0] | unusual[1] | was_large)
    while rare:  # at most once; an `if` would become predicates
        logits = online_softmax.largest_logits(online_softmax.own_logits(scores, scale_log2))
        peaks, bases = _follow(rows, logits, wanted)
        online_softmax.shift_large_rows(bases, scores, scale_log2, wanted)
        biases = [ptx.select(wanted[h], softmax.bias_for(bases[h]) + TOP, -ptx.INF) for h in HALVES]
        rare = ptx.fresh("laneid") < 0
    rows.bias[0], rows.bias[1] = peaks
    return bases, biases


def _start_part(words: Sequence[Int32], values: wgmma.Operand) -> cute.Tensor:
    part = fragments.accumulator(PART)
    wgmma.start(part, words, values)
    return part


class Fp8Products(Products):
    def prepare_tile(self, key_scale: Any, name: str, tile: Int32, warp: Any, warps: int) -> None:
        if name == "key":
            super().prepare_tile(key_scale, name, tile, warp, warps)
        else:
            self._transpose(tile, Int32(warp), warps)

    def _transposed(self, tile: Int32, channel: Any) -> tuple[Int32, Any, Any]:
        """The tile, and a channel's row and first vector. With 64 keys two share each row."""
        if self.block_size == 128:
            return tile + self.key_bytes, channel, 0
        return tile + self.key_bytes, channel & PART - 1, channel >> 6 << 2

    @cute.jit
    def _transpose(self, tile: Int32, warp: Int32, warps: Constexpr) -> None:
        """A lap takes 16 channels. Half the rows swap their two, so that stores meet every bank."""
        lane = ptx.fresh("laneid")
        selector = ptx.select(lane < 16, Int32(0x6420), 0x7531)
        channel = 2 * (lane & 7) + ((lane >> 2 ^ lane >> 3) & 1)
        for vector in cutlass.range(warp, self.head_dim // 16, warps, unroll=1):
            source = tile + chunk_offset(0, lane, vector)
            target, row, first = self._transposed(tile, 16 * vector + channel)
            target += chunk_offset(0, row, first + (lane >> 4))
            loaded = [ptx.load_matrices(source + 128 * 32 * i, transposed=True) for i in range(2)]
            for i in range_constexpr(self.block_size // 32):
                pairs = loaded[i]
                words = [
                    ptx.asm(
                        "prmt.b32 $0, $1, $2, $3;",
                        *pairs[j : j + 2],
                        own,
                        outputs=[Int32],
                        pure=True,
                    )[0]
                    for j in (0, 2)
                    for own in (selector, selector ^ 0x1111)
                ]
                if const_expr(i + 2 < self.block_size // 32):  # two loads stay in flight
                    loaded.append(ptx.load_matrices(source + 128 * 32 * (i + 2), transposed=True))
                ptx.store_matrices(target ^ 32 * i, words)

    def value_parts(self, value: Int32) -> list[cute.Tensor]:
        places = [self._transposed(value, first) for first in range(0, self.head_dim, PART)]
        addresses = [tile + 128 * row + 16 * vector for tile, row, vector in places]
        return [
            swizzled_tile(self.operand, at, PART, self.block_size, alignment=64) for at in addresses
        ]

    def begin_steps(self) -> Rows:
        """Until `end_steps`, sums are relative to the last block, and `bias` is the true max."""
        return super().begin_steps()._replace(bias=online_softmax.filled_pair(-ptx.INF))

    def weigh_step(
        self,
        rows: Rows,
        scores: cute.Tensor,
        wanted: Sequence[Boolean],
        mask: online_softmax.Mask,
        scale_log2: Float32,
        baton: Baton,
    ) -> Weights:
        """A step of the online softmax, for `add_values`."""
        online_softmax.mask_step(scores, wanted, *mask)
        (bases, biases), factors = _prepare(rows, scores, wanted, scale_log2), []
        baton.take()
        row_sums = online_softmax.exponentiate(scores, scale_log2, biases, (13 / 16, baton.hand_on))
        for half, row_sum in enumerate(row_sums):
            factor = ptx.select(wanted[half], ptx.exp2(rows.row_max[half] - bases[half]), 1.0)
            rows.row_max[half], rows.row_sum[half] = (
                bases[half],
                rows.row_sum[half] * factor + row_sum,
            )
            factors.append(factor)
        words = _round(scores)
        # Never true. Without it ptxas adds up the weights between the next products.
        words[0] = ptx.select(rows.row_sum[0] + rows.row_sum[1] < 0.0, 0, words[0])
        return Weights(words, factors)

    def add_values(
        self, acc_o: cute.Tensor, weights: Weights, values: Sequence[wgmma.Operand]
    ) -> None:
        """`acc_o` += P @ V. One part is added while the next is computed."""
        parts = [_start_part(weights.words, part) for part in values]
        for done, part in enumerate(parts):
            wgmma.wait(len(parts) - 1 - done)
            for i, at in enumerate(range(done * PART // 2, (done + 1) * PART // 2)):
                acc_o[at] = acc_o[at] * weights.factors[i // 2 % 2] + part[i]

    def end_steps(self, rows: Rows) -> None:
        factors = [ptx.exp2(rows.row_max[half] - rows.bias[half] - TOP) for half in HALVES]
        factors = [ptx.select(rows.bias[half] == -ptx.INF, 1.0, factors[half]) for half in HALVES]
        rows.rescale(factors)
        for half in HALVES:
            rows.row_max[half], rows.row_sum[half] = (
                rows.bias[half],
                rows.row_sum[half] * factors[half],
            )

    def weigh_block(
        self, scores: cute.Tensor, scale_log2: Float32, baton: Baton
    ) -> tuple[list[Int32], list[tuple[Float32, Float32]]]:
        results = self.exponentiate_block(scores, scale_log2, baton, TOP)
        return _round(scores), results

    def weigh_values(self, acc_o: cute.Tensor, weights: Sequence[Int32], value: Int32) -> None:
        parts = [_start_part(weights, part) for part in self.value_parts(value)]
        wgmma.wait()
        for i in range(cute.size(acc_o)):
            acc_o[i] = parts[2 * i // PART][i % (PART // 2)]


def products_for(variant: Variant) -> Products:
    return Products(variant) if variant.dtype in ptx.DTYPES else Fp8Products(variant)
