"""The public token-sparse attention function."""

import functools
from typing import Any, Literal, NamedTuple, Unpack, cast, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.debugging import hiding_inner_infs
from .._base.promotion import default_promotion
from .._primitives.token_sparse import TOKEN_SPARSE_ATTENTION
from .cache import Cache, Operands, check_cache
from .packing import Packing
from .pools import with_gradients_of_copies
from .quantized import Quantized
from .scale import check_scale, split_scale
from .sequences import Layout, SequenceOptions, check_layout, check_table, key_ranges
from .view import View


class _Options(SequenceOptions, total=False):
    value_dim: int
    scale: ArrayLike | None
    top_k_lengths: ArrayLike | None
    sinks: ArrayLike | None
    value: ArrayLike | Quantized | View | None
    extra_key_value: ArrayLike | Quantized | View | None
    extra_token_indices: ArrayLike | None
    extra_page_table: ArrayLike | None


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, ...]: ...


@hiding_inner_infs
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike | Quantized | View,
    token_indices: ArrayLike,
    *,
    value_dim: int = 512,
    scale: ArrayLike | None = None,
    top_k_lengths: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    page_table: ArrayLike | None = None,
    value: ArrayLike | Quantized | View | None = None,
    extra_key_value: ArrayLike | Quantized | View | None = None,
    extra_token_indices: ArrayLike | None = None,
    extra_page_table: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Attend from each query to the tokens in its list that it may see.

    Arguments that are not described here are as for `block_sparse_attention`.

    Args:
        query: [B, T, N, H].
        key_value: [B, S, K, H], or with `page_table` [pages, page_size, K, H]. It has the query's
            type, or is float8_e4m3fn or `Quantized`, and its values are then rounded to that type.
        token_indices: integers, [B, T, K, top_k], or [B, T, 1, top_k] for all heads. Tokens count
            from the start of the sequence. An entry that names no visible token is ignored, and a
            repeated token counts each time.
        value_dim: a token's value is this many of its first channels.
        top_k_lengths: [B, T]; only this many leading entries of `token_indices` count.
        value: like `key_value`, with a head size of its own. It replaces `value_dim`.
        extra_key_value: a second cache in the same softmax, with its own format and size.
        extra_token_indices: its lists, which are its only mask. They count from the start of the
            batch row, or of the sequence's row in `extra_page_table`.
        extra_page_table: its `page_table`.
        return_max_logits: also return the largest scaled logit, which has no gradient.

    Returns:
        The output [B, T, N, value_dim] in the query's type. With either flag, a tuple of that and
        the float32 lse and largest logits [B, T, N] that were asked for, in that order.
    """
    query = checks.queries("query", query)
    *batch, queries, heads, head_dim = query.shape
    is_causal = checks.static_bool("is_causal", is_causal)
    sequences: Any = (
        query_seq_lengths,
        key_value_seq_lengths,
        query_positions,
        packing,
        page_table,
    )
    main, given = _check_listed("", key_value, token_indices, page_table, query), Layout(*sequences)
    layout, extra = check_layout(given, query, main.cache, is_causal), None
    if any(x is not None for x in (extra_key_value, extra_token_indices, extra_page_table)):
        if extra_key_value is None or extra_token_indices is None:
            raise ValueError("a second cache needs both extra_key_value and extra_token_indices")
        if value is not None:
            raise ValueError("value cannot be given with extra_key_value, which has no values")
        extra = _check_listed(
            "extra_", extra_key_value, extra_token_indices, extra_page_table, query
        )
        if (found := extra.cache.shape[-2]) != (kv_heads := main.cache.shape[-2]):
            raise ValueError(f"extra_key_value must have key_value's {kv_heads} heads, got {found}")
        given = given._replace(page_table=cast(Any, extra_page_table))
        table = check_table(given, tuple(batch), extra.cache.shape[1], "extra_page_table")
        extra = extra._replace(table=table)
    values = lengths = None
    if value is not None:
        values = check_cache("value", value, "query", query, page_table is not None, any_size=True)
        axes = "B S K Hv" if page_table is None else "pages page_size K Hv"
        checks.shape("value", values, axes, (*main.cache.shape[:-1], None))
        value_dim = checks.static_int("value's head size", values.shape[-1], minimum=1)
    elif checks.static_int("value_dim", value_dim, minimum=1) > head_dim:
        raise ValueError(f"value_dim must be at most H, which is {head_dim}, got {value_dim}")
    if top_k_lengths is not None:
        lengths = checks.by_batch_row("top_k_lengths", top_k_lengths, "B T", batch, queries)
    flags = {"return_residual": return_residual, "return_max_logits": return_max_logits}
    wanted = [checks.static_bool(name, flag) for name, flag in flags.items()]
    scale, traced_scale = check_scale("scale", scale, head_dim**-0.5)
    output, *others = _attend(
        (query, lengths, traced_scale, None if sinks is None else checks.sinks(sinks, heads)),
        (main._replace(table=layout.page_table, values=values), extra),
        layout,
        value_dim=int(value_dim),
        scale=scale,
        is_causal=is_causal,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )
    others = [result for result, flag in zip(others, wanted, strict=True) if flag]
    return (output, *others) if others else output


class _Listed(NamedTuple):
    cache: Cache
    lists: jax.Array
    table: jax.Array | None = None
    values: Cache | None = None

    @property
    def page_size(self) -> int:
        return 1 if self.table is None else self.cache.shape[1]

    def add_to(self, operands: Operands, prefix: str, batch: int, batched: bool) -> None:
        """A pool's pages become the keys of one batch row."""
        lists, paged = self.lists, self.table is not None
        operands[f"{prefix}token_indices"] = jnp.broadcast_to(lists, (batch, *lists.shape[-3:]))
        for name, cache in ((f"{prefix}key_value", self.cache), ("value", self.values)):
            if cache is not None:
                operands.add_cache(name, cache, paged or not batched, joins_pages=paged)


