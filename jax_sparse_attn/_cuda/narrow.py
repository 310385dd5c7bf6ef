"""Fit queries and caches of 8 or 4 bits to the types that a kernel multiplies."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..reference.formats import FP8, decode, format_of
from .calls import Arrays
from .runtime.target import Unsupported

_SMALL_RANGE = (None, "fp8", "nvfp4")  # formats whose values, without a tensor scale, fit float16


def stored_format(arrays: Arrays, name: str) -> str | None:
    data, scales = arrays[name], arrays.get(f"{name}_block_scales")
    return format_of(data, scales).name if data.dtype.itemsize == 1 else None


def query_shape(arrays: Mapping[str, Any]) -> tuple[int, ...]:
    query = arrays["query"]
    if query.dtype.itemsize > 1:
        return query.shape
    format = format_of(query, arrays.get("query_block_scales"))
    return (*query.shape[:-1], format.channels(query.shape[-1]))


def widened(
    data: jax.Array, block_scales: jax.Array | None, sign: jax.Array | int, dtype: Any
) -> jax.Array:
    """Only a row's float32 scale can make this round."""
    format = format_of(data, block_scales).name
    if dtype == jnp.float16 and format not in _SMALL_RANGE:
        raise Unsupported(f"the kernels take {format} queries with bfloat16 keys, got float16")
    return (decode(data, block_scales, None) * sign).astype(dtype)


def times_size(arrays: Arrays, tensor_scale: jax.Array, scale: float) -> jax.Array:
    """The call's traced factor of its `scale`, with a tensor scale's size. It stays positive."""
    factor = arrays.get("scale_factor", 1) * jnp.abs(tensor_scale)
    return jnp.maximum(factor, 1e-37 / min(max(abs(scale), 1e-37), 1)).astype(jnp.float32)


def with_wide_query(arrays: Arrays, scale: float) -> Arrays:
    """For attention: in the keys' type, or if those are narrow too in bfloat16."""
    if not stored_format(arrays, "query"):
        return arrays
    dtype = jnp.bfloat16 if stored_format(arrays, "key") else arrays["key"].dtype
    leaves = arrays["query"], arrays.get("query_block_scales")
    if (tensor_scale := arrays.get("query_scale")) is None:
        return arrays | {"query": widened(*leaves, 1, dtype)}
    query = widened(*leaves, jnp.sign(tensor_scale), dtype)
    return arrays | {"query": query, "scale_factor": times_size(arrays, tensor_scale, scale)}


class IndexQuery:
    """A selector's queries. Their *codes* are their values without float32 scales."""

    def __init__(self, arrays: Arrays) -> None:
        self.format, self.data = stored_format(arrays, "query"), arrays["query"]
        self._key_format, self._key_dtype = stored_format(arrays, "key"), arrays["key"].dtype
        scales, has_rows = arrays.get("query_block_scales"), self.format == "fp8_rows"
        self.row_scales = scales if has_rows else None
        self.block_scales = None if has_rows else scales

    @property
    def narrow_dtype(self) -> str | None:
        """That of a variant which multiplies them as they are stored, if the keys are alike."""
        formats = {self.format, self._key_format}
        if formats <= {"fp8", "fp8_rows"}:
            return jnp.dtype(FP8).name
        return jnp.dtype(jnp.float4_e2m1fn).name if formats == {"nvfp4"} else None

    @property
    def wide_dtype(self) -> str:
        """Keys are cheapest to dequantize to float16."""
        if not self.format or not self._key_format:
            return (self._key_dtype if self.format else self.data.dtype).name
        return "bfloat16" if self.format == "mxfp8" else "float16"

    def wide_codes(self, sign: jax.Array | int = 1) -> jax.Array:
        if not self.format:
            return self.data
        return widened(self.data, self.block_scales, sign, jnp.dtype(self.wide_dtype))

    def narrow_codes(self, sign: jax.Array | int = 1) -> Arrays:
        """By the names of their operands."""
        codes = {"query": self.data}
        if self.block_scales is not None:
            codes["query_block_scales"] = self.block_scales
        if jnp.ndim(sign):
            codes["query"] = (self.data.astype(jnp.float32) * sign).astype(FP8)
        elif not isinstance(sign, int):  # which saves a pass over the queries
            codes["query_sign"] = sign
        return codes
