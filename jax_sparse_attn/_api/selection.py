"""What `select_blocks` and `select_tokens` share."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base import checks
from .._base.promotion import default_promotion
from .._primitives.operation import Operation
from .cache import Cache, Operands, check_cache
from .sequences import Layout, key_ranges


def check_index_key(given: Any, query: Cache, paged: bool) -> Cache:
    key = check_cache("index_key", given, "index_query", query, paged)
    if key.shape[-2] != 1:
        raise ValueError(f"index_key must have one head, got shape {list(key.shape)}")
    return key


def check_counts(top_k: Any, **forced: Any) -> dict[str, int]:
    given = {"top_k": top_k} | forced
    counts = {name: checks.static_int(name, x, 0, checks.INT32_MAX) for name, x in given.items()}
    if sum(counts[name] for name in forced) > top_k:
        raise ValueError(
            f"{' + '.join(forced)} must be at most top_k, which is {top_k}, "
            f"got {' + '.join(map(str, forced.values()))}"
        )
    return counts


@default_promotion()
def select(
    operation: Operation,
    arrays: tuple[Cache, Cache, jax.Array | None],
    layout: Layout,
    *,
    is_causal: bool,
    **options: Any,
) -> Any:
    """From index queries, index keys and, for tokens, the heads' weights."""
    query, key, weights = jax.lax.stop_gradient(arrays)
    batched, paged = query.ndim == 4, layout.page_table is not None
    shape = query.shape if batched else (1, *query.shape)
    ranges, sequences = key_ranges(layout, shape, key.shape, is_causal)
    operands = Operands(ranges)
    if weights is not None:
        operands["weights"] = (weights if batched else weights[None]).astype(jnp.float32)
    elif not paged:
        sequences = 1  # for blocks, sequences have equal shares of a row's keys
    operands.add_cache("query", query, not batched)
    operands.add_cache("key", key, paged or not batched)
    results = operation.on_views(operands.views, operands, sequences=sequences, **options)
    lists, *scores = (x if batched else x[0] for x in results)
    return (lists, *scores) if scores else lists
