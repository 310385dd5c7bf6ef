"""The public function that chooses each query's blocks."""

import functools
from typing import Any, Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._primitives.indexer import SELECT_BLOCKS
from .cache import check_query
from .packing import Packing
from .quantized import Quantized
from .selection import check_counts, check_index_key, select
from .sequences import Layout, SequenceOptions, check_layout
from .view import View


class _Options(SequenceOptions, total=False):
    block_size: int
    local_blocks: int
    initial_blocks: int


@overload
def select_blocks(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    *,
    top_k: int,
    return_scores: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...


@overload
def select_blocks(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    *,
    top_k: int,
    return_scores: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def select_blocks(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    *,
    top_k: int,
    return_scores: bool,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def select_blocks(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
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
    return_scores: bool = False,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Choose the `top_k` blocks with the largest dot product over their visible keys.

    A block with no visible key is never returned. NaN products are skipped, and a block with
    nothing else ranks last. Ties go to the lower block. The result has no gradient. Arguments that
    are not described here are as for `block_sparse_attention`.

    Args:
        index_query: [B, T, K, Hi]. It may be float8_e4m3fn or `Quantized`. If the keys have its
            format, the products do too, where the GPU has such.
        index_key: [B, S, 1, Hi], or with `page_table` [pages, page_size, 1, Hi]. It has the
            query's type, unless either is quantized.
        top_k: entries in a list.
        local_blocks: this many blocks that end with the query's own are always kept.
        initial_blocks: so are this many from the sequence's start. Both count toward `top_k`.
        return_scores: also return each entry's float32 score: inf if it is forced, and -inf for -1.

    Returns:
        int32 [B, T, K, top_k]: ascending, and then -1. With `return_scores`, a tuple of that and
        the scores.
    """
    query = check_query("index_query", index_query, "K")
    key = check_index_key(index_key, query, page_table is not None)
    counts = check_counts(top_k, local_blocks=local_blocks, initial_blocks=initial_blocks)
    is_causal = checks.static_bool("is_causal", is_causal)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, page_table)
    return _select(
        (query, key, None),
        check_layout(Layout(*given), query, key, is_causal, counts["local_blocks"] > 0),
        **counts,
        block_size=checks.static_int("block_size", block_size, minimum=1),
        is_causal=is_causal,
        return_scores=checks.static_bool("return_scores", return_scores),
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


_select = jax.jit(
    functools.partial(select, SELECT_BLOCKS),
    static_argnames=(
        *("top_k", "local_blocks", "initial_blocks", "block_size", "is_causal"),
        *("return_scores", "implementation", "config"),
    ),
)
