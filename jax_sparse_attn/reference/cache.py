"""Reading keys and values, whatever their format and wherever their pages lie."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from .formats import decode

PARTS = ("", "_block_scales", "_scale")  # the suffixes of a cache's operands


def row_keys(cache: Mapping[str, jax.Array]) -> int:
    """How many keys a batch row has room for."""
    if "page_table" in cache:
        return cache["page_table"].shape[1] * cache["key"].shape[2]
    return cache["key"].shape[1]


def longest(cache: Mapping[str, jax.Array], sequences: int) -> int:
    """The most keys of one of the sequences that share a batch row."""
    return row_keys(cache) // (sequences if "page_table" in cache else 1)


def locate(
    cache: Mapping[str, jax.Array], row: jax.Array, keys: jax.Array
) -> tuple[tuple[jax.Array | int, ...], jax.Array | bool]:
    """The index of some keys of a batch row, up to the heads' axis, and whether they exist.

    Flat keys are [B, S, K, H]. Pages are [1, pages, page_size, K, H], with a table [B, entries].
    """
    if "page_table" not in cache:
        return (row, keys), True
    pages, page_size = cache["key"].shape[1:3]
    page = cache["page_table"][row, keys // page_size]
    present = (page >= 0) & (page < pages)
    return (0, jnp.where(present, page, 0), keys % page_size), present


def read(
    cache: Mapping[str, jax.Array], name: str, index: tuple[jax.Array | int, ...], dtype: jnp.dtype
) -> jax.Array:
    data, block_scales = cache[name][index], cache.get(f"{name}_block_scales")
    if data.dtype.itemsize == 1:
        scales = None if block_scales is None else block_scales[index]
        data = decode(data, scales, cache.get(f"{name}_scale"))
    return data.astype(dtype)


def for_gradients(cache: Mapping[str, jax.Array], dtype: jnp.dtype) -> dict[str, jax.Array]:
    """Widen flat keys before they are gathered, so that their gradients are summed in `dtype`."""
    flat = "page_table" not in cache
    return {
        name: x.astype(dtype) if flat and name in ("key", "value") and x.dtype.itemsize > 1 else x
        for name, x in cache.items()
    }
