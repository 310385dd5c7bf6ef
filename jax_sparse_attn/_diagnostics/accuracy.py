"""Spot-check a large causal call against the reference, for the self-check and the benchmarks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._api.block_sparse_attention import block_sparse_attention

SAMPLED_QUERIES = 96
TOLERANCE = 4  # roundings of a row's largest value, in the output's type


def sampled_tokens(queries: int) -> np.ndarray:
    return np.unique(np.linspace(0, queries - 1, SAMPLED_QUERIES).astype(np.int32))


def _reference(operands: Sequence[jax.Array], **options: Any) -> tuple[Any, list[jax.Array]]:
    """The reference for the sampled queries alone, and its float32 arguments."""
    query, key, value, indices = operands
    batch, queries = query.shape[:2]
    tokens = sampled_tokens(queries)
    attend = functools.partial(
        block_sparse_attention,
        block_indices=indices[:, tokens],
        is_causal=True,
        query_positions=np.tile(tokens + key.shape[1] - queries, (batch, 1)),
        implementation="reference",
        **options,
    )
    return attend, [x.astype(jnp.float32) for x in (query[:, tokens], key, value)]


def roundings(got: Any, want: Any, axis: int | None = -1) -> float:
    """The worst error, in roundings of the largest value along `axis`; or NaN."""
    error = np.abs(np.asarray(got - want)).max(axis)  # XLA's max may skip NaN
    rounding = float(jnp.finfo(got.dtype).eps) / 2 * np.abs(np.asarray(want)).max(axis)
    return float((error / np.maximum(rounding, 1e-30)).max())


def sampled_error(output: jax.Array, *operands: jax.Array, **options: Any) -> float:
    """The worst error of some queries from first to last, in the units of TOLERANCE, or NaN."""
    attend, floats = _reference(operands, **options)
    return roundings(output[:, sampled_tokens(output.shape[1])], attend(*floats))


def sampled_gradient_error(
    gradients_for: Callable[[jax.Array], Sequence[jax.Array]], *operands: jax.Array, **options: Any
) -> float:
    """The same for the gradients, given a cotangent that is zero outside the sampled queries."""
    attend, floats = _reference(operands, **options)
    query, tokens = operands[0], sampled_tokens(operands[0].shape[1])
    cotangent = jnp.cos(7 * floats[0]).astype(query.dtype)
    want = jax.jit(lambda *xs: jax.vjp(attend, *xs)[1](cotangent.astype(jnp.float32)))(*floats)
    d_query, *d_keys = gradients_for(jnp.zeros_like(query).at[:, tokens].set(cotangent))
    pairs = zip((d_query[:, tokens], *d_keys), want, strict=True)
    return float(np.max([roundings(got, exact, axis=None) for got, exact in pairs]))
