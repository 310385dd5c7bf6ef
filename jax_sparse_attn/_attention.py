"""The public block-sparse attention function."""

import functools
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from . import _checks
from ._checks import Implementation
from ._config import Config, config_or_default
from ._packing import Packing
from ._primitives.block_sparse import BLOCK_SPARSE_ATTENTION
from ._sequences import Layout, check_layout, key_ranges


@overload
def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


def block_sparse_attention(  # type: ignore[misc]
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    *,
    block_size: int = 128,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attend from each query to the blocks of keys in its list.

    Query head n uses key-value head n // (N / K). The B axis may be left out of every argument at
    once. A query with no keys gives output 0 and lse -inf.

    Args:
        query: [B, T, N, H].
        key: [B, S, K, H], of the query's type.
        value: like `key`.
        block_indices: integers, [B, T, K, top_k]. Blocks count from the start of the sequence. A
            list is a set: order is free, a repeat counts once, and an entry that names no block is
            ignored. Nothing is added to it, not even the query's own block.
        block_size: keys in a block.
        scale: multiplies the logits; H ** -0.5 by default.
        is_causal: hide the keys past each query's position.
        query_seq_lengths: [B]; queries past their length have no keys.
        key_value_seq_lengths: [B]; keys past their length are never attended.
        query_positions: [B, T], for the causal mask. The default aligns the last query with the
            last key, whereas `jax.nn.dot_product_attention` aligns the first ones.
        packing: several sequences in a row; replaces the three arguments before it.
        sinks: [N]; the output is multiplied by sigmoid(lse - sink).
        return_residual: also return the lse, the natural log of the sum of exp(logit).
        implementation: "cuda" for the kernels or an error, "reference" for jnp, or None for the
            kernels where they serve and otherwise jnp, with a warning on a GPU.
        config: see `Config`.

    Returns:
        The output [B, T, N, H] in the query's type; with `return_residual`, also the float32 lse
        [B, T, N].
    """
    query, key, value = _check_operands(query, key, value)
    *leading, queries, heads, head_dim = query.shape
    batch, (keys, kv_heads) = tuple(leading), key.shape[-3:-1]
    indices = _checks.int32s("block_indices", block_indices)
    _checks.shape("block_indices", indices, "B T K top_k", (*batch, queries, kv_heads, None))
    is_causal = _checks.static_bool("is_causal", is_causal)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing)
    output, lse = _attend(
        (query, key, value, indices),
        check_layout(Layout(*given), batch, queries, keys, is_causal),
        None if sinks is None else _checks.sinks(sinks, heads),
        block_size=_checks.static_int("block_size", block_size, minimum=1),
        scale=head_dim**-0.5 if scale is None else _checks.static_float("scale", scale),
        is_causal=is_causal,
        implementation=_checks.implementation(implementation),
        config=config_or_default(config),
    )
    return (output, lse) if _checks.static_bool("return_residual", return_residual) else output


def _check_operands(*operands: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    query, key, value = map(_checks.floats, ("query", "key", "value"), operands)
    if query.ndim not in (3, 4) or query.shape[-1] == 0:
        raise ValueError(
            f"query must have shape [B, T, N, H] or [T, N, H] with H > 0, got {list(query.shape)}"
        )
    _checks.shape("key", key, "B S K H", (*query.shape[:-3], None, None, query.shape[-1]))
    _checks.shape("value", value, "B S K H", key.shape)
    for name, array in (("key", key), ("value", value)):
        if array.dtype != query.dtype:
            raise TypeError(f"{name} must have query's type {query.dtype}, got {array.dtype}")
    heads, kv_heads = query.shape[-2], key.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"key's {kv_heads} heads must divide query's {heads} heads")
    return query, key, value


@functools.partial(
    jax.jit, static_argnames=("block_size", "scale", "is_causal", "implementation", "config")
)
def _attend(
    operands: tuple[jax.Array, ...],
    layout: Layout,
    sinks: jax.Array | None,
    *,
    is_causal: bool,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """Reduce the call to the internal form. Jitted, so that an eager call is one dispatch."""
    batched = operands[0].ndim == 4
    query, key, value, indices = (array if batched else array[None] for array in operands)
    key_start, visible = key_ranges(layout, len(query), query.shape[1], key.shape[1], is_causal)
    arrays = dict(query=query, key=key, value=value, block_indices=indices)
    sinks = None if sinks is None else sinks[None]
    output, lse = BLOCK_SPARSE_ATTENTION(
        dict(arrays, key_start=key_start, visible=visible, sinks=sinks), **options
    )
    return (output, lse) if batched else (output[0], lse[0])
