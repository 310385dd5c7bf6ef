"""Every reference is written for one token, and mapped over chunks of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

CHUNK_ELEMENTS = 2**25  # bounds memory whatever the length
SYMBOLIC_CHUNK = 32  # tokens, where sizes are not known until an exported function is called


def at_most(limit: int, size: int) -> int:
    """The smaller one; or `limit` if `size` is symbolic, so use it only where that serves too."""
    return limit if jax.export.is_symbolic_dim(size) else min(limit, size)


def map_tokens(function: Callable[..., Any], *arrays: jax.Array, elements: int) -> Any:
    """Call `function(batch row, *slices)` for each token of some arrays [B, T, ...].

    `elements` is the size of what one call holds. Gradients recompute it.
    """
    batch, queries = arrays[0].shape[:2]
    rows, tokens = lax.broadcasted_iota(jnp.int32, (batch, queries), 0), batch * queries
    inputs = tuple(x.reshape(tokens, *x.shape[2:]) for x in (rows, *arrays))
    symbolic = jax.export.is_symbolic_dim
    chunk = SYMBOLIC_CHUNK if symbolic(elements) else max(1, CHUNK_ELEMENTS // elements)
    call = jax.checkpoint(lambda token: function(*token))
    if symbolic(tokens):
        results = _map_padded(call, inputs, min(chunk, SYMBOLIC_CHUNK))
    else:
        results = lax.map(call, inputs, batch_size=min(tokens, chunk))
    return jax.tree.map(lambda x: x.reshape(batch, queries, *x.shape[1:]), results)


def _map_padded(function: Callable[[Any], Any], inputs: Sequence[jax.Array], chunk: int) -> Any:
    """Like `lax.map`, which cannot split a symbolic length. The last token pads the last chunk."""
    tokens = inputs[0].shape[0]
    chunks = (tokens + chunk - 1) // chunk
    order = jnp.arange(chunks * chunk).reshape(chunks, chunk).clip(max=tokens - 1)
    results = lax.map(jax.vmap(function), tuple(x[order] for x in inputs))
    return jax.tree.map(lambda x: x[divmod(jnp.arange(tokens), chunk)], results)
