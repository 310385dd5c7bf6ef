"""Selection of blocks and of tokens."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from . import cache as caches
from .chunks import at_most, map_tokens
from .formats import decode
from .token_loss import index_scores

_FORCED, _SCORED, _UNSCORED, _HIDDEN = range(4)  # the classes of candidates, the best first


def list_shapes(shape: tuple[int, ...], return_scores: bool) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, x) for x in (jnp.int32, jnp.float32)[: 1 + return_scores]]


def empty_lists(shape: tuple[int, ...], return_scores: bool) -> list[jax.Array]:
    both = [jnp.full(shape, -1, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)]
    return both[: 1 + return_scores]


def _candidates(count: int, top_k: int) -> jax.Array:
    """Their numbers. A symbolic count gets hidden ones too, so that there are enough."""
    return jnp.arange(count + top_k * jax.export.is_symbolic_dim(count), dtype=jnp.int32)


def _choose(
    scores: jax.Array, seen: jax.Array, own: jax.Array, top_k: int, local: int, initial: int
) -> list[jax.Array]:
    """The lists and their scores, from scores [lists, candidates]."""
    count = seen.shape[0]
    number = jnp.arange(count, dtype=jnp.int32)
    forced = (number < initial) | (number <= own) & (own - number < local)
    kind = jnp.where(forced, _FORCED, jnp.where(jnp.isnan(scores), _UNSCORED, _SCORED))
    kind, scores = jnp.where(seen, kind, _HIDDEN), jnp.where(forced, jnp.inf, scores)
    best = jnp.lexsort((-scores, kind))[:, :top_k]  # a stable sort
    chosen = jnp.sort(jnp.where(seen[best], best, count)).astype(jnp.int32)
    chosen = jnp.pad(chosen, ((0, 0), (0, top_k - chosen.shape[1])), constant_values=count)
    listed = jnp.take_along_axis(scores, chosen, 1, fill_value=-jnp.inf)
    return [jnp.where(chosen < count, chosen, -1), listed]


def _read_keys(
    cache: Mapping[str, jax.Array],
    row: jax.Array,
    keys: jax.Array,
    start: jax.Array,
    count: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Some of a sequence's keys, and whether a query that may see `count` sees them."""
    index, present = caches.locate(cache, row, jnp.where(keys < count, start + keys, 0))
    return caches.read(cache, "key", (*index, 0), jnp.dtype("float32")), (keys < count) & present


def select_blocks(
    query: jax.Array,  # [B, T, K, Hi]
    key_start: jax.Array,  # [B, T]
    visible: jax.Array,
    position: jax.Array,
    query_block_scales: jax.Array | None = None,
    query_scale: jax.Array | None = None,
    *,
    top_k: int,
    block_size: int,
    local_blocks: int,
    initial_blocks: int,
    sequences: int,  # equal shares of a batch row's keys; no sequence is longer than one
    return_scores: bool,
    **cache: jax.Array,  # one head of keys, as in cache.py
) -> list[jax.Array]:
    """Return the lists [B, T, K, top_k], and any scores."""
    if 0 in (query.size, top_k, *(x.size for x in cache.values())):
        return empty_lists((*query.shape[:3], top_k), return_scores)
    if query.dtype.itemsize == 1:
        query = decode(query, query_block_scales, query_scale)
    longest, heads = caches.row_keys(cache) // sequences, query.shape[2]
    size = at_most(block_size, longest)  # a larger block holds the same keys
    block = _candidates((longest + size - 1) // size, top_k)
    keys = block[:, None] * size + jnp.arange(size, dtype=jnp.int32)

    def select(row: jax.Array, q: jax.Array, *numbers: jax.Array) -> list[jax.Array]:
        start, count, own = numbers
        k, seen = _read_keys(cache, row, keys, start, count)
        products = jnp.einsum("kh,bjh->kbj", q.astype(jnp.float32), k, precision="highest")
        counts = seen & ~jnp.isnan(products)
        scores = jnp.where(counts.any(-1), jnp.where(counts, products, -jnp.inf).max(-1), jnp.nan)
        own //= min(block_size, 2**31 - 1)
        return _choose(scores, seen.any(-1), own, top_k, local_blocks, initial_blocks)

    elements = keys.size * max(heads, query.shape[3])
    results = map_tokens(select, query, key_start, visible, position, elements=elements)
    return results[: 1 + return_scores]


def select_tokens(
    query: jax.Array,  # [B, T, J, D]
    weights: jax.Array,  # float32 [B, T, J]
    key_start: jax.Array,
    visible: jax.Array,
    position: jax.Array,
    query_block_scales: jax.Array | None = None,
    query_scale: jax.Array | None = None,
    *,
    top_k: int,
    local_tokens: int,
    initial_tokens: int,
    sequences: int,  # that share a batch row; with pages, each has an equal share of its keys
    return_scores: bool,
    **cache: jax.Array,
) -> list[jax.Array]:
    """Return the lists [B, T, 1, top_k], and any scores."""
    if 0 in (query.size, top_k, *(x.size for x in cache.values())):
        return empty_lists((*query.shape[:2], 1, top_k), return_scores)
    keys = _candidates(caches.longest(cache, sequences), top_k)
    if query.dtype.itemsize == 1:
        query = decode(query, query_block_scales, query_scale)

    def select(row: jax.Array, q: jax.Array, w: jax.Array, *numbers: jax.Array) -> list[jax.Array]:
        start, count, own = numbers
        k, seen = _read_keys(cache, row, keys, start, count)
        scores = index_scores(q.astype(jnp.float32), k, w)
        return _choose(scores[None], seen, own, top_k, local_tokens, initial_tokens)

    elements = keys.size * (query.shape[2] + query.shape[3])
    results = map_tokens(select, query, weights, key_start, visible, position, elements=elements)
    return results[: 1 + return_scores]
