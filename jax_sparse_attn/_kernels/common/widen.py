"""Read keys and values in any cache format, and widen them to 16 bits without rounding.

Tensor scales stay out of that: the keys' goes into the softmax's scale, the values' into the
output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

from ..catalog import Variant, capability
from . import ptx
from .pages import PIECE, Chunk, locate

BITS = {None: 16, "fp8": 8, "nvfp4": 4}
NVFP4_SHIFT = 8  # its values come out this many powers of two too small, so that none overflows
Raw = tuple[list[Int32], Int32]  # some channels' bits, and their block scales
Place = Callable[[Int32, Int32], Int32]  # where a row's 16-byte vector lies in shared memory
Pieces = Sequence[Any]  # the first, the end and the step of those that a warp takes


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
        self.data_bytes = self.head_dim * self.bits // 8  # of a row in the cache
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
        """Two channels to a word, in order. NVFP4 comes eight channels at a time."""
        words, scales = raw
        if self.format == "fp8":
            return [self._from_fp8(word, half) for word in words for half in (0, 1)]
        if self.format == "nvfp4":
            [word] = words
            return self._from_fp4(word, interleave(*[self.block_factors(scales)] * 2)[0])
        return words

    def fetch_piece(self, p: Any, name: str, piece: Chunk, place: Place) -> None:
        """A warp starts copying a piece's rows as they are. Those past its count become zeros."""
        size, first = self.data_bytes, Int64(piece.first_key) * p.kv_heads + piece.kv_head
        lane_key, vector = ptx.divide(ptx.fresh("laneid"), size // 16)
        for key in (lane_key + i for i in range(0, PIECE, 512 // size)):
            source = getattr(p, name) + (first + key * p.kv_heads) * size + 16 * vector
            ptx.copy_async_if(key < piece.count, place(key, vector), source)
        if self.format == "nvfp4":  # the block scales follow a row's data
            key, count = ptx.fresh("laneid") >> 1, self.head_dim // 16
            half = (ptx.fresh("laneid") & 1) * (count // 2)
            source = getattr(p, f"{name}_block_scales") + (first + key * p.kv_heads) * count + half
            ptx.copy_async_if(key < piece.count, place(key, size // 16) + half, source, count // 2)

    def read(self, row: Int32, first: Int32, channels: int, place: Place) -> Raw:
        """Some channels, at most 16 bytes, of a row that was fetched."""
        byte, scales = first * self.bits >> 3, Int32(0)
        if self.format == "nvfp4":
            text = f"ld.shared.u{max(8, channels // 2)} $0, [$1];"
            address = place(row, self.data_bytes // 16) + (first >> 4)
            [scales] = ptx.asm(text, address, outputs=[Int32])
        address = place(row, byte >> 4) + (byte & 15)
        return ptx.load_shared(address, channels * self.bits // 32), scales

    @cute.jit
    def fetch_pieces(
        self, p: Any, name: Constexpr, chunk: Chunk, pieces: Pieces, place: Constexpr, tile: Int32
    ) -> None:
        """A warp starts copying its pieces of a chunk to their rows of a tile, as one group."""
        for piece in cutlass.range(pieces[0], pieces[1], pieces[2], unroll=1):
            found = locate(p, chunk.after(PIECE * piece), PIECE)
            self.fetch_piece(p, name, found, _moved(place, tile, PIECE * piece))
        cute.arch.cp_async_commit_group()

    @cute.jit
    def widen_pieces(
        self, p: Any, name: Constexpr, pieces: Pieces, place: Constexpr, tile: Int32
    ) -> None:
        """Wait for `fetch_pieces`, and widen in place: producers have no registers to load into."""
        sign = self.sign(p) if cutlass.const_expr(name == "key") else None
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_warp()
        lane_row, vector = ptx.divide(ptx.fresh("laneid"), self.head_dim // 8)
        for row in cutlass.range(0, 4, 256 // self.head_dim, unroll=1):
            for piece in cutlass.range(pieces[0], pieces[1], pieces[2], unroll=1):
                halves = [_moved(place, tile, PIECE * piece + i) for i in (0, 8)]
                rows = [(half, row + lane_row + i) for i in (0, 4) for half in halves]
                self._widen_rows(rows, vector, sign)

    def _widen_rows(
        self, rows: Sequence[tuple[Place, Int32]], vector: Int32, sign: Int32 | None
    ) -> None:
        fetched = [self.read(row, 8 * vector, 8, place) for place, row in rows]
        cute.arch.sync_warp()
        for (place, row), raw in zip(rows, fetched, strict=True):
            words = self.widen(raw)
            words = words if sign is None else [self.multiply(word, sign) for word in words]
            ptx.store_shared(place(row, vector), words)


def _moved(place: Place, tile: Int32, first_row: Int32) -> Place:
    """Addresses from a row on that is a multiple of 8, where every layout repeats."""
    start = tile + place(first_row & -8, Int32(0))
    return lambda row, vector: start + place(row, vector)
