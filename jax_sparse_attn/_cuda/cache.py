"""Describe keys and values to the kernels: flat or paged, in any format."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._kernels.cache import params as cache_params
from ..reference.cache import row_keys
from ..reference.formats import format_of
from .calls import Arrays, check_limits
from .runtime.program import Place, TensorMap
from .runtime.target import Unsupported

PAGE_SIZES = (16, 32, 64, 128, 256)
PANEL = 64  # channels in a 128-byte swizzled row
_PARTS = [name + part for name in ("key", "value") for part in ("", "_block_scales", "_scale")]


class Cache:
    """The kernels number keys in one series over all batch rows; see _kernels/cache/pages.py."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self.paged = arrays, "page_table" in arrays
        self._names = [name for name in ("key", "value") if name in arrays]
        shape, self.row_keys = arrays["key"].shape, row_keys(arrays)
        self.rows, self.kv_heads = math.prod(shape[:-2]), shape[-2]
        self.page_size = shape[2] if self.paged else 1
        formats = [self._format(name) for name in self._names]
        self.format = formats[0]
        if len(set(formats)) > 1:
            found = " and ".join(format or "16-bit" for format in formats)
            raise Unsupported(f"the kernels take keys and values of one format, got {found}")
        if self.paged and self.page_size not in PAGE_SIZES:
            raise Unsupported(f"the kernels take a page_size in {PAGE_SIZES}, got {self.page_size}")
        numbered = len(arrays["query"]) * self.row_keys if self.paged else 0
        check_limits({"keys over all batch rows": (max(self.rows, numbered), INT32_MAX - 1024)})

    def _format(self, name: str) -> str | None:
        data, scales = self._arrays[name], self._arrays.get(f"{name}_block_scales")
        return format_of(data, scales).name if data.dtype.itemsize == 1 else None

    def operands(self) -> Arrays:
        """The cache's own, and each query's range of keys."""
        arrays = self._arrays
        operands = {name: arrays[name] for name in (*_PARTS, "visible") if name in arrays}
        if self.format:
            operands |= {
                f"{n}_scale": arrays.get(f"{n}_scale", jnp.float32(1)) for n in self._names
            }
        row = arrays["key_row"][:, None]
        if self.paged:
            table, (pools, pages) = arrays["page_table"], arrays["key"].shape[:2]
            if pools > 1:
                table = jnp.where((table >= 0) & (table < pages), table + row * pages, -1)
            operands["page_table"], row = table, jnp.arange(len(table), dtype=jnp.int32)[:, None]
        return operands | {"key_start": arrays["key_start"] + row * self.row_keys}

    def flat_params(self, places: Mapping[str, Place], tile_rows: int) -> cache_params.FlatCache:
        """With maps for tiles of `tile_rows` keys."""
        key, value = places["key"], places.get("value")
        maps = self._map(key, tile_rows), value and self._map(value, tile_rows)
        return cache_params.FlatCache(*maps, key, value, self.kv_heads)

    def pages(self, places: Mapping[str, Place]) -> cache_params.Pages:
        shift = self.page_size.bit_length() - 1
        return cache_params.Pages(places.get("page_table"), shift, self.rows >> shift)

    def params(self, places: Mapping[str, Place], tile_rows: int) -> cache_params.Cache:
        return cache_params.Cache(
            *self.flat_params(places, tile_rows),
            key_block_scales=places.get("key_block_scales"),
            value_block_scales=places.get("value_block_scales"),
            key_scale=places.get("key_scale"),
            value_scale=places.get("value_scale"),
            pages=self.pages(places),
        )

    def _map(self, base: Place, tile_rows: int) -> TensorMap:
        """`load_block` in _kernels/cache/block_loads.py explains the row axes.

        A quantized head is one panel, which TMA pads with zeros if the head is narrower.
        """
        size = min(self.page_size, tile_rows) if self.paged else tile_rows
        head_bytes = self._arrays["key"].shape[-1] * self._arrays["key"].dtype.itemsize
        panel_bytes, row_bytes = min(head_bytes, 2 * PANEL), self.kv_heads * head_bytes
        short = min(size, self.rows)
        return TensorMap(
            base,
            dims=(panel_bytes // 2, short, row_bytes // panel_bytes, self.rows - short + 1),
            box=(PANEL, size, 1, 1),
            strides=(row_bytes, panel_bytes, row_bytes),
        )
