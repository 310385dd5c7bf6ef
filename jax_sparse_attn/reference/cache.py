"""Reading keys and values, whatever their format and wherever their pages lie."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

FP8 = jnp.float8_e4m3fn
NVFP4_BLOCK = 16
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode(data: jax.Array, block_scales: jax.Array | None, scale: jax.Array | None) -> jax.Array:
    """Quantized values as float32."""
    if block_scales is None:
        values = data.astype(jnp.float32)
    else:
        codes = lax.collapse(jnp.stack([data & 15, data >> 4], -1), -2)
        codes = codes.reshape(*block_scales.shape, NVFP4_BLOCK)
        choices = [jnp.float32(size) for size in _FP4_SIZES]
        sizes = jnp.select([codes & 7 == code for code in range(8)], choices)
        blocks = jnp.where(codes < 8, sizes, -sizes) * block_scales[..., None].astype(jnp.float32)
        values = blocks.reshape(*data.shape[:-1], 2 * data.shape[-1])
    return values if scale is None else values * scale


def row_keys(cache: Mapping[str, jax.Array]) -> int:
    """How many keys a batch row has room for."""
    if "page_table" in cache:
        return cache["page_table"].shape[1] * cache["key"].shape[2]
    return cache["key"].shape[1]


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
