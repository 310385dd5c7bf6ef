"""Describe keys and values to the kernels: flat or paged, in any format, perhaps as views."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._kernels.cache import params as cache_params
from ..reference.cache import PARTS
from ..reference.views import Views
from .calls import Arrays, check_limits, int32s, present
from .geometry import check_alike, find_geometry
from .narrow import stored_format, times_size, widened
from .runtime.program import Place, TensorMap
from .runtime.target import Unsupported

MAX_PAGE_SIZE = 256
PANEL = 64  # channels in a 128-byte swizzled row
_PARTS = [name + part for name in ("key", "value") for part in PARTS]


class Cache:
    """The kernels number keys in one series over all batch rows; see _kernels/cache/pages.py."""

    def __init__(self, arrays: Arrays, views: Views = ()) -> None:
        self._arrays, self.paged = arrays, "page_table" in arrays
        self._names: list[str] = [name for name in ("key", "value") if name in arrays]
        self._places = {name: find_geometry(arrays, name, views) for name in self._names}
        self._key = key = self._places["key"]
        check_alike(key, self._places[self._names[-1]])
        self.kv_heads, self.page_size = key.shape[-1], key.shape[2] if self.paged else 1
        self.row_keys = (
            arrays["page_table"].shape[1] * self.page_size if self.paged else key.shape[1]
        )
        self.row_stride = self.row_keys if self.paged else max(key.token_stride(0), self.row_keys)
        self.is_empty = 0 in (*key.shape, self.row_keys)
        self.has_small_pages = self.paged and self.page_size < cache_params.PIECE
        formats = [stored_format(arrays, name) for name in self._names]
        self.format = formats[0]
        if len(set(formats)) > 1:
            found = " and ".join(format or "16-bit" for format in formats)
            raise Unsupported(f"the kernels take keys and values of one format, got {found}")
        if self.page_size.bit_count() != 1 or self.page_size > MAX_PAGE_SIZE:
            raise Unsupported(
                f"the kernels take a page_size that is a power of two up to {MAX_PAGE_SIZE}, "
                f"got {self.page_size}"
            )
        numbered = len(arrays["query"]) * self.row_keys if self.paged else 0
        keys = max(numbered, *(place.tokens for place in self._places.values()))
        check_limits({"keys over all batch rows": (keys, INT32_MAX - 1024)})

    def longest(self, sequences: int) -> int:
        """The most keys of one sequence."""
        return self.row_keys // (sequences if self.paged else 1)

    def operands(self) -> Arrays:
        """The cache's own, and each query's range of keys."""
        arrays, key = self._arrays, self._key
        operands = present(arrays, *_PARTS, "visible", "hidden")
        if self.format:
            operands |= {
                f"{n}_scale": arrays.get(f"{n}_scale", jnp.float32(1)) for n in self._names
            }
        firsts = [self._places.get(name, key).first_row for name in ("key", "value")]
        if any(first is not None for first in firsts):
            pairs = (divmod(0 if x is None else x, key.token_rows) for x in firsts)
            operands["view_offsets"] = int32s(*(x for pair in pairs for x in pair))
        row = arrays["key_row"][:, None]
        if self.paged:
            table = arrays["page_table"]
            if key.shape[0] > 1:  # mapped pools
                table = key.renumber(table, row)
            operands["page_table"], row = table, jnp.arange(len(table), dtype=jnp.int32)[:, None]
        return operands | {"key_start": arrays["key_start"] + row * self.row_stride}

    def in_order(self, name: str) -> tuple[jax.Array, jax.Array | None]:
        """Copies of the data and any block scales: flat, or with a page for each table entry."""
        place, row = self._places[name], self._arrays["key_row"]
        first = row * place.strides[0]
        if self.paged:
            pages = self._arrays["page_table"].clip(0, place.shape[1] - 1)
            first = (first[:, None] + pages * place.strides[1]).reshape(1, -1)
        for size, stride in zip(place.shape[-2:], place.strides[-2:], strict=True):
            first = first[..., None] + stride * jnp.arange(size, dtype=jnp.int32)
        rows = first + (0 if place.first_row is None else place.first_row)
        leaves = self._arrays[name], self._arrays.get(f"{name}_block_scales")
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).at[rows].get(mode="clip"), leaves)

    def dequantized(self, dtype: jnp.dtype, scale: float) -> Arrays:
        """The call's arrays with a 16-bit copy of what its rows hold. Values keep their scale."""
        arrays, key_scale = self._arrays, self._arrays.get("key_scale", jnp.float32(1))
        copy = {name: x for name, x in arrays.items() if name not in _PARTS[:-1]}
        copy["key"] = widened(*self.in_order("key"), jnp.sign(key_scale), dtype)
        copy["value"] = widened(*self.in_order("value"), 1, dtype)
        copy["scale_factor"] = times_size(arrays, key_scale, scale)
        copy["key_row"] = jnp.arange(len(arrays["key_row"]), dtype=jnp.int32)
        if self.paged:
            table = arrays["page_table"]
            own = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
            copy["page_table"] = jnp.where((table >= 0) & (table < self._key.shape[1]), own, -1)
        return copy

    @property
    def rows(self) -> int:
        """In the larger of the two operands."""
        return max(place.rows for place in self._places.values())

    def flat_params(self, places: Mapping[str, Place], tile_rows: int) -> cache_params.FlatCache:
        """With maps for tiles of `tile_rows` keys, or for 0 without."""
        maps = [
            self._map(name, places[name], tile_rows) if tile_rows and name in self._names else None
            for name in ("key", "value")
        ]
        key, value = places["key"], places.get("value")
        return cache_params.FlatCache(maps[0], maps[1], key, value, self._key.token_rows)

    def pages(self, places: Mapping[str, Place]) -> cache_params.Pages:
        if not self.paged:
            return cache_params.Pages()
        key, shift = self._key, self.page_size.bit_length() - 1
        return cache_params.Pages(places["page_table"], shift, key.pages, key.token_stride(1), 1)

    def params(self, places: Mapping[str, Place], tile_rows: int = 0) -> cache_params.Cache:
        tokens, rows = divmod(self._key.strides[-1], self._key.token_rows)
        return cache_params.Cache(
            *self.flat_params(places, tile_rows),
            heads=cache_params.Heads(tokens, rows, places.get("view_offsets")),
            key_block_scales=places.get("key_block_scales"),
            value_block_scales=places.get("value_block_scales"),
            key_scale=places.get("key_scale"),
            value_scale=places.get("value_scale"),
            pages=self.pages(places),
        )

    def _map(self, name: str, base: Place, tile_rows: int) -> TensorMap:
        """`load_block` in _kernels/cache/block_loads.py explains the row axes.

        A quantized head is one panel, which TMA pads with zeros if the head is narrower.
        """
        size, place = (
            min(self.page_size, tile_rows) if self.paged else tile_rows,
            self._places[name],
        )
        head_bytes = self._arrays[name].shape[-1] * self._arrays[name].dtype.itemsize
        panel_bytes, row_bytes = min(head_bytes, 2 * PANEL), place.token_rows * head_bytes
        short = min(size, place.tokens)
        return TensorMap(
            base,
            dims=(panel_bytes // 2, short, row_bytes // panel_bytes, place.tokens - short + 1),
            box=(PANEL, size, 1, 1),
            strides=(row_bytes, panel_bytes, row_bytes),
        )
