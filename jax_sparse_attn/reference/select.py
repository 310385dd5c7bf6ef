"""Block selection."""

import jax
import jax.numpy as jnp

from . import cache as caches
from .chunks import at_most, map_tokens

_FORCED, _SCORED, _UNSCORED, _HIDDEN = range(4)  # the classes of blocks, the best first


def select(
    query: jax.Array,  # [B, T, K, Hi]
    key_start: jax.Array,  # [B, T]
    visible: jax.Array,
    position: jax.Array,
    *,
    top_k: int,
    block_size: int,
    local_blocks: int,
    initial_blocks: int,
    sequences: int,  # equal shares of a batch row's keys; no sequence is longer than one
    **cache: jax.Array,  # one head of keys, as in cache.py
) -> tuple[jax.Array]:
    """Return the lists [B, T, K, top_k]."""
    if 0 in (query.size, top_k, *(x.size for x in cache.values())):
        return (jnp.full((*query.shape[:3], top_k), -1, jnp.int32),)
    longest, heads = caches.row_keys(cache) // sequences, query.shape[2]
    size = at_most(block_size, longest)  # a larger block holds the same keys
    blocks = (longest + size - 1) // size
    blocks += top_k * jax.export.is_symbolic_dim(blocks)  # hidden ones, so that there are enough
    block = jnp.arange(blocks, dtype=jnp.int32)
    keys = block[:, None] * size + jnp.arange(size, dtype=jnp.int32)

    def select_token(row: jax.Array, q: jax.Array, *numbers: jax.Array) -> jax.Array:
        start, count, own = numbers
        index, present = caches.locate(cache, row, jnp.where(keys < count, start + keys, 0))
        seen = (keys < count) & present
        k = caches.read(cache, "key", (*index, 0), jnp.dtype("float32"))
        products = jnp.einsum("kh,bjh->kbj", q.astype(jnp.float32), k, precision="highest")
        counts = seen & ~jnp.isnan(products)
        score = jnp.where(counts, products, -jnp.inf).max(-1)
        own //= min(block_size, 2**31 - 1)
        forced = (block < initial_blocks) | (block <= own) & (own - block < local_blocks)
        kind = jnp.where(forced, _FORCED, jnp.where(counts.any(-1), _SCORED, _UNSCORED))
        kind = jnp.where(seen.any(-1), kind, _HIDDEN)
        best = jnp.lexsort((-jnp.where(forced, 0, score), kind))[:, :top_k]  # a stable sort
        chosen = jnp.sort(jnp.where(seen.any(-1)[best], best, blocks)).astype(jnp.int32)
        chosen = jnp.where(chosen < blocks, chosen, -1)
        return jnp.pad(chosen, ((0, 0), (0, top_k - chosen.shape[1])), constant_values=-1)

    elements = keys.size * max(heads, query.shape[3])
    return (map_tokens(select_token, query, key_start, visible, position, elements=elements),)
