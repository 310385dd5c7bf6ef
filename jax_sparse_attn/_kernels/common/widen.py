"""Read keys and values in any cache format, and widen them to 16 bits without rounding.

Tensor scales stay out of that: the keys' goes into the softmax's scale, the values' into the
output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from ..catalog import Variant, capability
from . import ptx
from .pages import PIECE, Chunk, locate

BITS = {None: 16, "fp8": 8, "nvfp4": 4}
NVFP4_SHIFT = 8  # its values come out this many powers of two too small, so that none overflows
Raw = tuple[list[Int32], Int32]  # some channels' bits, and their block scales


def permute(a: Int32, b: Int32 | int, selector: int) -> Int32:
    return ptx.asm(f"prmt.b32 $0, $1, $2, {selector};", a, b, outputs=[Int32], pure=True)[0]


def interleave(a: Int32, b: Int32) -> list[Int32]:
    """The two low halves, and the two high halves."""
    return [permute(a, b, 0x5410), permute(a, b, 0x7632)]


class Widener(ptx.Static):
    """`name` is "key" or "value" throughout."""

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.format, self.bits = variant.cache, BITS[variant.cache]
        self.has_fp8 = capability(variant.arch) >= 89
        self.mantissa, self.bias = (7, 127) if self.dtype is BFloat16 else (10, 15)

    def tensor_scale(self, p: Any, name: str) -> Float32 | float:
        if self.format is None:
            return 1.0
        scale = ptx.load(getattr(p, f"{name}_scale"), Float32)
        return scale * 2.0**NVFP4_SHIFT if self.format == "nvfp4" else scale

    def rescaled(self, p: Any) -> Any:
        """The parameters, with the size of the keys' tensor scale in the softmax's."""
        if self.format is None:
            return p
        scale = p.scale_log2 * cute.math.abs(self.tensor_scale(p, "key"))
        return p._replace(scale_log2=ptx.select(scale < 1e-37, Float32(1e-37), scale))

    def sign(self, p: Any) -> Int32:
        """The sign of the keys' tensor scale, twice in a word."""
        scale = self.tensor_scale(p, "key")
        sign = Float32(scale > 0.0) - Float32(scale < 0.0)
        return ptx.pack(self.dtype, [sign, sign])[0]

    def multiply(self, a: Int32, b: Int32 | int) -> Int32:
        text = f"fma.rn.{ptx.SUFFIXES[self.dtype]}x2 $0, $1, $2, $3;"  # sm_80 has no bf16 mul
        return ptx.asm(text, a, b, -0x7FFF8000, outputs=[Int32], pure=True)[0]

    def _power_of_two(self, exponent: int) -> int:
        return ((exponent + self.bias) << self.mantissa) * 0x10001

    def load(self, p: Any, name: str, live: Any, row: Int64, first: Int32, channels: int) -> Raw:
        """Start reading some channels, at most 16 bytes, of a row of [rows * K, H]; or zeros."""
        element = row * self.head_dim + first
        offset = element >> 1 if self.bits == 4 else element * (self.bits // 8)
        words = ptx.load_words_if(
            live, getattr(p, name) + offset, channels * self.bits // 32, ".nc"
        )
        if self.format != "nvfp4":
            return words, Int32(0)
        address = getattr(p, f"{name}_block_scales") + (element >> 4)
        return words, ptx.load_if(live, address, Int32(0), f"u{channels // 2}")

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
            return ptx.pack(BFloat16, ptx.unpack(cutlass.Float16, [pair]))[0]
        return pair

    def _from_fp4(self, word: Int32, factor: Int32) -> list[Int32]:
        """A code's three low bits, as a float's lowest exponent and highest mantissa bits."""
        widened, place = [], self.mantissa - 1
        for selector in (0x5410, 0x7632):
            both = permute(word, word >> 4, selector)  # even channels low, odd ones high
            for at in (0, 8):
                size = both << (place - at) if place >= at else both >> (at - place)
                bits = size & (0x70007 << place) | both << (12 - at) & -0x7FFF8000
                widened.append(self.multiply(bits, factor))
        return widened

    def block_factors(self, scales: Int32) -> Int32:
        """What codes, read as floats with the lowest exponents, need for two block scales."""
        return self.multiply(
            self._from_fp8(scales, 0), self._power_of_two(self.bias - 1 - NVFP4_SHIFT)
        )

    def widen(self, raw: Raw) -> list[Int32]:
        """Two channels to a word, in order."""
        words, scales = raw
        if self.format == "fp8":
            return [self._from_fp8(word, half) for word in words for half in (0, 1)]
        if self.format == "nvfp4":
            factors = interleave(*[self.block_factors(scales)] * 2)
            return [
                x for i, word in enumerate(words) for x in self._from_fp4(word, factors[i // 2])
            ]
        return words

    @cute.jit
    def fill(
        self,
        p: Any,
        name: cutlass.Constexpr,
        chunk: Chunk,
        pieces: Sequence[Any],
        place: cutlass.Constexpr[Callable[[Int32, Int32], Int32]],
        tile: Int32,
        batch: cutlass.Constexpr = 4,
    ) -> None:
        """A warp widens its `pieces` (first, end, step) of a chunk into shared memory.

        `place` gives the offset of a row's 16 bytes in the tile. `batch` loads are in flight.
        """
        for piece in cutlass.range(pieces[0], pieces[1], pieces[2], unroll=1):
            found = locate(p, chunk.after(PIECE * piece), PIECE)
            stride = min(PIECE, batch * 512 // self.head_dim)
            for first in cutlass.range(0, PIECE, stride, unroll=1):
                self._fill_rows(
                    p, name, found.after(first), stride, place, tile, PIECE * piece + first
                )

    def _fill_rows(
        self, p: Any, name: str, chunk: Chunk, count: int, place: Any, tile: Int32, first_row: Int32
    ) -> None:
        lane_row, vector = ptx.divide(ptx.fresh("laneid"), self.head_dim // 16)
        rows, loaded = [lane_row + i for i in range(0, count, 512 // self.head_dim)], []
        for row in rows:
            source = Int64(chunk.first_key + row) * p.kv_heads + chunk.kv_head
            loaded.append(self.load(p, name, row < chunk.count, source, 16 * vector, 16))
        for row, raw in zip(rows, loaded, strict=True):
            words = self.widen(raw)
            if name == "key":
                words = [self.multiply(word, self.sign(p)) for word in words]
            for i in range(2):
                ptx.store_shared(
                    tile + place(first_row + row, 2 * vector + i), words[4 * i : 4 * i + 4]
                )
