"""Spot-check a large causal call against the reference, for the self-check and the benchmarks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._attention import block_sparse_attention

SAMPLED_QUERIES = 96
TOLERANCE = 4  # roundings of a row's largest value, in the output's type


def sampled_error(output: jax.Array, *operands: jax.Array, **options: Any) -> float:
    """The worst error of some queries from first to last, in the units of TOLERANCE, or NaN."""
    query, key, value, indices = operands
    batch, queries = query.shape[:2]
    tokens = np.unique(np.linspace(0, queries - 1, SAMPLED_QUERIES).astype(np.int32))
    want = block_sparse_attention(
        query[:, tokens].astype(jnp.float32),
        key.astype(jnp.float32),
        value.astype(jnp.float32),
        indices[:, tokens],
        is_causal=True,
        query_positions=np.tile(tokens + key.shape[1] - queries, (batch, 1)),
        implementation="reference",
        **options,
    )
    error = np.abs(np.asarray(output[:, tokens] - want)).max(-1)  # XLA's max may skip NaN
    rounding = float(jnp.finfo(output.dtype).eps) / 2 * np.abs(np.asarray(want)).max(-1)
    return float((error / np.maximum(rounding, 1e-30)).max())
