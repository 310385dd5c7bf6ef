"""Queries, keys and values for decode, from global memory to the registers that mma.sync reads.

A dot product does not care about the order of its channels, so each thread loads whole vectors,
pairs their channels in whatever way is cheapest, and the queries and the output follow suit.

Quantized formats are cheapest to widen to float16, so their products use that whatever the queries'
type. Each query row is first scaled by a power of two that brings it into range.
"""

import dataclasses
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..catalog import Variant
from ..common import fragments, ptx, softmax
from ..common.pages import Chunk
from ..common.widen import Raw, Widener, interleave, permute

_HEADROOM = 2.0**13  # a scaled row's largest value lies between this and twice that


class DecodeOperands(Widener):
    """`dtype` is that of the products, and `query_dtype` that of the queries and the output."""

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype
        super().__init__(
            dataclasses.replace(variant, dtype="float16") if variant.cache else variant
        )
        self.query_dtype = ptx.DTYPES[variant.dtype]
        self.key_channels = 128 // self.bits  # in one load
        self.value_channels = min(self.key_channels, 16)

    def load_query(self, p: Any, row: Int32, live: Any) -> tuple[list[Int32], Float32 | float]:
        """This thread's share of a row, and the factor that its scores need."""
        size = self.key_channels
        first = p.query + 2 * (Int64(row) * self.head_dim + (cute.arch.lane_idx() & 3) * size)
        offsets = [at + i for at in range(0, self.head_dim, 4 * size) for i in range(0, size, 8)]
        words = [word for at in offsets for word in ptx.load_words_if(live, first + 2 * at)]
        if self.format is None:
            return words, 1.0
        values = ptx.unpack(self.query_dtype, words)
        if self.format == "nvfp4":
            values = [values[i - i % 8 + i % 8 // 2 + i % 2 * 4] for i in range(len(values))]
        largest = fragments.quad_max(softmax.largest([cute.math.abs(value) for value in values]))
        power = cutlass.min(cutlass.max(largest.bitcast(Int32) >> 23, 16), 253) << 23
        up = ((254 << 23) - power).bitcast(Float32) * _HEADROOM
        scale = self.tensor_scale(p, "key")
        sign = Float32(scale > 0.0) - Float32(scale < 0.0)
        scaled = ptx.pack(self.dtype, [x * up for x in values])
        return scaled, power.bitcast(Float32) * sign / _HEADROOM

    def _load_rows(
        self, p: Any, name: str, piece: Chunk, keys: list[Int32], at: Int32, lanes: int
    ) -> list[list[Raw]]:
        """Rows that `lanes` threads share, of which this is number `at`.

        A key past the piece's count reads its last key instead, and then gets no weight.
        """
        size = self.key_channels if name == "key" else self.value_channels
        first = (Int64(piece.first_key) * p.kv_heads + piece.kv_head) * self.head_dim + at * size
        data = getattr(p, name) + (first * self.bits >> 3)
        scales, rows = getattr(p, f"{name}_block_scales") + (first >> 4), []
        hint = ".L2::64B" if self.format == "nvfp4" else ""
        for key in keys:
            row = cutlass.min(key, piece.count - 1) * p.kv_heads
            address = ptx.step_address(data, row, self.head_dim * self.bits // 8)
            scale = Int32(0)
            if self.format == "nvfp4":
                scale = ptx.load(
                    ptx.step_address(scales, row, self.head_dim // 16), Int32, f"u{size // 2}"
                )
            offsets = range(0, self.head_dim * self.bits // 8, lanes * size * self.bits // 8)
            rows.append(
                [
                    (ptx.load_words(address + i, size * self.bits // 32, hint), scale)
                    for i in offsets
                ]
            )
        return rows

    def load_keys(self, p: Any, piece: Chunk) -> list[list[Raw]]:
        lane = cute.arch.lane_idx()
        return self._load_rows(p, "key", piece, [(lane >> 2) + i for i in (0, 8)], lane & 3, 4)

    def load_values(self, p: Any, piece: Chunk) -> list[list[Raw]]:
        lane = cute.arch.lane_idx()
        return self._load_rows(
            p, "value", piece, [2 * (lane & 3) + i for i in (0, 1, 8, 9)], lane >> 2, 8
        )

    def prefetch(self, p: Any, piece: Chunk) -> None:
        """Ask L2 for an fp8 piece: lanes 0 to 15 for its keys, the others for its values."""
        is_value, key = ptx.divide(cute.arch.lane_idx(), 16)
        row = Int64(piece.first_key + key) * p.kv_heads + piece.kv_head
        array = ptx.select(is_value != 0, p.value, p.key)
        ptx.prefetch_if(key < piece.count, array + row * self.head_dim)

    def _nibbles(self, word: Int32, factors: Int32) -> list[Int32]:
        """Nibble i of both halves, for each i. A float16's high byte holds a whole code."""
        text = "lop3.b32 $0, $1, $2, 0x80808080, 0xE4;"  # the first's signs, the second's rest
        even, odd = (
            ptx.asm(text, *pair, outputs=[Int32], pure=True)[0]
            for pair in ((word << 4, word << 1), (word, word >> 3))
        )
        return [self.multiply(x & -0x71FF7200, factors) for x in (even << 8, odd << 8, even, odd)]

    def key_words(self, row: list[Raw]) -> list[Int32]:
        """In the order of `load_query`."""
        if self.format != "nvfp4":
            return [word for raw in row for word in self.widen(raw)]
        [(words, scales)] = row
        factors = interleave(*[self.block_factors(scales)] * 2)
        return [x for i, word in enumerate(words) for x in self._nibbles(word, factors[i // 2])]

    def value_words(self, first: list[Raw], second: list[Raw]) -> list[Int32]:
        """For each of this thread's channels, two keys' values."""
        pairs = [
            pair
            for a, b in zip(first, second, strict=True)
            for pair in zip(a[0], b[0], strict=True)
        ]
        if self.format == "fp8":
            return self.widen(
                ([permute(*pair, s) for pair in pairs for s in (0x5140, 0x7362)], Int32(0))
            )
        words = [word for pair in pairs for word in interleave(*pair)]
        if self.format is None:
            return words
        factors = self.block_factors(permute(first[0][1], second[0][1], 0x40))
        return [x for word in words for x in self._nibbles(word, factors)]
