"""Check keys and values, flat or paged and in any format, and reduce them to named operands."""

import dataclasses
from typing import Any

import jax

from .._base import checks
from .._primitives.refusals import without_narrow_gradients
from .._primitives.sharding import gathered
from ..reference.formats import FORMATS, FP8
from ..reference.views import Strided
from .pools import find_pool
from .quantized import Quantized
from .view import View

Cache = jax.Array | Quantized | View


def check_format(name: str, given: Any) -> jax.Array | Quantized:
    """Floats of at least 16 bits, plain e4m3, or a `Quantized` whose leaves agree."""
    if not isinstance(given, Quantized):
        return checks.floats(name, given, FP8)
    format = FORMATS[given.format]
    checks.of_type(f"{name}.data", given.data, format.data_dtype)
    scale = checks.scalar(f"{name}.tensor_scale", given.tensor_scale)
    if given.block_scales is not None:
        (count, dtype), found = format.row_scales(given.shape[-1]), given.block_scales.shape
        checks.of_type(f"{name}.block_scales", given.block_scales, dtype)
        if found != (*given.shape[:-1], count):
            raise ValueError(
                f"{name}.block_scales must be [..., {count}] like {name} in {format.name}, "
                f"got {list(found)}"
            )
    return dataclasses.replace(given, tensor_scale=scale)


def check_query(name: str, given: Any, heads: str) -> jax.Array | Quantized:
    checks.query_shape(name, query := check_format(name, given), heads)
    return query


def check_cache(
    name: str, given: Any, query_name: str, query: Cache, paged: bool, any_size: bool = False
) -> Cache:
    """It has the query's batch, its head size, and its type unless either is quantized."""
    if isinstance(given, View):
        given._parts()
        cache: Cache = dataclasses.replace(given, pool=check_format(name, given.pool))
    else:
        cache = check_format(name, given)
    if cache.dtype != query.dtype and min(cache.dtype.itemsize, query.dtype.itemsize) > 1:
        raise TypeError(f"{name} must have {query_name}'s type {query.dtype}, got {cache.dtype}")
    leading = (None,) if paged else query.shape[:-3]
    axes = "pages page_size K H" if paged else "B S K H"
    checks.shape(name, cache, axes, (*leading, None, None, None if any_size else query.shape[-1]))
    if paged and cache.shape[1] == 0:
        raise ValueError(f"{name} must have a page_size of at least 1, got {list(cache.shape)}")
    return cache


class Operands(dict[str, Any]):
    """An operation's operands by name, and which of them are the pools of views."""

    views: tuple[Strided, ...] = ()

    def add_cache(
        self, name: str, cache: Cache, add_batch: bool, joins_pages: bool = False
    ) -> None:
        """As reference/cache.py reads them. A pool of pages is one batch row that all share."""
        strided = None
        if isinstance(cache, View):
            cache, strided, self[f"{name}_index"] = find_pool(name, cache, add_batch)
        if strided:
            self.views += (strided._replace(joins_pages=joins_pages),)
        elif joins_pages:
            cache = jax.tree.map(_as_rows, cache)
        cache = without_narrow_gradients(cache)
        arrays = (cache.data, cache.block_scales) if isinstance(cache, Quantized) else (cache, None)
        data, scales = jax.tree.map(lambda x: x[None] if add_batch and not strided else x, arrays)
        scale = cache.tensor_scale if isinstance(cache, Quantized) else None
        self.update({name: data, f"{name}_block_scales": scales, f"{name}_scale": scale})


def _as_rows(leaf: jax.Array) -> jax.Array:
    return jax.lax.collapse(gathered(leaf, 1), 0, 2) if leaf.ndim else leaf
