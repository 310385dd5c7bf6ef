"""Fetch rows of keys and values in any format, and dequantize tiles of them in place.

Tensor scales stay out of that: the keys' goes into the softmax's scale, the values' into the
output.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, cute

from ..hardware import ptx
from ..variant import Variant, capability
from .formats import FORMATS, FP8_SIGNS, Raw
from .pages import PIECE, Chunk, head_offset
from .params import Cache

Place = Callable[[Int32, Int32], Int32]  # where a row's 16-byte vector lies in shared memory
SCALES = 8  # the vector that holds a row's block scales, past any row's data


def row_hint(row_bytes: int) -> str:
    """For a cp.async. Without it, ptxas may fetch the next head's row as well."""
    return ".L2::64B" if row_bytes == 64 else ""


def read_key_scale(cache: Cache) -> Float32:
    """For `dequantize_rows`. ptxas waits for it at once, so a hot loop reads it beforehand."""
    return ptx.load_if(True, cache.key_scale, Float32(1))


class Attends(Protocol):
    """A signature with a cache and a softmax."""

    @property
    def cache(self) -> Cache: ...
    @property
    def scale_log2(self) -> Float32: ...
    @property
    def scale_factor(self) -> Int64: ...
    def _replace(self, *, scale_log2: Float32) -> Self: ...


_Attends = TypeVar("_Attends", bound=Attends)


