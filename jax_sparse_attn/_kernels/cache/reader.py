"""Read keys and values in any cache format, and dequantize them to 16 bits without rounding.

Tensor scales stay out of that: the keys' goes into the softmax's scale, the values' into the
output.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, cute

from ..attention import softmax
from ..hardware import ptx
from ..variant import Variant, capability
from .pages import PIECE, Chunk

BITS = {None: 16, "fp8": 8, "nvfp4": 4}
NVFP4_SHIFT = 8  # its values come out this many powers of two too small, so that none overflows
Raw = tuple[list[Int32], Int32]  # some channels' bits, and their block scales
Place = Callable[[Int32, Int32], Int32]  # where a row's 16-byte vector lies in shared memory
SCALES = 8  # the vector that holds a row's block scales, past any row's data


def permute(a: Int32, b: Int32 | int, selector: int) -> Int32:
    return ptx.asm(f"prmt.b32 $0, $1, $2, {selector};", a, b, outputs=[Int32], pure=True)[0]


def interleave(a: Int32, b: Int32) -> list[Int32]:
    """The two low halves, and the two high halves."""
    return [permute(a, b, 0x5410), permute(a, b, 0x7632)]


class CacheReader(ptx.Static):
    """`name` is "key" or "value" throughout. Values and their weights have `values.dtype`."""

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.format, self.bits = variant.cache, BITS[variant.cache]
        self.data_bytes = self.head_dim * self.bits // 8  # of a row in the cache
        self.has_fp8 = capability(variant.arch) >= 89
        self.mantissa, self.bias = (7, 127) if self.dtype is BFloat16 else (10, 15)
        # fp8 becomes float16 in a quarter of the instructions, and the weights can follow suit.
        halves = self.format == "fp8" and self.dtype is BFloat16
        self.values = CacheReader(dataclasses.replace(variant, dtype="float16")) if halves else self

    def tensor_scale(self, p: Any, name: str) -> Float32 | float:
        if self.format is None:
            return 1.0
        scale = ptx.load(getattr(p, f"{name}_scale"), Float32)
        return scale * 2.0**NVFP4_SHIFT if self.format == "nvfp4" else scale

    def rescaled(self, p: Any) -> Any:
        """The parameters, with all factors of the softmax's scale in `scale_log2`."""
        scale = softmax.scaled(p.scale_log2, p.scale_factor)
        if self.format is None:
            return p._replace(scale_log2=scale)
        scale *= cute.math.abs(self.tensor_scale(p, "key"))
        return p._replace(scale_log2=ptx.select(scale < 1e-37, Float32(1e-37), scale))

    def multiply(self, a: Int32, b: Int32 | int) -> Int32:
        text = f"fma.rn.{ptx.SUFFIXES[self.dtype]}x2 $0, $1, $2, $3;"  # sm_80 has no bf16 mul
        return ptx.asm(text, a, b, -0x7FFF8000, outputs=[Int32], pure=True)[0]

    def _power_of_two(self, exponent: int) -> int:
        return ((exponent + self.bias) << self.mantissa) * 0x10001

    def _from_fp8(self, word: Int32, half: int) -> Int32:
        if not self.has_fp8:
            pair = permute(word, 0, (0x1404, 0x3424)[half])
            size = pair & 0x7F007F00
            bits = pair ^ size | size >> (11 - self.mantissa)
            nan = ((size + 0x01000100) >> 15 & 0x00010001) * 0x7FFF
            return self.multiply(bits, self._power_of_two(self.bias - 7)) | nan
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.e4m3x2 $0, h{half}; }}"
        [pair] = ptx.asm(text, word, outputs=[Int32], pure=True)
        if self.dtype is BFloat16:
            low, high = (x.bitcast(Int32) for x in ptx.unpack(cutlass.Float16, [pair]))
            return interleave(low, high)[1]
        return pair

    def _from_fp4(self, word: Int32, factor: Int32) -> list[Int32]:
        """A code's three low bits, as a float's lowest exponent and highest mantissa bits."""
        place, dequantized = self.mantissa - 1, []
        for byte in range(4):  # each half gets a code in bits 4 to 7, and its sign in those above
            both = permute(word << 4, word, 0xC480 + 0x1111 * byte) << (place - 4)
            dequantized.append(self.multiply(both & (0x70007 << place | -0x7FFF8000), factor))
        return dequantized

    def block_factors(self, scales: Int32) -> Int32:
        """What codes, read as floats with the lowest exponents, need for two block scales."""
        return self.multiply(
            self._from_fp8(scales, 0), self._power_of_two(self.bias - 1 - NVFP4_SHIFT)
        )

    def dequantize(self, raw: Raw) -> list[Int32]:
        """Two channels to a word, in order. NVFP4 comes 32 channels at a time."""
        words, scales = raw
        if self.format == "fp8":
            return [self._from_fp8(word, half) for word in words for half in (0, 1)]
        if self.format == "nvfp4":
            factors = interleave(*[self.block_factors(scales)] * 2)
            return [x for i in range(4) for x in self._from_fp4(words[i], factors[i // 2])]
        return words

    def fetch_piece(self, p: Any, name: str, piece: Chunk, place: Place) -> None:
        """A warp starts copying a piece's rows as they are. Those past its count become zeros."""
        size, first = self.data_bytes, Int64(piece.first_key) * p.kv_heads + piece.kv_head
        lane_key, vector = ptx.divide(ptx.fresh("laneid"), size // 16)
        hint = ".L2::64B" if size == 64 else ""  # or ptxas may fetch the next head's row as well
        for key in (lane_key + i for i in range(0, PIECE, 512 // size)):
            source = getattr(p, name) + (first + key * p.kv_heads) * size + 16 * vector
            ptx.copy_async_if(key < piece.count, place(key, vector), source, 16, hint)
        if self.format == "nvfp4":
            key, count = ptx.fresh("laneid") >> 1, self.head_dim // 16
            half = (ptx.fresh("laneid") & 1) * (count // 2)
            source = getattr(p, f"{name}_block_scales") + (first + key * p.kv_heads) * count + half
            ptx.copy_async_if(key < piece.count, place(key, SCALES) + half, source, count // 2)

    def read(self, row: Int32, first: Int32, channels: int, place: Place) -> Raw:
        """Some channels, at most 16 bytes, of a row that was fetched."""
        byte, scales = first * self.bits >> 3, Int32(0)
        if self.format == "nvfp4":
            text = f"ld.shared.u{channels // 2} $0, [$1];"
            address = place(row, SCALES) + (first >> 4)
            [scales] = ptx.asm(text, address, outputs=[Int32])
        address = place(row, byte >> 4) + (byte & 15)
        return ptx.load_shared(address, channels * self.bits // 32), scales

    @cute.jit
    def dequantize_rows(
        self, p: Any, name: Constexpr, rows: Sequence[Any], place: Constexpr, tile: Int32
    ) -> None:
        """A warp dequantizes eight fetched rows, in place, from each number in `range(*rows)` on.

        `place` gives offsets in the tile, and repeats every eight rows. Keys take the sign of their
        tensor scale, since the softmax's scale must be positive.
        """
        scale = ptx.load_if(True, p.key_scale, Float32(1)) if const_expr(name == "key") else 1.0
        reader = self if const_expr(name == "key") else self.values
        for first in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
            reader._dequantize_eight(place, tile + place(first & -8, Int32(0)))
        if const_expr(name == "key"):
            if scale <= 0.0:
                [sign] = ptx.pack(self.dtype, [-Float32(scale < 0.0)] * 2)
                for first in cutlass.range(rows[0], rows[1], rows[2], unroll=1):
                    self._multiply_eight(place, tile + place(first & -8, Int32(0)), sign)

    def _own_vectors(self, place: Place, start: Int32) -> list[Int32]:
        """A lane has a quarter of a row. Eight neighbouring lanes meet every bank."""
        (quarter, row), count = ptx.divide(ptx.fresh("laneid"), 8), self.head_dim // 32
        return [start + place(row, count * quarter) ^ 16 * i for i in range(count)]

    def _dequantize_eight(self, place: Place, start: Int32) -> None:
        (quarter, row), channels = ptx.divide(ptx.fresh("laneid"), 8), self.head_dim // 4
        size = 128 // self.bits
        fetched = [
            self.read(row, channels * quarter + i, size, lambda *at: start + place(*at))
            for i in range(0, channels, size)
        ]
        cute.arch.sync_warp()
        words = [word for raw in fetched for word in self.dequantize(raw)]
        for i, address in enumerate(self._own_vectors(place, start)):
            ptx.store_shared(address, words[4 * i : 4 * i + 4])

    def _multiply_eight(self, place: Place, start: Int32, factor: Int32) -> None:
        for address in self._own_vectors(place, start):
            words = ptx.load_shared(address, 4)
            ptx.store_shared(address, [self.multiply(word, factor) for word in words])
