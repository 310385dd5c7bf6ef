"""The public token-sparse attention function."""

import functools
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.debugging import hiding_inner_infs
from .._base.promotion import default_promotion
from .._primitives.token_sparse import TOKEN_SPARSE_ATTENTION
from .scale import check_scale, split_scale


class _Options(TypedDict, total=False):
    value_dim: int
    scale: ArrayLike | None
    top_k_lengths: ArrayLike | None
    sinks: ArrayLike | None
    implementation: Implementation | None
    config: Config | None


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, ...]: ...


@hiding_inner_infs
def token_sparse_attention(
    query: ArrayLike,
    key_value: ArrayLike,
    token_indices: ArrayLike,
    *,
    value_dim: int = 512,
    scale: ArrayLike | None = None,
    top_k_lengths: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Attend from each query to the tokens in its list. The list is the only mask.

    Arguments that are not described here are as for `block_sparse_attention`.

    Args:
        query: [B, T, N, H].
        key_value: [B, S, K, H], of the query's type. A token's value is its first channels.
        token_indices: integers, [B, T, K, top_k]. An entry outside [0, S) is ignored, and a
            repeated token counts each time.
        value_dim: how many channels are the value.
        top_k_lengths: [B, T]; only this many leading entries of a list count.
        return_max_logits: also return the largest scaled logit, which has no gradient.

    Returns:
        The output [B, T, N, value_dim] in the query's type. With either flag, a tuple of that and
        the float32 lse and largest logits [B, T, N] that were asked for, in that order.
    """
    query = checks.queries("query", query)
    key_value = checks.like("key_value", key_value, "query", query)
    *batch, queries, heads, head_dim = query.shape
    checks.shape("key_value", key_value, "B S K H", (*batch, None, None, head_dim))
    checks.heads("key_value", key_value, query)
    indices, lengths = checks.int32s("token_indices", token_indices), None
    checks.shape(
        "token_indices", indices, "B T K top_k", (*batch, queries, key_value.shape[-2], None)
    )
    if top_k_lengths is not None:
        lengths = checks.int32s("top_k_lengths", top_k_lengths)
        checks.shape("top_k_lengths", lengths, "B T", (*batch, queries))
    if checks.static_int("value_dim", value_dim, minimum=1) > head_dim:
        raise ValueError(f"value_dim must be at most H, which is {head_dim}, got {value_dim}")
    flags = {"return_residual": return_residual, "return_max_logits": return_max_logits}
    wanted = [checks.static_bool(name, flag) for name, flag in flags.items()]
    scale, traced_scale = check_scale("scale", scale, head_dim**-0.5)
    output, *others = _attend(
        (query, key_value, indices, lengths),
        None if sinks is None else checks.sinks(sinks, heads),
        traced_scale,
        value_dim=int(value_dim),
        scale=scale,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )
    others = [result for result, flag in zip(others, wanted, strict=True) if flag]
    return (output, *others) if others else output


@functools.partial(jax.jit, static_argnames=("value_dim", "scale", "implementation", "config"))
@default_promotion()
def _attend(
    operands: tuple[Any, ...],
    sinks: jax.Array | None,
    traced_scale: jax.Array | None,
    **options: Any,
) -> list[jax.Array]:
    batched = operands[0].ndim == 4
    query, key_value, indices, lengths = jax.tree.map(lambda x: x if batched else x[None], operands)
    top_k, sinks = indices.shape[-1], None if sinks is None else sinks[None]
    if lengths is None:
        lengths = jnp.full(query.shape[:2], top_k, jnp.int32)
    else:
        lengths = lengths.clip(0, top_k)
    query, scale_factor = split_scale(query, traced_scale)
    arrays = dict(query=query, key_value=key_value, token_indices=indices, top_k_lengths=lengths)
    arrays |= dict(sinks=sinks, scale_factor=scale_factor)
    output, lse, largest = TOKEN_SPARSE_ATTENTION(arrays, **options)
    return [x if batched else x[0] for x in (output, lse, jax.lax.stop_gradient(largest))]
