"""The indexer's loss over the listed keys, given the lse of both softmaxes.

A key adds p * log(p / q) - p + q. Over all of a query's keys the last two terms cancel, leaving
KL(p || q). With them each key's own derivative is the true one, so keys can come in ranges.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .block_sparse import attended_keys
from .chunks import at_most, map_tokens
from .softmax import compute_dtype


def index_loss(
    index_query: jax.Array,  # [B, T, K, Hi]
    index_key: jax.Array,  # [B, S, 1, Hi]
    query: jax.Array,  # [B, T, N, H]
    key: jax.Array,  # [B, S, K, H]
    teacher_lse: jax.Array,  # [B, T, N]
    student_lse: jax.Array,  # [B, T, K]
    block_indices: jax.Array,
    key_start: jax.Array,
    visible: jax.Array,
    hidden: jax.Array | None = None,
    scale_factor: jax.Array | float = 1.0,
    index_scale_factor: jax.Array | float = 1.0,
    weights: jax.Array | float = 1.0,  # [B, T, K]
    *,
    block_size: int,
    scale: float,
    index_scale: float,
    index_dtype: jnp.dtype,  # holds the index arrays exactly, which only the kernels care about
) -> tuple[jax.Array]:
    """Return the loss [B, T, K], times its weights."""
    if 0 in (query.size, key.size, block_indices.size):
        return (jnp.zeros_like(student_lse),)
    (kv_heads, top_k), size = block_indices.shape[2:], at_most(block_size, key.shape[1])
    dtype = compute_dtype(index_query)
    keys = key.astype(dtype), index_key.astype(dtype)

    def token_loss(row: jax.Array, *token: jax.Array) -> jax.Array:
        q, index_q, teacher, student, blocks, start, count, first = token
        positions, mask = attended_keys(blocks, count, size, first)
        places = jnp.where(mask, start + positions, 0)
        live = mask.any(-1)[:, None, None]

        def log_weights(q: jax.Array, k: jax.Array, lse: jax.Array, scale: Any) -> jax.Array:
            q = jnp.where(live, q.reshape(kv_heads, -1, q.shape[-1]).astype(dtype), 0)
            k = jnp.where(mask[..., None], k[row, places, jnp.arange(k.shape[2])[:, None]], 0)
            logits = scale * jnp.einsum("kgh,kjh->kgj", q, k, precision="highest")
            lse = lse.reshape(kv_heads, -1, 1)
            logs = jnp.where(mask[:, None], logits - lse, 0)
            # The lse is rounded, so the top weight of huge logits could be anything but 1.
            return logs - lax.stop_gradient(jnp.where(logs > -(2.0**-21) * abs(lse), logs, 0))

        p = jnp.exp(log_weights(q, keys[0], teacher, scale * scale_factor)).mean(1)
        log_q = log_weights(index_q, keys[1], student, index_scale * index_scale_factor)[:, 0]
        terms = p * (jnp.log(jnp.where(p == 0, 1, p)) - log_q) - p + jnp.exp(log_q)
        return jnp.where(mask, terms, 0).sum(-1).astype(jnp.float32)

    tokens = query, index_query, teacher_lse, student_lse, block_indices, key_start, visible
    first = jnp.zeros_like(visible) if hidden is None else hidden
    widest = max(kv_heads * (key.shape[-1] + index_key.shape[-1]), query.shape[2])
    return (weights * map_tokens(token_loss, *tokens, first, elements=top_k * size * widest),)
