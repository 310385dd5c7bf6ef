"""Greedy generation with continuous batching over a paged cache.

Each step packs decode tokens and chunks of prompts into a fixed number of tokens. Offsets and
tables are run-time values, so it compiles once.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_sparse_attn as jsa
from model import Model, Paging, Pools


@dataclasses.dataclass
class Request:
    number: int
    tokens: list[int]  # the prompt, and what has been generated
    length: int  # at which it ends
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


@functools.partial(jax.jit, static_argnames="graph", donate_argnames="cache")
def extend(
    graph: Any,
    state: Any,
    cache: list[Pools],
    table: jax.Array,
    offsets: jax.Array,
    rows: jax.Array,
) -> tuple[jax.Array, list[Pools]]:
    """Append the tokens to the cache, in place, and return each sequence's last logits."""
    tokens, positions, pages = rows[:, None]
    packing = jsa.Packing.from_offsets(offsets[0], offsets[1], num_queries=tokens.shape[1])
    paging = Paging(table, packing, positions, pages)
    logits, reports = nnx.merge(graph, state)(tokens, cache=cache, paging=paging)
    return logits[0, offsets[0, 1:] - 1], [report.pools for report in reports]


def pack(running: list[Request], shape: tuple[int, int], budget: int, page_size: int) -> Any:
    """A step's table, its offsets, and each token with its position and page, the oldest first."""
    table, sizes = np.full(shape, -1, np.int32), np.zeros((2, shape[0] + 1), np.int32)
    rows, used = np.zeros((3, budget), np.int32), 0
    rows[2] = -1
    for row, request in enumerate(running):
        table[row, : len(request.pages)] = request.pages
        new = request.tokens[request.cached :][: budget - used]
        positions = request.cached + np.arange(len(new))
        rows[:, used : used + len(new)] = new, positions, table[row, positions // page_size]
        request.cached, used = request.cached + len(new), used + len(new)
        sizes[:, row + 1] = len(new), request.cached
    return table, sizes.cumsum(1, np.int32), rows


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    steps: int,
    sequences: int = 8,
    budget: int = 256,
    page_size: int = 16,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a prompt's number and the logits of its next token, `steps` times for each prompt.

    At most `sequences` run at once, and a step takes at most `budget` tokens.
    """
    waiting = collections.deque(Request(i, list(x), len(x) + steps) for i, x in enumerate(prompts))
    shape = sequences, -(-max(request.length for request in waiting) // page_size)
    free, (graph, state) = list(range(shape[0] * shape[1])), nnx.split(model)
    cache = [
        tuple(jnp.zeros((len(free), page_size, *x), model.sizes.dtype) for x in layer.cached_rows)
        for layer in model.layers
    ]
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < sequences:
            running.append(request := waiting.popleft())
            request.pages = [free.pop() for _ in range(0, request.length, page_size)]
        logits, cache = extend(graph, state, cache, *pack(running, shape, budget, page_size))
        for request, own in zip(list(running), np.asarray(logits), strict=False):
            if request.cached == len(request.tokens):
                request.tokens.append(int(own.argmax()))
                yield request.number, own
            if len(request.tokens) == request.length:
                running.remove(request)
                free += request.pages
