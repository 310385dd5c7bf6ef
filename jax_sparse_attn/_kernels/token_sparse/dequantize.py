"""Fetch quantized rows into a stage, and turn them into 16-bit values in place.

The format is a run-time value, so that one kernel reads two caches of any formats. Eight threads
share a row. Its bytes land in its first panels and its block scales in its last, and the values
are written from the last panel down. Each is its code times its scales, rounded once.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Constexpr, Float16, Float32, Int32, Int64, const_expr, cute

from ..cache.formats import Fp8, Nvfp4
from ..hardware import cluster, ptx
from .params import CHUNK, FORMATS, VALUE_DIM, Stored

PANEL_BYTES = 128 * CHUNK
AHEAD = 5  # panels whose codes are read before their turn
SKEW_AT = 120  # in the last panel: how far a row's scales are from a multiple of four bytes
ROWS, LATENT, MXFP8, NVFP4 = map(FORMATS.index, ("fp8_rows", "fp8_latent", "mxfp8", "nvfp4"))


def raw_at(start: Int32, row: Int32, byte: Int32, panel: int) -> Int32:
    """Where a fetched byte lies. Four neighbouring rows meet every bank."""
    return start + (byte ^ 64 * (row & 1) ^ 16 * (row & 2)) + PANEL_BYTES * panel


def _byte(address: Int32) -> Int32:
    return ptx.asm("ld.shared.u8 $0, [$1];", address, outputs=[Int32])[0]


def _power_of_two(code: Int32, factor: Float32) -> Float32:
    """An e8m0 scale times `factor`. Its largest code is NaN."""
    power = (code << 23).bitcast(Float32)
    return power * factor + power * 0.0


def latent_floats(stored: Iterable[Float32], factor: Float32) -> list[Float32]:
    """The scale of each panel of "fp8_latent" at H 576. The last has only `factor`."""
    return [scale * factor for scale in stored for _ in range(2)] + [factor]


def latent_powers(codes: Iterable[Int32], factor: Float32) -> list[Float32]:
    """The same at H 512."""
    return [_power_of_two(code, factor) for code in codes] + [factor]


class Partner(NamedTuple):
    """A CTA of the cluster that needs the same chunks. Each makes half of the rows for both."""

    offset: Int32  # as in hardware/cluster.py; 0 if there is none
    barrier: Int32  # to which the rows are reported


def own_rows(partner: Partner | None) -> tuple[Int32 | int, Int32 | int]:
    if partner is None:
        return 0, CHUNK
    first = ptx.select(partner.offset < 0, CHUNK // 2, Int32(0))
    return first, ptx.select(partner.offset > 0, CHUNK // 2, Int32(CHUNK))


class Job(NamedTuple):
    format: Int32
    factor: Float32  # the tensor scale
    partner: Any  # a Partner, or None


class Dequantizer(ptx.Static):
    """For rows of `channels`. `start` is a row's place in its first panel; `part` is 0 to 7."""

    def __init__(self, dtype: Any, channels: int, converts_fp8: bool) -> None:
        self.dtype, self.panels, self.latent = dtype, channels // 64, channels >= VALUE_DIM
        self.fp8, self.nvfp4 = Fp8(Float16, converts_fp8), Nvfp4(Float16, converts_fp8)
        self.last_panel = PANEL_BYTES * (self.panels - 1)
        self.skewed = self.panels % 2 == 1  # only 18 scales of mxfp8 are

    def _scales_at(self, start: Int32, row: Int32) -> Int32:
        return start + self.last_panel + 24 * (row & 3)

    def fetch(self, stored: Stored, source: Int32, start: Int32, row: Int32, part: Int32) -> None:
        """Start copying the cache's row `source`, or zeros for -1."""
        address = stored.data + Int64(source) * stored.row_bytes + 16 * part
        for i in range(self.panels // 2 + self.latent):
            inside = (source >= 0) & (16 * part + 128 * i < stored.row_bytes)
            ptx.copy_async_if(inside, raw_at(start, row, 16 * part, i), address + 128 * i)
        skew = source * stored.scale_bytes & 3 if self.skewed else 0
        address = stored.block_scales + Int64(source) * stored.scale_bytes + (4 * part - skew)
        left = ptx.select(source >= 0, stored.scale_bytes + skew - 4 * part, 0)
        for byte in range(0, 4 * self.panels, 32):
            size = cutlass.max(cutlass.min(left - byte, 4), 0)
            copy = "@p cp.async.ca.shared.global [$1], [$2], 4, $3;"
            text = f"{{ .reg .pred p; setp.lt.s32 p, $0, {4 * self.panels - byte}; {copy} }}"
            target = self._scales_at(start, row) + 4 * part + byte
            ptx.asm(text, 4 * part, target, address + byte, size)
        if self.skewed:
            ptx.store_shared(start + self.last_panel + SKEW_AT, [skew])

    @cute.jit
    def dequantize(self, job: Job, start: Int32, row: Int32, part: Int32) -> None:
        """This row of each 16. Call once the warp has seen its copies arrive."""
        if (job.format == LATENT) & self.latent:
            self._rows(LATENT, job, start, row, part)
        elif job.format == NVFP4:
            self._rows(NVFP4, job, start, row, part)
        elif job.format == MXFP8:
            self._rows(MXFP8, job, start, row, part)
        elif job.format != 0:
            self._rows(ROWS, job, start, row, part)

    @cute.jit
    def _rows(self, kind: Constexpr, job: Job, start: Int32, row: Int32, part: Int32) -> None:
        """Apart, since ptxas would branch around each store to a partner that may be missing."""
        if const_expr(job.partner is None):
            for first in cutlass.range(0, CHUNK, 16, unroll=1):
                self._row(kind, job, start + 128 * first, row, part)
        elif job.partner.offset == 0:
            self._rows(kind, job._replace(partner=None), start, row, part)
        else:
            self._row(kind, job, start + 128 * own_rows(job.partner)[0], row, part)

    def _row(self, kind: int, job: Job, start: Int32, row: Int32, part: Int32) -> None:
        format, factor, partner = job
        at, bits = self._scales_at(start, row), [4 if kind == NVFP4 else 8] * self.panels
        if kind == NVFP4:
            scales = self._e4m3_scales(at + (part >> 1), factor)
        elif kind == MXFP8:
            scales = self._mxfp8_scales(start, at + (part >> 2), factor)
        elif kind == LATENT and self.latent:
            scales, bits[-1] = self._latent_scales(at, factor), 16
        else:
            [own] = ptx.load_shared(at, 1, Float32)
            scales = [factor * ptx.select(format == ROWS, cute.math.abs(own), 1.0)] * self.panels
        target = start + 16 * (part ^ row & 7)
        self.write_row(target, lambda i: self._read(bits[i], i, start, row, part), scales, partner)

    def write_row(
        self,
        target: Int32,
        read: Callable[[int], list[Int32]],
        scales: Sequence[Float32],
        partner: Partner | None,
    ) -> None:
        """This thread's eight channels of each panel, given how to read their codes."""
        codes = {}
        for i in reversed(range(self.panels + AHEAD)):
            if i >= AHEAD:
                codes[i - AHEAD] = read(i - AHEAD)
            if i < self.panels:
                words = ptx.pack(self.dtype, [x * scales[i] for x in self._values(codes[i])])
                cute.arch.sync_warp()
                ptx.store_shared(at := target + PANEL_BYTES * i, words)
                if partner:
                    cluster.send(partner.offset, at, words, partner.barrier)

    def _e4m3_scales(self, at: Int32, factor: Float32) -> list[Float32]:
        """In pairs, which take fewer registers while they wait."""
        codes = [_byte(at + 4 * i) for i in range(self.panels)] + [Int32(0)]
        pairs = [
            self.fp8.codes(ptx.permute(codes[i], codes[i + 1], 0x40))[0]
            for i in range(0, self.panels, 2)
        ]
        return [scale * factor for scale in ptx.unpack(Float16, pairs)]

    def _latent_scales(self, at: Int32, factor: Float32) -> list[Float32]:
        if 64 * self.panels > VALUE_DIM:
            stored = [*ptx.load_shared(at, 2, Float32), *ptx.load_shared(at + 8, 2, Float32)]
            return latent_floats(stored, factor)
        return latent_powers((_byte(at + i) for i in range(self.panels - 1)), factor)

    def _mxfp8_scales(self, start: Int32, at: Int32, factor: Float32) -> list[Float32]:
        if self.skewed:
            at += ptx.load_shared(start + self.last_panel + SKEW_AT)[0]
        return [_power_of_two(_byte(at + 2 * i), factor) for i in range(self.panels)]

    def _read(self, bits: int, panel: int, start: Int32, row: Int32, part: Int32) -> list[Int32]:
        """Eight channels. A panel of 16 bits follows those of 8, and may lie in two lines."""
        line, byte = divmod(8 * min(bits, 8) * panel, 128)
        if bits == 16 and byte:
            start, part = start + PANEL_BYTES * (part >> 2), part ^ 4
        return ptx.load_shared(
            raw_at(start, row, bits * part + (bits < 16) * byte, line), bits // 4
        )

    def _values(self, words: Sequence[Int32]) -> list[Float32]:
        if len(words) == 4:
            return ptx.unpack(BFloat16, words)
        codes = (self.fp8 if len(words) == 2 else self.nvfp4).codes
        return ptx.unpack(Float16, [pair for word in words for pair in codes(word)])
