"""Greedy generation over a paged cache. Lengths are run-time values, so a step compiles once."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from model import Model, Paging, Pools


def empty_cache(model: Model, pages: int, page_size: int) -> list[Pools]:
    return [
        tuple(jnp.zeros((pages, page_size, *row), model.sizes.dtype) for row in layer.cached_rows)
        for layer in model.layers
    ]


@functools.partial(jax.jit, static_argnames="graph", donate_argnames="cache")
def extend(
    graph: Any, state: Any, cache: list[Pools], paging: Paging, tokens: jax.Array
) -> tuple[jax.Array, list[Pools]]:
    """Append tokens to the cache, in place, and return the last one's logits."""
    logits, reports = nnx.merge(graph, state)(tokens, cache=cache, paging=paging)
    return logits[:, -1], [report.pools for report in reports]


def generate(
    model: Model, prompts: jax.Array, steps: int, page_size: int = 16
) -> Iterator[jax.Array]:
    """Yield the logits [B, vocabulary] of each new token."""
    (batch, length), (graph, state) = prompts.shape, nnx.split(model)
    pages = batch * -(-(length + steps) // page_size)
    cache, tokens = empty_cache(model, pages, page_size), prompts
    table = jax.random.permutation(jax.random.key(0), pages).reshape(batch, -1)  # any order will do
    for step in range(steps):
        paging = Paging(table, jnp.full(batch, length + step))
        logits, cache = extend(graph, state, cache, paging, tokens)
        tokens = logits.argmax(-1)[:, None]
        yield logits
