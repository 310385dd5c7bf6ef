"""Queries, keys and values for decode, on their way to the registers that mma.sync reads.

A dot product does not care about the order of its channels, so each thread reads whole vectors,
pairs their channels in whatever way is cheapest, and the queries and the output follow suit.

Quantized formats are cheapest to dequantize to float16, so their products use that whatever the
queries' type. Each query row is first scaled by a power of two that brings it into range.
"""

import dataclasses
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..attention import softmax
from ..cache.pages import PIECE, Chunk
from ..cache.reader import CacheReader, Place, Raw, interleave, permute
from ..hardware import fragments, ptx
from ..variant import Variant

_HEADROOM = 2.0**13  # a scaled row's largest value lies between this and twice that


class DecodeOperands(CacheReader):
    """`dtype` is that of the products, and `query_dtype` that of the queries and the output."""

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype
        super().__init__(
            dataclasses.replace(variant, dtype="float16") if variant.cache else variant
        )
        self.query_dtype = ptx.DTYPES[variant.dtype]
        self.key_channels = 128 // self.bits  # in one read
        self.value_channels = min(self.key_channels, 16)
        scale_bytes = self.head_dim // 16 if self.format == "nvfp4" else 0
        self.tile_bytes = PIECE * (self.data_bytes + scale_bytes)
        self.stage_bytes = 2 * self.tile_bytes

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

    def _place(self, tile: Int32) -> Place:
        """A piece's rows, swizzled for the reads below, and then their block scales."""
        size = self.data_bytes

        def place(row: Int32, vector: Int32 | int) -> Int32:
            if isinstance(vector, int):  # only SCALES is a constant
                return tile + PIECE * size + row * (self.head_dim // 16)
            swizzle = row & 6 ^ (row & 1) * 4 if size >= 128 else row & 6
            return tile + (row * size + 16 * vector ^ 16 * swizzle)

        return place

    def fetch(self, p: Any, piece: Chunk, stage: Int32) -> None:
        """Start copying a piece's keys and values, as one group of copies."""
        for i, name in enumerate(("key", "value")):
            self.fetch_piece(p, name, piece, self._place(stage + i * self.tile_bytes))
        cute.arch.cp_async_commit_group()

    def _read_row(self, tile: Int32, row: Int32, channels: int, at: Int32, lanes: int) -> list[Raw]:
        """Of `lanes` threads that take turns at `channels` of a row, this is number `at`."""
        firsts = (at * channels + i for i in range(0, self.head_dim, lanes * channels))
        return [self.read(row, first, channels, self._place(tile)) for first in firsts]

    def read_keys(self, stage: Int32) -> list[list[Raw]]:
        high, low = ptx.divide(cute.arch.lane_idx(), 4)
        return [self._read_row(stage, high + i, self.key_channels, low, 4) for i in (0, 8)]

    def read_values(self, stage: Int32) -> list[list[Raw]]:
        (high, low), tile = ptx.divide(cute.arch.lane_idx(), 4), stage + self.tile_bytes
        return [
            self._read_row(tile, 2 * low + i, self.value_channels, high, 8) for i in (0, 1, 8, 9)
        ]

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
            return [word for raw in row for word in self.dequantize(raw)]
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
            return self.dequantize(
                ([permute(*pair, s) for pair in pairs for s in (0x5140, 0x7362)], Int32(0))
            )
        words = [word for pair in pairs for word in interleave(*pair)]
        if self.format is None:
            return words
        factors = self.block_factors(permute(first[0][1], second[0][1], 0x40))
        return [x for word in words for x in self._nibbles(word, factors)]