def _check_listed(prefix: str, cache: Any, lists: Any, table: Any, query: jax.Array) -> _Listed:
    cache = check_cache(f"{prefix}key_value", cache, "query", query, table is not None)
    checks.heads(f"{prefix}key_value", cache, query)
    slots = (*query.shape[:-2], cache.shape[-2])
    return _Listed(cache, checks.lists(f"{prefix}token_indices", lists, slots))


@functools.partial(
    jax.jit, static_argnames=("value_dim", "scale", "is_causal", "implementation", "config")
)
@default_promotion()
def _attend(*operands: Any, **options: Any) -> list[jax.Array]:
    return with_gradients_of_copies(lambda given: _reduce(*given, **options), operands)


@default_promotion()
def _reduce(
    operands: tuple[Any, ...],
    caches: tuple[_Listed, _Listed | None],
    layout: Layout,
    *,
    is_causal: bool,
    **options: Any,
) -> list[jax.Array]:
    (query, lengths, traced_scale, sinks), (main, extra) = operands, caches
    batched = query.ndim == 4
    query, scale_factor = split_scale(query if batched else query[None], traced_scale)
    rows = query.shape[:2]
    ranges, sequences = key_ranges(layout, query.shape, main.cache.shape, is_causal)
    arrays = Operands(ranges, query=query, scale_factor=scale_factor)
    main.add_to(arrays, "", rows[0], batched)
    arrays["top_k_lengths"] = None if lengths is None else jnp.broadcast_to(lengths.clip(0), rows)
    arrays["sinks"] = None if sinks is None else sinks[None]
    if extra is not None:
        extra.add_to(arrays, "extra_", rows[0], batched)
    if extra is not None and extra.table is not None:
        own = layout._replace(page_table=extra.table)
        ranges, _ = key_ranges(own, query.shape, extra.cache.shape, False)
        arrays |= {f"extra_{name}": ranges[name] for name in ("page_table", "key_start")}
    page_sizes = main.page_size, 1 if extra is None else extra.page_size
    output, lse, largest = TOKEN_SPARSE_ATTENTION.on_views(
        arrays.views, arrays, page_sizes=page_sizes, sequences=sequences, **options
    )
    return [x if batched else x[0] for x in (output, lse, lax.stop_gradient(largest))]
