"""A masked softmax whose values and gradients stay finite for rows with nothing to attend to."""

import jax
import jax.numpy as jnp
from jax import lax


def compute_dtype(array: jax.Array | jax.ShapeDtypeStruct) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def softmax(
    logits: jax.Array, mask: jax.Array, sinks: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return the weights along the last axis, times sigmoid(lse - sink), and the float32 lse."""
    logits = jnp.where(mask, logits, -jnp.inf)
    empty = (logits == -jnp.inf).all(-1)  # not from the peak: on a CPU, max may skip NaN
    peak = jnp.where(empty, 0, lax.stop_gradient(logits.max(-1, initial=-jnp.inf)))
    weights = jnp.exp(logits - peak[..., None])
    total = jnp.where(empty, 1, weights.sum(-1))
    lse = peak + jnp.log(total)
    factor = (1 if sinks is None else jax.nn.sigmoid(lse - sinks.astype(lse.dtype))) / total
    return weights * factor[..., None], jnp.where(empty, -jnp.inf, lse).astype(jnp.float32)
