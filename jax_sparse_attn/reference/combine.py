"""Merging attention over disjoint key sets: a softmax over the parts' lse."""

import jax
import jax.numpy as jnp

from .softmax import compute_dtype, softmax


def combine(
    outputs: jax.Array,  # [P, B, T, N, H]
    residuals: jax.Array,  # [P, B, T, N]
    sinks: jax.Array | None = None,  # [1, N]
) -> tuple[jax.Array, jax.Array]:
    """Return the output [B, T, N, H] and the lse [B, T, N]."""
    dtype = compute_dtype(outputs)
    logits = jnp.moveaxis(residuals, 0, -1).astype(dtype)
    weights, lse = softmax(logits, logits != -jnp.inf, sinks)
    weights = jnp.moveaxis(weights, -1, 0)[..., None]
    live = (residuals != -jnp.inf)[..., None]
    parts = jnp.where(live, weights * jnp.where(live, outputs.astype(dtype), 0), 0)
    return parts.sum(0).astype(outputs.dtype), lse
