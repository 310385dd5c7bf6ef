"""Limits, defaults and result shapes that all launchers share."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .runtime.target import Unsupported

Arrays = dict[str, jax.Array]
LOG2_E = math.log2(math.e)


def check_limits(limits: Mapping[str, tuple[int, int]]) -> None:
    for what, (size, limit) in limits.items():
        if size > limit:
            raise Unsupported(f"the kernels take at most {limit} {what}, got {size}")


def too_little_workspace(least: int, budget: int) -> Unsupported:
    return Unsupported(f"this call needs max_workspace_bytes of at least {least}, got {budget}")


def check_budget(least: int, budget: int) -> None:
    if budget < least:
        raise too_little_workspace(least, budget)


def check_scale(scale: float) -> None:
    if abs(scale) > 1e38:
        raise Unsupported(f"the kernels take a scale that fits float32, got {scale}")


def float_sinks(arrays: Arrays, batch: int, heads: int) -> jax.Array:
    """A sink of -inf does nothing."""
    sinks = arrays.get("sinks", jnp.full((batch, heads), -jnp.inf, jnp.float32))
    return sinks.astype(jnp.float32)


def positive_scale(query: jax.Array, scale: float) -> tuple[jax.Array, float]:
    """An online softmax needs a positive normal float32 scale. The query carries the rest."""
    if abs(scale) < 1e-37:
        return query * 0, 1.0
    return (query, scale) if scale > 0 else (-query, -scale)


def present(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def int32s(*values: Any) -> Any:
    """Ints or int32 scalars as an operand. A constant costs no launch."""
    known = all(isinstance(value, int) for value in values)
    return (np if known else jnp).array(values, np.int32)


def no_attention(shape: tuple[int, ...], dtype: Any) -> list[jax.Array]:
    return [jnp.zeros(shape, dtype), jnp.full(shape[:3], -jnp.inf, jnp.float32)]


def attention_results(shape: tuple[int, ...], dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    lse = jax.ShapeDtypeStruct(shape[:3], jnp.float32)
    return {"output": jax.ShapeDtypeStruct(shape, dtype), "lse": lse}


def sinks_gradient(arrays: Arrays) -> jax.Array:
    """[B, N]. XLA drops it where nothing asks for it."""
    sinks, lse = arrays["sinks"], arrays["lse"]
    delta = (arrays["output"].astype(jnp.float32) * arrays["d_output"].astype(jnp.float32)).sum(-1)
    lost = jax.nn.sigmoid(sinks[:, None].astype(jnp.float32) - lse)
    return -jnp.where(lse == -jnp.inf, 0, lost * delta).sum(1).astype(sinks.dtype)
