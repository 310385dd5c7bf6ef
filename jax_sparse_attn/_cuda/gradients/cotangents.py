"""Scale small cotangents, so that the gradients of scores do not vanish when rounded to float16.

Each batch row has a *boost*, which is a power of two and so exact. The kernels undo it in float32,
with its inverse in "row_factors".
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..calls import Arrays

_FLOAT16_MAX = 65504.0


def _largest(array: jax.Array, counts: jax.Array | bool = True) -> jax.Array:
    """The largest finite size in each batch row."""
    array = lax.optimization_barrier(array)  # or XLA takes seconds to reduce a constant one
    sizes = jnp.where(counts & jnp.isfinite(array), jnp.abs(array), 0)
    return sizes.max(range(1, array.ndim)).astype(jnp.float32)


def _boosts(most: jax.Array, least: float) -> Arrays:
    exponent = lax.bitcast_convert_type(most.clip(least, 2.0**60), jnp.int32) & 0x7F800000
    bits = {"boosts": exponent, "row_factors": (254 << 23) - exponent}
    return {name: lax.bitcast_convert_type(x, jnp.float32) for name, x in bits.items()}


def boosts_for_attention(
    arrays: Arrays, values: jax.Array, gain: jax.Array | float = 1.0
) -> Arrays:
    """Up to a size of about 1, where the values leave room. `gain` multiplies scores' gradients."""
    if values.dtype != jnp.float16:
        return {}
    live, d_output = arrays["lse"] > -jnp.inf, arrays["d_output"]
    largest = jnp.maximum(_largest(d_output, live[..., None]), _largest(arrays["d_lse"], live))
    growth = (2 * d_output.shape[-1] * _largest(values).max() + 1) * jnp.maximum(gain, 1)
    room = jnp.minimum(4, _FLOAT16_MAX / growth)
    return _boosts(room / largest, least=1)


def scale_for_loss(arrays: Arrays) -> Arrays:
    """The cotangent multiplies a difference of two probabilities."""
    if arrays["query"].dtype != jnp.float16:
        return arrays
    largest = _largest(arrays["d_loss"], arrays["student_lse"] > -jnp.inf)
    boosts = _boosts(2.0**12 / largest, least=2.0**-60)
    return arrays | boosts | {"d_loss": arrays["d_loss"] * boosts["boosts"][:, None, None]}


def scale_for_token_loss(arrays: Arrays, dtype: Any) -> Arrays:
    """A cotangent times a weight is what gets rounded. Here each query has a boost of its own."""
    if dtype != jnp.float16:
        return arrays
    weights, d_scores = (lax.collapse(arrays[name], 0, 2) for name in ("weights", "d_scores"))
    listed = lax.collapse(arrays["token_indices"], 0, 2) >= 0
    boosts = _boosts(2.0**12 / _largest(weights) / _largest(d_scores, listed), least=2.0**-60)
    boosted = weights * boosts["boosts"][:, None]
    return arrays | boosts | {"weights": boosted.reshape(arrays["weights"].shape)}
