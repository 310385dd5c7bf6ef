"""Describe the caches of token-sparse attention and their lists to the kernels."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ..._base.checks import INT32_MAX
from ..._kernels.params import reciprocal
from ..._kernels.token_sparse.params import FORMATS, LIST_MULTIPLE, Source, Stored
from ...reference.cache import PARTS
from ...reference.formats import format_of
from ...reference.views import Views
from ..calls import Arrays, check_limits, int32s, present
from ..geometry import Geometry, check_alike, find_geometry
from ..runtime.program import Place
from ..runtime.workspace import ceil_div


def stored(arrays: Arrays, name: str, at: Mapping[str, Place]) -> Stored:
    if name not in arrays:
        return Stored()
    data, scales = arrays[name], arrays.get(f"{name}_block_scales")
    return Stored(
        data=at.get(name),
        block_scales=at.get(f"{name}_block_scales"),
        tensor_scale=at.get(f"{name}_scale"),
        format=FORMATS.index(format_of(data, scales).name if data.dtype.itemsize == 1 else None),
        row_bytes=data.shape[-1] * data.dtype.itemsize,
        scale_bytes=0 if scales is None else scales.shape[-1] * scales.dtype.itemsize,
        first_row=at.get(f"{name}_first_row"),
    )


class ListedCache:
    """The operands whose names start with `prefix`: those of the main cache, or of the second."""

    def __init__(
        self, arrays: Arrays, prefix: str, page_size: int = 1, sequences: int = 1, views: Views = ()
    ) -> None:
        self._arrays, self._prefix, self._page_size = arrays, prefix, page_size
        self.name, self._table = f"{prefix}key_value", arrays.get(f"{prefix}page_table")
        self._place = self._geometry(self.name, views)
        self._values = self._geometry("value", views) if "value" in arrays else self._place
        check_alike(self._place, self._values)
        self._rows, pages, _, self.kv_heads = self._place.shape
        self._held = pages * page_size
        self.row_keys = self._held if self._table is None else self._table.shape[1] * page_size
        self._listed_keys = self.row_keys if self._table is None else self.row_keys // sequences
        self.top_k = (
            arrays[f"{prefix}token_indices"].shape[3] if self._held and self.row_keys else 0
        )
        self.padded_top_k = ceil_div(self.top_k, LIST_MULTIPLE) * LIST_MULTIPLE
        numbered = 0 if self._table is None else len(self._table) * self.row_keys
        check_limits({"keys over all batch rows": (max(self._place.rows, numbered), INT32_MAX)})

    def _geometry(self, name: str, views: Views) -> Geometry:
        """With the axes [B, pages, page_size, K]."""
        place = find_geometry(self._arrays, name, views)
        if len(place.shape) == 4:
            return place
        (rows, held, heads), (row, token, head), size = place.shape, place.strides, self._page_size
        shape, strides = (rows, held // size, size, heads), (row, token * size, token, head)
        return place._replace(shape=shape, strides=strides)

    def lists(self) -> Arrays:
        lists = self._arrays[name := f"{self._prefix}token_indices"]
        return {name: jnp.broadcast_to(lists, (*lists.shape[:2], self.kv_heads, lists.shape[3]))}

    def operands(self) -> Arrays:
        operands = present(self._arrays, *(self.name + part for part in PARTS)) | self.lists()
        if (table := self._table) is not None:
            if self._rows > 1:  # mapped pools
                table = self._place.renumber(table, self._arrays[f"{self._prefix}key_row"][:, None])
            operands[f"{self._prefix}page_table"] = table
        firsts = [place.first_row for place in (self._place, self._values)]
        if any(first is not None for first in firsts):
            key, value = (0 if first is None else first for first in firsts)
            operands[f"{self.name}_first_row"] = int32s(key)
            if "value" in self._arrays:
                operands["value_first_row"] = int32s(value - key)
        return operands

    def first_keys(self) -> jax.Array:
        """[B, T]: each query's first key, in one series over all batch rows."""
        row = self._arrays[f"{self._prefix}key_row"]
        if self._table is None:
            first = row * self._place.pool_pages
        else:
            first = jnp.arange(len(row), dtype=jnp.int32) * self.row_keys
        return first[:, None] + self._arrays.get(f"{self._prefix}key_start", 0)

    def params(self, at: Mapping[str, Place]) -> Source:
        return Source(
            key=stored(self._arrays, self.name, at),
            token_indices=at[f"{self._prefix}token_indices"],
            top_k=self.top_k,
            keys=self._listed_keys,
            page_table=at.get(f"{self._prefix}page_table"),
            pages=self._place.pages,
            page_size=self._page_size,
            page_reciprocal=reciprocal(self._page_size),
            page_rows=self._place.strides[1],
            token_rows=self._place.strides[2],
            head_rows=self._place.strides[3],
        )