class CacheReader(ptx.Static):
    """`name` is "key" or "value" throughout. Values and their weights have `values.dtype`.

    A *narrow* variant has its queries in the cache's format, and multiplies them with the keys as
    both are stored. Its results are bfloat16.
    """

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.narrow, self.head_dim = variant.dtype not in ptx.DTYPES, variant.head_dim
        self.dtype = BFloat16 if self.narrow else ptx.DTYPES[variant.dtype]
        self.format = FORMATS[variant.cache](self.dtype, capability(variant.arch) >= 89)
        self.quantized, self.bits = variant.cache is not None, self.format.bits
        self.data_bytes = self.head_dim * self.bits // 8  # of a row in the cache
        self.operand = self.format.code if self.narrow else self.dtype  # of Q @ K.T
        self.query_width = self.head_dim * self.operand.width // 16  # a row's units of 16 bits
        self.scale_bytes = (
            self.format.scaled_channels and self.head_dim // self.format.scaled_channels
        )
        halves = self.format.prefers_float16 and self.dtype is BFloat16
        self.values = CacheReader(dataclasses.replace(variant, dtype="float16")) if halves else self

    def tensor_scale(self, cache: Cache, name: str) -> Float32 | float:
        if not self.quantized:
            return 1.0
        scale = ptx.load(getattr(cache, f"{name}_scale"), Float32)
        return scale if self.format.gain == 1 else scale * self.format.gain

    def rescaled(self, params: _Attends) -> _Attends:
        """The parameters, with all factors of the softmax's scale in `scale_log2`."""
        scale = ptx.times_factor(params.scale_log2, params.scale_factor)
        if not self.quantized:
            return params._replace(scale_log2=scale)
        scale *= cute.math.abs(self.tensor_scale(params.cache, "key"))
        return params._replace(scale_log2=ptx.select(scale < 1e-37, Float32(1e-37), scale))

    def at_head(self, cache: Cache, kv_head: Int32) -> Cache:
        """With addresses that make this head the first."""
        moved = {}
        for name in ("key", "value"):
            tokens, rows = head_offset(cache.heads, name, kv_head)
            row, scales = Int64(tokens) * cache.token_rows + rows, f"{name}_block_scales"
            moved[name] = getattr(cache, name) + row * self.data_bytes
            moved[scales] = getattr(cache, scales) + row * self.scale_bytes
        return cache._replace(**moved)

    def fetch_piece(
        self, cache: Cache, name: str, piece: Chunk, place: Place, tokens: Int32 | None = None
    ) -> None:
        """A warp starts copying a piece's rows as they are. Those past its count become zeros.

        `cache` is from `at_head`. If the keys lie apart, lane i has the place of key i in `tokens`.
        """

        def row(key: Int32) -> Int64:
            if tokens is None:
                return Int64(piece.first_key) * cache.token_rows + key * cache.token_rows
            return Int64(cute.arch.shuffle_sync(tokens, key)) * cache.token_rows

        size = self.data_bytes
        lane_key, vector = ptx.divide(ptx.fresh("laneid"), size // 16)
        for key in (lane_key + i for i in range(0, PIECE, 512 // size)):
            source = getattr(cache, name) + row(key) * size + 16 * vector
            ptx.copy_async_if(key < piece.count, place(key, vector), source, 16, row_hint(size))
        if self.scale_bytes:
            key, count = ptx.fresh("laneid") >> 1, self.scale_bytes
            half = (ptx.fresh("laneid") & 1) * (count // 2)
            source = getattr(cache, f"{name}_block_scales") + row(key) * count + half
            ptx.copy_async_if(key < piece.count, place(key, SCALES) + half, source, count // 2)

    def read(self, row: Int32, first: Int32, channels: int, place: Place) -> Raw:
        """Some channels, at most 16 bytes, of a row that was fetched."""
        byte, scales = first * self.bits >> 3, Int32(0)
        if self.scale_bytes:
            text = f"ld.shared.u{8 * channels // self.format.scaled_channels} $0, [$1];"
            address = place(row, SCALES) + (first >> self.format.scaled_channels.bit_length() - 1)
            [scales] = ptx.asm(text, address, outputs=[Int32])
        address = place(row, byte >> 4) + (byte & 15)
        return ptx.load_shared(address, channels * self.bits // 32), scales

    @cute.jit
    def dequantize_rows(
        self, key_scale: Any, name: Constexpr, rows: Sequence[Any], place: Constexpr, tile: Int32
    ) -> None:
        """A warp dequantizes eight fetched rows, in place, from each number in `range(*rows)` on.

        `place` gives offsets in the tile, and repeats every eight rows. Keys take the sign of their
        tensor scale, since the softmax's scale must be positive.
        """
        reader = self if const_expr(name == "key") else self.values
        if const_expr(not reader.narrow):
            for first in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
                reader.dequantize_eight(place, tile + place(first & -8, Int32(0)))
        if const_expr(name == "key"):
            if key_scale <= 0.0:
                [sign] = ptx.pack(self.dtype, [-Float32(key_scale < 0.0)] * 2)
                for first in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
                    self._multiply_eight(place, tile + place(first & -8, Int32(0)), sign)

    def _own_vectors(self, place: Place, start: Int32) -> list[Int32]:
        """A lane has a quarter of a row. Eight neighbouring lanes meet every bank."""
        (quarter, row), count = ptx.divide(ptx.fresh("laneid"), 8), self.query_width // 32
        return [start + place(row, count * quarter) ^ 16 * i for i in range(count)]

    def dequantize_eight(self, place: Place, start: Int32) -> None:
        """A warp dequantizes eight fetched rows in place, whatever their tensor scale."""
        (quarter, row), channels = ptx.divide(ptx.fresh("laneid"), 8), self.head_dim // 4
        size = 128 // self.bits
        fetched = [
            self.read(row, channels * quarter + i, size, lambda *at: start + place(*at))
            for i in range(0, channels, size)
        ]
        cute.arch.sync_warp()
        words = [word for raw in fetched for word in self.format.dequantize(raw)]
        for i, address in enumerate(self._own_vectors(place, start)):
            ptx.store_shared(address, words[4 * i : 4 * i + 4])

    def _multiply_eight(self, place: Place, start: Int32, factor: Int32) -> None:
        for address in self._own_vectors(place, start):
            words = ptx.load_shared(address, 4)
            if self.narrow:  # a scale of 0 leaves nothing of the logits, whatever their sign
                ptx.store_shared(address, [word ^ FP8_SIGNS for word in words])
            else:
                ptx.store_shared(address, [self.format.multiply(word, factor) for word in words])
