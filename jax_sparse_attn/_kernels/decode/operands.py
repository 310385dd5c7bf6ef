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
from ..cache.formats import Raw
from ..cache.pages import PIECE, Chunk, locate
from ..cache.params import Cache
from ..cache.reader import CacheReader, Place
from ..hardware import fragments, ptx
from ..variant import Variant
from .params import AttendDecode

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
        self.tile_bytes = PIECE * (self.data_bytes + self.scale_bytes)
        self.stage_bytes = 2 * self.tile_bytes

    def load_query(
        self, p: AttendDecode, row: Int32, live: Any
    ) -> tuple[list[Int32], Float32 | float]:
        """This thread's share of a row, and the factor that its scores need."""
        size = self.key_channels
        first = p.query + 2 * (Int64(row) * self.head_dim + (cute.arch.lane_idx() & 3) * size)
        offsets = [at + i for at in range(0, self.head_dim, 4 * size) for i in range(0, size, 8)]
        words = [word for at in offsets for word in ptx.load_words_if(live, first + 2 * at)]
        if not self.quantized:
            return words, 1.0
        values = self.format.query_order(ptx.unpack(self.query_dtype, words))
        largest = fragments.quad_max(softmax.largest([cute.math.abs(value) for value in values]))
        power = cutlass.min(cutlass.max(largest.bitcast(Int32) >> 23, 16), 253) << 23
        up = ((254 << 23) - power).bitcast(Float32) * _HEADROOM
        scale = self.tensor_scale(p.cache, "key")
        sign = Float32(scale > 0.0) - Float32(scale < 0.0)
        scaled = ptx.pack(self.dtype, [x * up for x in values])
        return scaled, power.bitcast(Float32) * sign / _HEADROOM

    def _place(self, tile: Int32) -> Place:
        """A piece's rows, swizzled for the reads below, and then their block scales."""
        size = self.data_bytes

        def place(row: Int32, vector: Int32 | int) -> Int32:
            if isinstance(vector, int):  # only SCALES is a constant
                return tile + PIECE * size + row * self.scale_bytes
            swizzle = row & 6 ^ (row & 1) * 4 if size >= 128 else row & 6
            return tile + (row * size + 16 * vector ^ 16 * swizzle)

        return place

    def fetch(self, cache: Cache, piece: Chunk, stage: Int32, tokens: Int32 | None = None) -> None:
        """Start copying a piece's keys and values."""
        for i, name in enumerate(("key", "value")):
            self.fetch_piece(cache, name, piece, self._place(stage + i * self.tile_bytes), tokens)

    def fetch_scattered(self, p: AttendDecode, piece: Chunk, stage: Int32) -> Int32:
        """The same from small pages. The keys that exist move up, and their number is returned."""
        own = locate(p.small_pages, piece.after(cute.arch.lane_idx()), 1)
        present = cute.arch.vote_ballot_sync(own.count > 0)
        text, lane = "fns.b32 $0, $1, 0, $2;", cute.arch.lane_idx() + 1
        [source] = ptx.asm(text, present, lane, outputs=[Int32], pure=True)
        count, tokens = cute.arch.popc(present), cute.arch.shuffle_sync(own.first_key, source)
        self.fetch(p.cache, piece._replace(count=count), stage, tokens)
        return count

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
