"""Check keys and values, flat or paged and in any format, and reduce them to named operands."""

import dataclasses
from typing import Any

import jax

from .._base import checks
from .._primitives.refusals import without_narrow_gradients
from ..reference.formats import FORMATS, FP8
from .quantized import Quantized

Cache = jax.Array | Quantized


def check_cache(name: str, given: Any, query_name: str, query: jax.Array, paged: bool) -> Cache:
    """It has the query's batch and head size, and its type unless it is quantized."""
    cache = given if isinstance(given, Quantized) else checks.floats(name, given, FP8)
    if isinstance(cache, Quantized):
        format = FORMATS[cache.format]
        checks.of_type(f"{name}.data", cache.data, format.data_dtype)
        scale = checks.scalar(f"{name}.tensor_scale", cache.tensor_scale)
        cache = dataclasses.replace(cache, tensor_scale=scale)
        if cache.block_scales is not None:
            checks.of_type(f"{name}.block_scales", cache.block_scales, FP8)
            blocks = (*cache.shape[:-1], cache.shape[-1] / format.scaled_channels)
            if cache.block_scales.shape != blocks:
                found = list(cache.block_scales.shape)
                wanted = f"[..., H / {format.scaled_channels}]"
                raise ValueError(f"{name}.block_scales must be {wanted} like {name}, got {found}")
    elif cache.dtype not in (query.dtype, FP8):
        raise TypeError(f"{name} must have {query_name}'s type {query.dtype}, got {cache.dtype}")
    leading = (None,) if paged else query.shape[:-3]
    axes = "pages page_size K H" if paged else "B S K H"
    checks.shape(name, cache, axes, (*leading, None, None, query.shape[-1]))
    if paged and cache.shape[1] == 0:
        raise ValueError(f"{name} must have a page_size of at least 1, got {list(cache.shape)}")
    return cache


def cache_operands(name: str, cache: Cache, add_batch: bool) -> dict[str, jax.Array | None]:
    """As reference/cache.py reads them. A pool of pages is one batch row that all share."""
    cache = without_narrow_gradients(cache)
    arrays = (cache.data, cache.block_scales) if isinstance(cache, Quantized) else (cache, None)
    data, scales = jax.tree.map(lambda x: x[None] if add_batch else x, arrays)
    scale = cache.tensor_scale if isinstance(cache, Quantized) else None
    return {name: data, f"{name}_block_scales": scales, f"{name}_scale": scale}
