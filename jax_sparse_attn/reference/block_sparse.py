"""Block-sparse attention, written for one token and mapped over chunks of tokens."""

import jax
import jax.numpy as jnp
from jax import lax

from .softmax import compute_dtype, softmax

CHUNK_ELEMENTS = 2**25  # of gathered keys; bounds memory whatever the length


def attended_keys(
    blocks: jax.Array, visible: jax.Array, block_size: int
) -> tuple[jax.Array, jax.Array]:
    """Expand lists [K, top_k] to key positions [K, top_k * block_size], and say which count."""
    blocks = jnp.sort(blocks)
    is_repeat = jnp.pad(blocks[:, 1:] == blocks[:, :-1], ((0, 0), (1, 0)))
    counts = (blocks >= 0) & (blocks <= (visible - 1) // block_size) & ~is_repeat
    first = jnp.where(counts, blocks, 0) * block_size
    positions = first[..., None] + jnp.arange(block_size, dtype=jnp.int32)
    mask = counts[..., None] & (positions < visible)
    return positions.reshape(len(blocks), -1), mask.reshape(len(blocks), -1)


def no_attention(query: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros_like(query), jnp.full_like(query[..., 0], -jnp.inf, jnp.float32)


def attend(
    query: jax.Array,  # [B, T, N, H]
    key: jax.Array,  # [B, S, K, H]
    value: jax.Array,
    block_indices: jax.Array,  # [B, T, K, top_k]
    key_start: jax.Array,  # [B, T]: where the query's sequence starts in its batch row
    visible: jax.Array,  # [B, T]: how many of the sequence's keys the query may see
    sinks: jax.Array | None = None,  # [1, N]
    *,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Return the output [B, T, N, H] and the lse [B, T, N]."""
    if 0 in (query.size, key.size, block_indices.size):
        return no_attention(query)
    batch, queries, heads, head_dim = query.shape
    kv_heads, top_k = block_indices.shape[2:]
    block_size = min(block_size, key.shape[1])  # a larger block holds the same keys
    dtype = compute_dtype(query)
    key, value = key.astype(dtype), value.astype(dtype)
    sink = None if sinks is None else sinks.reshape(kv_heads, -1)

    @jax.checkpoint
    def attend_token(token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        row, q, blocks, start, count = token
        positions, mask = attended_keys(blocks, count, block_size)
        rows = row, jnp.where(mask, start + positions, 0), jnp.arange(kv_heads)[:, None]
        # Selected, not multiplied by 0: what does not count may be NaN.
        k, v = (jnp.where(mask[..., None], x[rows], 0) for x in (key, value))
        live = mask.any(-1)[:, None, None]
        q = jnp.where(live, q.reshape(kv_heads, -1, head_dim).astype(dtype), 0)
        logits = scale * jnp.einsum("kgh,kjh->kgj", q, k, precision="highest")
        weights, lse = softmax(logits, mask[:, None], sink)
        output = jnp.where(live, jnp.einsum("kgj,kjh->kgh", weights, v, precision="highest"), 0)
        return output.astype(query.dtype), lse

    row = lax.broadcasted_iota(jnp.int32, (batch, queries), 0)
    tokens = (row, query, block_indices, key_start, visible)
    per_token = top_k * block_size * max(kv_heads * head_dim, heads)
    output, lse = lax.map(
        attend_token,
        tuple(x.reshape(batch * queries, *x.shape[2:]) for x in tokens),
        batch_size=min(batch * queries, max(1, CHUNK_ELEMENTS // per_token)),
    )
    return output.reshape(query.shape), lse.reshape(query.shape[:-1])
