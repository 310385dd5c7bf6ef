"""The softmax's scale, which is a number or a traced scalar."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._base import checks
from ..reference.softmax import compute_dtype


def check_scale(name: str, value: Any, default: float) -> tuple[float, jax.Array | None]:
    """Return a number, and any traced scalar that multiplies it."""
    if isinstance(value, jax.core.Tracer):
        return 1.0, checks.scalar(name, value, compute_dtype(value))
    return default if value is None else checks.static_float(name, value), None


def split_scale(query: jax.Array, traced: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    """Split a traced scale into its size, for the kernels, and the rest, which the query takes.

    The rest is 1, -1 or nearly 0, so nothing is rounded, and the scale's gradient flows through it.
    XLA removes the multiplication where it can work out a positive scale while compiling.
    """
    if traced is None:
        return query, None
    traced = traced.astype(compute_dtype(query))
    size = lax.stop_gradient(jnp.abs(traced))
    size = jnp.where(size < 1e-37, 1, size)
    return _times(query, traced / size), size


@jax.custom_jvp
def _times(query: jax.Array, factor: jax.Array) -> jax.Array:
    return (query * factor).astype(query.dtype)


@_times.defjvp
def _times_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A query without keys may hold NaN, which must not reach the factor's gradient."""
    (query, factor), (d_query, d_factor) = primals, tangents
    tangent = d_query * factor + jnp.where(jnp.isfinite(query), query, 0) * d_factor
    return _times(query, factor), tangent.astype(query.dtype)
