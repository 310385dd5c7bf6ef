"""Block-sparse attention."""

import jax
import jax.numpy as jnp

from . import cache as caches
from .chunks import at_most, map_tokens
from .formats import decode
from .softmax import compute_dtype, softmax


def attended_keys(
    blocks: jax.Array, visible: jax.Array, block_size: int, hidden: jax.Array | int = 0
) -> tuple[jax.Array, jax.Array]:
    """Expand lists [K, top_k] to key positions [K, top_k * block_size], and say which count."""
    blocks = jnp.sort(blocks)
    is_repeat = jnp.pad(blocks[:, 1:] == blocks[:, :-1], ((0, 0), (1, 0)))
    counts = (blocks >= 0) & (blocks <= (visible - 1) // block_size) & ~is_repeat
    first = jnp.where(counts, blocks, 0) * block_size
    positions = first[..., None] + jnp.arange(block_size, dtype=jnp.int32)
    mask = counts[..., None] & (positions >= hidden) & (positions < visible)
    return positions.reshape(len(blocks), -1), mask.reshape(len(blocks), -1)


def dense_blocks(keys: int, window: int | None, block_size: int) -> int:
    """The most that hold a query's visible keys, of which a `window` leaves it at most so many."""
    blocks = (keys + block_size - 1) // block_size
    return (
        blocks if window is None else at_most((window + 2 * block_size - 2) // block_size, blocks)
    )


def output_dtype(query: jax.Array | jax.ShapeDtypeStruct) -> jnp.dtype:
    return query.dtype if query.dtype.itemsize > 1 else jnp.dtype("bfloat16")


def no_attention(query: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros_like(query), jnp.full_like(query[..., 0], -jnp.inf, jnp.float32)


def attend(
    query: jax.Array,  # [B, T, N, H]
    key_start: jax.Array,  # [B, T]: where the query's sequence starts in its batch row
    visible: jax.Array,  # [B, T]: how many of the sequence's keys the query may see
    block_indices: jax.Array | None = None,  # [B, T, K, top_k]
    hidden: jax.Array | None = None,  # [B, T]: how many of those lie before its window
    sinks: jax.Array | None = None,  # [1, N]
    scale_factor: jax.Array | float = 1.0,
    query_block_scales: jax.Array | None = None,
    query_scale: jax.Array | float = 1.0,
    *,
    block_size: int,
    scale: float,
    sequences: int,  # that share a batch row; with pages, each has an equal share of its keys
    window: int | None,  # the most keys that a query sees
    **cache: jax.Array,  # the keys and values, as in cache.py
) -> tuple[jax.Array, jax.Array]:
    """Return the output [B, T, N, H] and the lse [B, T, N]."""
    lists = [] if block_indices is None else [block_indices]
    result_dtype = output_dtype(query)
    if query.dtype.itemsize == 1:
        query, scale_factor = decode(query, query_block_scales, None), scale_factor * query_scale
    if 0 in (x.size for x in (query, *lists, *cache.values())):
        return no_attention(query.astype(result_dtype))
    (heads, head_dim), kv_heads = query.shape[2:], cache["key"].shape[-2]
    longest = caches.longest(cache, sequences)
    top_k = lists[0].shape[3] if lists else dense_blocks(longest, window, block_size)
    block_size = at_most(block_size, longest)  # a larger block holds the same keys
    dtype = compute_dtype(query)
    cache = caches.for_gradients(cache, dtype)
    sink = None if sinks is None else sinks.reshape(kv_heads, -1)

    def attend_token(row: jax.Array, *token: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, start, count, first, *given = token
        every = jnp.arange(top_k, dtype=jnp.int32) + jnp.full((kv_heads, 1), first // block_size)
        positions, mask = attended_keys(given[0] if given else every, count, block_size, first)
        index, present = caches.locate(cache, row, jnp.where(mask, start + positions, 0))
        index, mask = (*index, jnp.arange(kv_heads)[:, None]), mask & present
        # Selected, not multiplied by 0: what does not count may be NaN.
        k, v = (
            jnp.where(mask[..., None], caches.read(cache, name, index, dtype), 0)
            for name in ("key", "value")
        )
        live = mask.any(-1)[:, None, None]
        q = jnp.where(live, q.reshape(kv_heads, -1, head_dim).astype(dtype), 0)
        logits = scale * scale_factor * jnp.einsum("kgh,kjh->kgj", q, k, precision="highest")
        weights, lse = softmax(logits, mask[:, None], sink)
        output = jnp.where(live, jnp.einsum("kgj,kjh->kgh", weights, v, precision="highest"), 0)
        return output.astype(result_dtype).reshape(heads, head_dim), lse.ravel()

    elements = top_k * block_size * max(kv_heads * head_dim, heads)
    hidden = jnp.zeros_like(visible) if hidden is None else hidden
    return map_tokens(attend_token, query, key_start, visible, hidden, *lists, elements=elements)
