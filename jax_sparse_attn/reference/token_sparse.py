"""Token-sparse attention."""

import jax
import jax.numpy as jnp
from jax import lax

from .chunks import map_tokens
from .softmax import compute_dtype, softmax


def attend(
    query: jax.Array,  # [B, T, N, H]
    key_value: jax.Array,  # [B, S, K, H]
    token_indices: jax.Array,  # [B, T, K, top_k]
    top_k_lengths: jax.Array,  # [B, T]
    sinks: jax.Array | None = None,  # [1, N]
    scale_factor: jax.Array | float = 1.0,
    *,
    value_dim: int,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the output [B, T, N, value_dim], and the lse and the largest logits [B, T, N]."""
    if 0 in (query.size, key_value.size, token_indices.size):
        nothing = jnp.full_like(query[..., 0], -jnp.inf, jnp.float32)
        return jnp.zeros_like(query[..., :value_dim]), nothing, nothing
    (keys, kv_heads, head_dim), top_k = key_value.shape[1:], token_indices.shape[-1]
    dtype = compute_dtype(query)
    key_value = key_value.astype(dtype)
    sink = None if sinks is None else sinks.reshape(kv_heads, -1)

    def attend_token(row: jax.Array, *token: jax.Array) -> tuple[jax.Array, ...]:
        q, tokens, length = token
        mask = (jnp.arange(top_k) < length) & (tokens >= 0) & (tokens < keys)
        listed = key_value[row, jnp.where(mask, tokens, 0), jnp.arange(kv_heads)[:, None]]
        # Selected, not multiplied by 0: what does not count may be NaN.
        k, live = jnp.where(mask[..., None], listed, 0), mask.any(-1)[:, None, None]
        q = jnp.where(live, q.reshape(kv_heads, -1, head_dim).astype(dtype), 0)
        logits = scale * scale_factor * jnp.einsum("kgh,kjh->kgj", q, k, precision="highest")
        weights, lse = softmax(logits, mask[:, None], sink)
        output = jnp.einsum("kgj,kjh->kgh", weights, k[..., :value_dim], precision="highest")
        output = jnp.where(live, output, 0).astype(query.dtype)
        largest = jnp.where(mask[:, None], lax.stop_gradient(logits), -jnp.inf).max(-1)
        return output.reshape(-1, value_dim), lse.ravel(), largest.ravel().astype(jnp.float32)

    elements = top_k * max(kv_heads * head_dim, query.shape[2])
    return map_tokens(attend_token, query, token_indices, top_k_lengths, elements=elements)
