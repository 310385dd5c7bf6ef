"""A class for each cache format: how its bits become 16-bit values, without rounding.

A word holds two channels. `dequantize` keeps their order, for tiles. Decode multiplies straight
from registers and may pair channels in any way, so the other methods give the cheapest.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Float4E2M1FN, Float8E4M3FN, Float16, Float32, Int32

from ..hardware import ptx
from ..hardware.ptx import interleave, permute

Raw = tuple[list[Int32], Int32]  # some channels' bits, and their block scales
FP8_SIGNS = -0x7F7F7F80  # of four codes


class Format(ptx.Static):
    """The base class is the 16-bit cache. `dtype` is what values become."""

    name: str | None = None  # as in the catalog
    bits = 16
    code: Any = None  # the type of one value, for tensor cores that take it as it is
    scaled_channels = 0  # that share an e4m3 block scale, if there are such
    gain = 1.0  # what dequantized values lack, beside the tensor scale
    prefers_float16 = False  # for values, whose weights can follow suit

    def __init__(self, dtype: Any, converts_fp8: bool) -> None:
        self.dtype, self._converts_fp8 = dtype, converts_fp8
        self._mantissa, self._bias = (7, 127) if dtype is BFloat16 else (10, 15)

    def dequantize(self, raw: Raw) -> list[Int32]:
        return raw[0]

    def query_order(self, values: list[Float32]) -> list[Float32]:
        """A query's channels, in the order of `key_words`."""
        return values

    def key_words(self, row: Sequence[Raw]) -> list[Int32]:
        return [word for raw in row for word in self.dequantize(raw)]

    def value_words(self, first: Sequence[Raw], second: Sequence[Raw]) -> list[Int32]:
        """For each channel, two keys' values."""
        return [word for pair in _word_pairs(first, second) for word in interleave(*pair)]

    def multiply(self, a: Int32, b: Int32 | int) -> Int32:
        text = f"fma.rn.{ptx.SUFFIXES[self.dtype]}x2 $0, $1, $2, $3;"  # sm_80 has no bf16 mul
        return ptx.asm(text, a, b, -0x7FFF8000, outputs=[Int32], pure=True)[0]

    def _power_of_two(self, exponent: int) -> int:
        return ((exponent + self._bias) << self._mantissa) * 0x10001

    def _from_e4m3(self, word: Int32, half: int) -> Int32:
        if not self._converts_fp8:
            pair = permute(word, 0, (0x1404, 0x3424)[half])
            size = pair & 0x7F007F00
            bits = pair ^ size | size >> (11 - self._mantissa)
            nan = ((size + 0x01000100) >> 15 & 0x00010001) * 0x7FFF
            return self.multiply(bits, self._power_of_two(self._bias - 7)) | nan
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.e4m3x2 $0, h{half}; }}"
        [pair] = ptx.asm(text, word, outputs=[Int32], pure=True)
        if self.dtype is BFloat16:
            low, high = (x.bitcast(Int32) for x in ptx.unpack(Float16, [pair]))
            return interleave(low, high)[1]
        return pair


def _word_pairs(first: Sequence[Raw], second: Sequence[Raw]) -> list[tuple[Int32, Int32]]:
    rows = zip(first, second, strict=True)
    return [pair for a, b in rows for pair in zip(a[0], b[0], strict=True)]


class Fp8(Format):
    name, bits, code = "fp8", 8, Float8E4M3FN
    prefers_float16 = True  # a quarter of bfloat16's instructions

    def codes(self, word: Int32) -> list[Int32]:
        return [self._from_e4m3(word, half) for half in (0, 1)]

    def dequantize(self, raw: Raw) -> list[Int32]:
        return [pair for word in raw[0] for pair in self.codes(word)]

    def value_words(self, first: Sequence[Raw], second: Sequence[Raw]) -> list[Int32]:
        pairs = _word_pairs(first, second)
        words = [permute(*pair, selector) for pair in pairs for selector in (0x5140, 0x7362)]
        return self.dequantize((words, Int32(0)))


class Nvfp4(Format):
    name, bits, code, scaled_channels = "nvfp4", 4, Float4E2M1FN, 16
    _SHIFT = 8  # values come out this many powers of two too small, so that none overflows
    gain = 2.0**_SHIFT

    def codes(self, word: Int32) -> list[Int32]:
        """Their own values, without block scales."""
        return self._in_order(word, Int32(self._power_of_two(self._bias - 1)))

    def dequantize(self, raw: Raw) -> list[Int32]:
        """32 channels at a time."""
        factors = interleave(*[self._factors(raw[1])] * 2)
        return [x for i in range(4) for x in self._in_order(raw[0][i], factors[i // 2])]

    def query_order(self, values: list[Float32]) -> list[Float32]:
        return [values[i - i % 8 + i % 8 // 2 + i % 2 * 4] for i in range(len(values))]

    def key_words(self, row: Sequence[Raw]) -> list[Int32]:
        [(words, scales)] = row
        factors = interleave(*[self._factors(scales)] * 2)
        return [x for i, word in enumerate(words) for x in self._nibbles(word, factors[i // 2])]

    def value_words(self, first: Sequence[Raw], second: Sequence[Raw]) -> list[Int32]:
        words = super().value_words(first, second)
        factors = self._factors(permute(first[0][1], second[0][1], 0x40))
        return [x for word in words for x in self._nibbles(word, factors)]

    def _factors(self, scales: Int32) -> Int32:
        """What codes, read as floats with the lowest exponents, need for two block scales."""
        power = self._power_of_two(self._bias - 1 - self._SHIFT)
        return self.multiply(self._from_e4m3(scales, 0), power)

    def _in_order(self, word: Int32, factor: Int32) -> list[Int32]:
        """A code's three low bits, as a float's lowest exponent and highest mantissa bits."""
        place, words = self._mantissa - 1, []
        for byte in range(4):  # each half gets a code in bits 4 to 7, and its sign in those above
            both = permute(word << 4, word, 0xC480 + 0x1111 * byte) << (place - 4)
            words.append(self.multiply(both & (0x70007 << place | -0x7FFF8000), factor))
        return words

    def _nibbles(self, word: Int32, factors: Int32) -> list[Int32]:
        """Nibble i of both halves, for each i. A float16's high byte holds a whole code."""
        text = "lop3.b32 $0, $1, $2, 0x80808080, 0xE4;"  # the first's signs, the second's rest
        even, odd = (
            ptx.asm(text, *pair, outputs=[Int32], pure=True)[0]
            for pair in ((word << 4, word << 1), (word, word >> 3))
        )
        return [self.multiply(x & -0x71FF7200, factors) for x in (even << 8, odd << 8, even, odd)]


_CLASSES: list[type[Format]] = [Format, *Format.__subclasses__()]
FORMATS = {format.name: format for format in _CLASSES}
