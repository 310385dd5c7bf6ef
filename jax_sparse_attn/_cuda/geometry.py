"""Where a cache's rows lie in its operand. A row is one token's one head."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..reference.views import Views
from .calls import Arrays
from .runtime.target import Unsupported


class Geometry(NamedTuple):
    """For the axes before H: B, any pages, tokens and heads."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in rows
    rows: int  # in the operand
    first_row: Any = None  # an int or an int32 scalar, for a view

    @property
    def token_rows(self) -> int:
        return max(self.strides[-2], 1)

    @property
    def tokens(self) -> int:
        """In the operand."""
        return self.rows // self.token_rows

    def token_stride(self, axis: int) -> int:
        """Of B, or of the pages."""
        return self.strides[axis] // self.token_rows

    @property
    def pool_pages(self) -> int:
        """From a pool's first page to the next one's. B counts the pools."""
        return self.strides[0] // max(self.strides[1], 1)

    @property
    def pages(self) -> int:
        """In one series over all pools."""
        return (self.shape[0] - 1) * self.pool_pages + self.shape[1]

    def renumber(self, table: jax.Array, pool: jax.Array) -> jax.Array:
        """A page table in that series, from one whose rows count within their `pool` [B, 1]."""
        first = pool * self.pool_pages
        return jnp.where((table >= 0) & (table < self.shape[1]), table + first, -1)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def find_geometry(arrays: Arrays, name: str, views: Views) -> Geometry:
    """Or raise Unsupported."""
    pool = arrays[name].shape[:-1]
    view = next((view for view in views if view.name == name), None)
    if view is None:
        return Geometry(pool, _strides(pool), math.prod(pool))
    places, strides = [own.places(pool) for own in view.kept], _strides(pool)
    *outer, tokens, _ = view.kept
    problems = {
        "has a negative step": any(own.step < 0 for own in view.kept),
        "has a step along its tokens": tokens.step != 1,
        "has its tokens before B or its pages in memory": any(
            own.axis > tokens.axis and pool[own.axis] > 1 for own in outer
        ),
        "lies in a pool of 2**31 rows or more": math.prod(pool) >= 2**31,
    }
    for problem in (problem for problem, found in problems.items() if found):
        raise Unsupported(f"the kernels cannot read a View that {problem}; pass its copy()")
    starts = view.other_indices(arrays) | {own.axis: own.start for own in view.kept}
    return Geometry(
        tuple(map(len, places)),
        tuple(strides[own.axis] * own.step for own in view.kept),
        math.prod(pool),
        sum(strides[axis] * start for axis, start in starts.items()),
    )


def check_alike(key: Geometry, value: Geometry) -> None:
    if key.strides != value.strides:
        raise Unsupported(
            "the kernels take keys and values with the same strides, got rows that lie "
            f"{list(key.strides)} and {list(value.strides)} apart"
        )
