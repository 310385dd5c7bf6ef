"""Fetch and dequantize DeepSeek's own cache: a lone "fp8_latent" one.

Each instruction of the producer's lap counts in its decode. So this is dequantize.py with every
size known, and with a thread's places in a stage held in registers. Each thread fetches its row's
scales for itself, to the place of its last values.
"""

from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..hardware import ptx
from .dequantize import (
    LATENT,
    PANEL_BYTES,
    Dequantizer,
    Partner,
    latent_floats,
    latent_powers,
    own_rows,
    raw_at,
)
from .params import CHUNK, VALUE_DIM, Stored, Tokens


def is_alone(p: Tokens) -> Boolean:
    return (p.cache.key.format == LATENT) & (p.main_at == 0)


def for_the_walk(p: Tokens) -> Tokens:
    """Tell the compiler of one cache, and leave a view's first row to `LatentRows`."""
    cache = p.cache._replace(key=p.cache.key._replace(first_row=Int64(0)))
    return p._replace(main_at=Int32(0), looks_up=Int32(1), cache=cache, extra=cache)


def _held(value: Int32) -> Int32:
    """ptxas would derive it anew in each lap."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


class LatentRows(ptx.Static):
    """Stands in for the producer's `AnyRows`. With a `partner` it takes half of each chunk."""

    def __init__(self, dequantizer: Dequantizer, stored: Stored, partner: Partner | None) -> None:
        self.dequantizer, self.panels, self.paired = dequantizer, dequantizer.panels, bool(partner)
        self.row_bytes = 64 * (self.panels + 1)
        self.scale_bytes = 16 if 64 * self.panels > VALUE_DIM else 8
        self.data, self.scales = stored.data, stored.block_scales
        self.first_row = cute.arch.make_warp_uniform(ptx.load_optional(stored.first_row, 0))
        self.factor = ptx.load_factor(stored.tensor_scale)
        self.thread = _held((ptx.fresh("tid.x") & 127) + 8 * own_rows(partner)[0])
        row, part = ptx.divide(self.thread, 8)
        self.fetched, self.codes = (_held(raw_at(128 * row, row, n * part, 0)) for n in (16, 8))
        self.values = _held(128 * row + 16 * (part ^ row & 7))

    def _scales_at(self, tile: Int32) -> Int32:
        return tile + self.values + PANEL_BYTES * (self.panels - 1)

    def fetch(
        self, is_extra: Boolean, sources: Int32, tile: Int32, partner: Partner | None
    ) -> None:
        """Start copying. Lane i names the source of row i, or -1 for zeros."""
        for first in range(0, CHUNK, 16 << self.paired):
            source = cute.arch.shuffle_sync(sources, (self.thread >> 3) + first)
            byte, start = 16 * (self.thread & 7), tile + 128 * first
            address = ptx.step_address(self.data + byte, source + self.first_row, self.row_bytes)
            for i, line in enumerate(range(0, self.row_bytes, 128)):
                inside = (source >= 0) & (byte + line < self.row_bytes)
                ptx.copy_async_if(inside, start + self.fetched + PANEL_BYTES * i, address + line)
            address = ptx.step_address(self.scales, source + self.first_row, self.scale_bytes)
            ptx.copy_async_if(source >= 0, self._scales_at(start), address, self.scale_bytes)

    @cute.jit
    def dequantize(self, is_extra: Boolean, tile: Int32, partner: Partner | None) -> None:
        """Call once this thread's copies have arrived."""
        cute.arch.sync_warp()
        if const_expr(self.paired):
            self._row(tile, partner)
        else:
            for first in cutlass.range(0, CHUNK, 16, unroll=1):
                self._row(tile + 128 * first, None)

    def are_shared(self, is_extra: Boolean, partner: Partner) -> Boolean:
        return Boolean(self.paired)

    def _read_scales(self, tile: Int32) -> list[Float32]:
        words = ptx.load_shared(self._scales_at(tile), self.scale_bytes // 4)
        if self.scale_bytes == 16:
            return latent_floats([word.bitcast(Float32) for word in words], self.factor)
        codes = (words[i // 4] >> 8 * (i % 4) & 255 for i in range(self.panels - 1))
        return latent_powers(codes, self.factor)

    def _read(self, tile: Int32, panel: int) -> list[Int32]:
        """Eight channels. The last panel has 16 bits, and may lie in two lines."""
        line, byte = divmod(64 * panel, 128)
        if panel < self.panels - 1:
            return ptx.load_shared(tile + (self.codes ^ byte) + PANEL_BYTES * line, 2)
        if byte:
            tile += PANEL_BYTES * (self.thread >> 2 & 1)
        return ptx.load_shared(tile + (self.fetched ^ byte) + PANEL_BYTES * line, 4)

    def _row(self, tile: Int32, partner: Partner | None) -> None:
        scales, read = self._read_scales(tile), partial(self._read, tile)
        self.dequantizer.write_row(tile + self.values, read, scales, partner)
