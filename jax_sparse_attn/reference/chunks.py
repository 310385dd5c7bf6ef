"""Every reference is written for one token, and mapped over chunks of tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

CHUNK_ELEMENTS = 2**25  # bounds memory whatever the length


def map_tokens(function: Callable[..., Any], *arrays: jax.Array, elements: int) -> Any:
    """Call `function(batch row, *slices)` for each token of some arrays [B, T, ...].

    `elements` is the size of what one call holds. Gradients recompute it.
    """
    batch, queries = arrays[0].shape[:2]
    rows = lax.broadcasted_iota(jnp.int32, (batch, queries), 0)
    results = lax.map(
        jax.checkpoint(lambda token: function(*token)),
        tuple(x.reshape(batch * queries, *x.shape[2:]) for x in (rows, *arrays)),
        batch_size=min(batch * queries, max(1, CHUNK_ELEMENTS // elements)),
    )
    return jax.tree.map(lambda x: x.reshape(batch, queries, *x.shape[1:]), results)
