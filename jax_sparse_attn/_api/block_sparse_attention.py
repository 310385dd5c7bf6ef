"""The public block-sparse attention function."""

import functools
import math
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.debugging import hiding_inner_infs
from .._base.promotion import default_promotion
from .._primitives.block_sparse import BLOCK_SPARSE_ATTENTION, PAGED_ATTENTION
from .cache import Operands, check_cache, check_query
from .packing import Packing
from .pools import with_gradients_of_copies
from .quantized import Quantized
from .scale import check_scale, split_scale
from .sequences import Layout, SequenceOptions, Window, check_layout, check_window, key_ranges
from .view import View

DENSE_BLOCK = 128


class _Options(SequenceOptions, total=False):
    block_size: int
    scale: ArrayLike | None
    sinks: ArrayLike | None
    local_window_size: int | tuple[int, int] | None


@overload
def block_sparse_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized | View,
    value: ArrayLike | Quantized | View,
    block_indices: ArrayLike | None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...


@overload
def block_sparse_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized | View,
    value: ArrayLike | Quantized | View,
    block_indices: ArrayLike | None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def block_sparse_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized | View,
    value: ArrayLike | Quantized | View,
    block_indices: ArrayLike | None,
    *,
    return_residual: bool,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@hiding_inner_infs
def block_sparse_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized | View,
    value: ArrayLike | Quantized | View,
    block_indices: ArrayLike | None,
    *,
    block_size: int = 128,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    page_table: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attend from each query to the blocks of keys in its list.

    Query head n uses key-value head n // (N / K). The B axis may be left out of every argument at
    once. Lists broadcast along a B or K of 1; lengths and positions along a B that is 1 or missing.
    A query with no keys gives output 0 and lse -inf.

    Args:
        query: [B, T, N, H]. It may be float8_e4m3fn or `Quantized`. With keys in fp8 too, prefill
            multiplies them in fp8, where the GPU can.
        key: [B, S, K, H], or with `page_table` [pages, page_size, K, H]. It has the query's type,
            or is float8_e4m3fn or `Quantized`. It may be a `View`.
        value: like `key`.
        block_indices: integers, [B, T, K, top_k]. Blocks count from the start of the sequence. A
            list is a set: order is free, a repeat counts once, and an entry that names no block is
            ignored. Nothing is added to it, not even the query's own block. None means all blocks.
        block_size: keys in a block.
        scale: multiplies the logits; H ** -0.5 by default. It may be traced, and then has a
            gradient.
        is_causal: hide the keys past each query's position.
        local_window_size: (left, right), or one number for both. Hide the keys that lie further
            before or after the query's position.
        query_seq_lengths: [B]; queries past their length have no keys.
        key_value_seq_lengths: [B]; keys past their length are never attended.
        query_positions: [B, T], for both masks. The default aligns the last query with the
            last key, whereas `jax.nn.dot_product_attention` aligns the first ones.
        packing: several sequences in a row; replaces the three arguments before it.
        page_table: [sequences, pages_per_sequence]. Keys on a page whose entry is out of range
            are not attended.
        sinks: [N]; the output is multiplied by sigmoid(lse - sink).
        return_residual: also return the lse, the natural log of the sum of exp(logit).
        implementation: "cuda" for the kernels or an error, "reference" for jnp, or None for the
            kernels where they serve and otherwise jnp, with a warning on a GPU.
        config: see `Config`.

    Returns:
        The output [B, T, N, H] in the query's type, or bfloat16 if that is narrower; with
        `return_residual`, also the float32 lse [B, T, N].
    """
    query = check_query("query", query, "N")
    key, value = (
        check_cache(name, cache, "query", query, page_table is not None)
        for name, cache in (("key", key), ("value", value))
    )
    checks.shape(
        "value", value, "B S K H" if page_table is None else "pages page_size K H", key.shape
    )
    checks.heads("key", key, query)
    indices, block_size = None, checks.static_int("block_size", block_size, minimum=1)
    if block_indices is not None:
        indices = checks.lists("block_indices", block_indices, (*query.shape[:-2], key.shape[-2]))
    is_causal, window = checks.static_bool("is_causal", is_causal), check_window(local_window_size)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, page_table)
    scale, traced_scale = check_scale("scale", scale, query.shape[-1] ** -0.5)
    output, lse = _attend(
        (query, key, value, indices, traced_scale),
        check_layout(Layout(*given), query, key, is_causal or window is not None),
        None if sinks is None else checks.sinks(sinks, query.shape[-2]),
        block_size=DENSE_BLOCK if indices is None else block_size,
        window=window,
        scale=scale,
        is_causal=is_causal,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )
    return (output, lse) if checks.static_bool("return_residual", return_residual) else output


@functools.partial(
    jax.jit,
    static_argnames=("block_size", "window", "scale", "is_causal", "implementation", "config"),
)
@default_promotion()
def _attend(*operands: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
    """Jitted, so that an eager call is one dispatch."""
    return with_gradients_of_copies(lambda given: _reduce(*given, **options), operands)


@default_promotion()
def _reduce(
    operands: tuple[Any, ...],
    layout: Layout,
    sinks: jax.Array | None,
    *,
    is_causal: bool,
    window: Window | None,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """To the internal form."""
    (query, key, value, indices, traced_scale), batched = operands, operands[0].ndim == 4
    query = query if batched else query[None]
    if indices is not None:
        indices = jnp.broadcast_to(indices, (*query.shape[:2], key.shape[-2], indices.shape[-1]))
    ranges, sequences = key_ranges(layout, query.shape, key.shape, is_causal, window)
    arrays = Operands(ranges, block_indices=indices)
    if query.dtype.itemsize > 1:
        arrays["query"], arrays["scale_factor"] = split_scale(query, traced_scale)
    else:
        arrays.add_cache("query", query, False)
        scales = [x for x in (arrays["query_scale"], traced_scale) if x is not None]
        arrays["query_scale"] = jnp.float32(math.prod(scales)) if scales else None
    arrays["sinks"] = None if sinks is None else sinks[None]
    paged = layout.page_table is not None
    for name, cache in (("key", key), ("value", value)):
        arrays.add_cache(name, cache, paged or not batched)
    operation = PAGED_ATTENTION if paged else BLOCK_SPARSE_ATTENTION
    output, lse = operation.on_views(
        arrays.views,
        arrays,
        sequences=sequences,
        window=window and window.keys(is_causal),
        **options,
    )
    return (output, lse) if batched else (output[0], lse[0])
