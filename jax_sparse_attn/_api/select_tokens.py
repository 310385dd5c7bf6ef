"""The public function that chooses each query's tokens."""

import functools
from typing import Any, Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._primitives.token_indexer import SELECT_TOKENS
from .cache import check_query
from .packing import Packing
from .quantized import Quantized
from .selection import check_counts, check_index_key, select
from .sequences import Layout, SequenceOptions, check_layout
from .view import View


class _Options(SequenceOptions, total=False):
    local_tokens: int
    initial_tokens: int


@overload
def select_tokens(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    index_weights: ArrayLike,
    *,
    top_k: int,
    return_scores: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...


@overload
def select_tokens(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    index_weights: ArrayLike,
    *,
    top_k: int,
    return_scores: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def select_tokens(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    index_weights: ArrayLike,
    *,
    top_k: int,
    return_scores: bool,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def select_tokens(
    index_query: ArrayLike | Quantized,
    index_key: ArrayLike | Quantized | View,
    index_weights: ArrayLike,
    *,
    top_k: int,
    local_tokens: int = 0,
    initial_tokens: int = 0,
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
    """Choose the `top_k` visible keys with the largest `sum_j w[j] * relu(q[j] . k)`, in float32.

    Ties go to the lower key, and a NaN score ranks last. The results have no gradient. Arguments
    that are not described here are as for `block_sparse_attention`.

    Args:
        index_query: [B, T, J, D]. It may be float8_e4m3fn or `Quantized`. If the keys have its
            format, the products do too, where the GPU has such.
        index_key: [B, S, 1, D], or with `page_table` [pages, page_size, 1, D]. It has the query's
            type, unless either is quantized.
        index_weights: floats of either sign, [B, T, J].
        top_k: entries in a list.
        local_tokens: this many keys that end with the query's own are always kept.
        initial_tokens: so are this many from the sequence's start. Both count toward `top_k`.
        return_scores: also return each entry's float32 score: inf if it is forced, and -inf for -1.

    Returns:
        int32 [B, T, 1, top_k], counted from the sequence's start: ascending, and then -1. With
        `return_scores`, a tuple of that and the scores.
    """
    query = check_query("index_query", index_query, "J")
    key = check_index_key(index_key, query, page_table is not None)
    counts = check_counts(top_k, local_tokens=local_tokens, initial_tokens=initial_tokens)
    is_causal = checks.static_bool("is_causal", is_causal)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, page_table)
    return _select(
        (query, key, checks.index_weights(index_weights, query)),
        check_layout(Layout(*given), query, key, is_causal, counts["local_tokens"] > 0),
        **counts,
        is_causal=is_causal,
        return_scores=checks.static_bool("return_scores", return_scores),
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


_select = jax.jit(
    functools.partial(select, SELECT_TOKENS),
    static_argnames=(
        *("top_k", "local_tokens", "initial_tokens", "is_causal"),
        *("return_scores", "implementation", "config"),
    ),
)
