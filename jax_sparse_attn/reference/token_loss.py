"""The teacher and the student of `token_indexer_loss`.

Lists are [B, T, 1, top_k]. They hold keys of their batch row, or -1, which all entries from
`top_k_lengths` on are. Only the kernels need those lengths.
"""

from typing import Any

import jax
import jax.numpy as jnp

from .chunks import map_tokens
from .softmax import compute_dtype, softmax


def index_scores(query: jax.Array, keys: jax.Array, weights: jax.Array) -> jax.Array:
    """Of one query [J, D], for keys [S, D]. A NaN product makes a NaN score."""
    products = jnp.einsum("jd,sd->sj", query, keys, precision="highest")
    return (jnp.where(products <= 0, 0, products) * weights).sum(-1)


def _listed(keys: jax.Array, row: jax.Array, tokens: jax.Array) -> jax.Array:
    """[top_k, K, H]. Selected, not multiplied by 0: what is not listed may be NaN."""
    return jnp.where(tokens[:, None, None] >= 0, keys[row, jnp.maximum(tokens, 0)], 0)


def listed_scores(
    index_query: jax.Array,  # [B, T, J, D]
    index_key: jax.Array,  # [B, S, 1, D]
    weights: jax.Array,  # [B, T, J]
    token_indices: jax.Array,
    top_k_lengths: jax.Array,
    *,
    index_dtype: Any,  # holds the index arrays exactly, which only the kernels care about
) -> list[jax.Array]:
    """Return scores like the lists, with 0 for -1."""
    dtype = compute_dtype(index_query)
    if 0 in (index_query.size, index_key.size, token_indices.size):
        return [jnp.zeros_like(token_indices, dtype)]
    index_key = index_key.astype(dtype)

    def score(row: jax.Array, q: jax.Array, w: jax.Array, tokens: jax.Array) -> jax.Array:
        q, w = (jnp.where((tokens >= 0).any(), x.astype(dtype), 0) for x in (q, w))
        return jnp.where(
            tokens >= 0, index_scores(q, _listed(index_key, row, tokens[0])[:, 0], w), 0
        )

    elements = token_indices.shape[3] * sum(index_query.shape[2:])
    return [map_tokens(score, index_query, weights, token_indices, elements=elements)]


def teach(
    query: jax.Array,  # [B, T, N, H]
    key_value: jax.Array,  # [B, S, K, H]
    token_indices: jax.Array,
    top_k_lengths: jax.Array,
    lse: jax.Array | None = None,  # [B, T, N]
    scale_factor: jax.Array | float = 1.0,
    *,
    scale: float,
) -> list[jax.Array]:
    """Return each entry's weights summed over the heads; or without `lse`, that."""
    if 0 in (query.size, key_value.size, token_indices.size):
        nothing = jnp.full_like(query[..., 0], -jnp.inf, jnp.float32)
        return [nothing if lse is None else jnp.zeros_like(token_indices, jnp.float32)]
    dtype, (kv_heads, head_dim) = compute_dtype(query), key_value.shape[2:]

    def weigh(row: jax.Array, q: jax.Array, tokens: jax.Array, *given: jax.Array) -> jax.Array:
        q, k = q.reshape(kv_heads, -1, head_dim), _listed(key_value, row, tokens[0])
        logits = jnp.einsum("kgh,skh->kgs", q.astype(dtype), k.astype(dtype), precision="highest")
        logits = scale * scale_factor * jax.lax.collapse(logits, 0, 2)
        if not given:
            return softmax(logits, tokens >= 0, None)[1]
        total = given[0][:, None]
        # The lse is rounded, so the top weight of huge logits could be anything but 1.
        logs = jnp.where(abs(logits - total) < 2.0**-21 * abs(total), 0, logits - total)
        weights = jnp.where((tokens >= 0) & (total != -jnp.inf), jnp.exp(logs), 0)
        return weights.sum(0, keepdims=True).astype(jnp.float32)

    arrays = query, token_indices, *([] if lse is None else [lse])
    elements = token_indices.shape[3] * (kv_heads * head_dim + query.shape[2])
    return [map_tokens(weigh, *arrays, elements=elements)]
