"""The public function that chooses each query's blocks."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.promotion import default_promotion
from .._primitives.indexer import SELECT_BLOCKS
from .cache import Cache, cache_operands, check_cache
from .packing import Packing
from .quantized import Quantized
from .sequences import Layout, check_layout, key_ranges


def select_blocks(
    index_query: ArrayLike,
    index_key: ArrayLike | Quantized,
    *,
    top_k: int,
    block_size: int = 128,
    local_blocks: int = 1,
    initial_blocks: int = 0,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    page_table: ArrayLike | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Choose the `top_k` blocks with the largest dot product over their visible keys.

    A block with no visible key is never returned. NaN products are skipped, and a block with
    nothing else ranks last. Ties go to the lower block. The result has no gradient. Arguments that
    are not described here are as for `block_sparse_attention`.

    Args:
        index_query: [B, T, K, Hi].
        index_key: [B, S, 1, Hi], or with `page_table` [pages, page_size, 1, Hi]. It has the
            query's type, or is fp8.
        top_k: entries in a list.
        local_blocks: this many blocks that end with the query's own are always kept.
        initial_blocks: so are this many from the sequence's start. Both count toward `top_k`.

    Returns:
        int32 [B, T, K, top_k]: ascending, and then -1.
    """
    query = checks.queries("index_query", index_query, "K")
    key = check_cache("index_key", index_key, "index_query", query, page_table is not None)
    if key.shape[-2] != 1:
        raise ValueError(f"index_key must have one head, got shape {list(key.shape)}")
    counts = {"top_k": top_k, "local_blocks": local_blocks, "initial_blocks": initial_blocks}
    counts = {name: checks.static_int(name, x, 0, checks.INT32_MAX) for name, x in counts.items()}
    if local_blocks + initial_blocks > top_k:
        raise ValueError(
            f"local_blocks + initial_blocks must be at most top_k, which is {top_k}, "
            f"got {local_blocks} + {initial_blocks}"
        )
    is_causal = checks.static_bool("is_causal", is_causal)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, page_table)
    return _select(
        query,
        key,
        check_layout(Layout(*given), query.shape, key.shape, is_causal),
        **counts,
        block_size=checks.static_int("block_size", block_size, minimum=1),
        is_causal=is_causal,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


@functools.partial(
    jax.jit,
    static_argnames=(
        *("top_k", "local_blocks", "initial_blocks", "block_size", "is_causal"),
        *("implementation", "config"),
    ),
)
@default_promotion()
def _select(
    query: jax.Array, key: Cache, layout: Layout, *, is_causal: bool, **options: Any
) -> jax.Array:
    batched, paged = query.ndim == 4, layout.page_table is not None
    query, key = jax.lax.stop_gradient((query if batched else query[None], key))
    ranges, sequences = key_ranges(layout, query.shape, key.shape, is_causal)
    operands = {"query": query, **cache_operands("key", key, paged or not batched), **ranges}
    [indices] = SELECT_BLOCKS(operands, sequences=sequences if paged else 1, **options)
    return indices if batched else indices[0]
