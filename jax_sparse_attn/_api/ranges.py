"""A dense warm-up takes all keys as a series of lists, so that its memory is linear."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..reference.chunks import at_most


class Ranges(NamedTuple):
    """Some lists, and those that follow when each entry is moved on by their length."""

    lists: jax.Array
    number: int = 1

    def reduce(self, function: Callable[[jax.Array], Any], merge: Callable[..., Any]) -> Any:
        """Merge a function's results for each range. Gradients compute the later ones again."""
        if self.number in (0, 1):
            return function(self.lists)
        shifted = jax.checkpoint(lambda i: function(self.lists + i * self.lists.shape[-1]))
        later = 1 + jnp.arange(self.number - 1, dtype=jnp.int32)

        def step(so_far: Any, i: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(merge, so_far, shifted(i)), None

        return lax.scan(step, function(self.lists), later)[0]


def dense_ranges(like: jax.Array, entries: int, size: int) -> Ranges:
    """Up to `size` of all `entries` at a time, in lists whose other axes are `like` [..., 1]."""
    number = (entries + size - 1) // size
    if jax.export.is_symbolic_dim(number):  # a scan must be known not to be empty
        number = jax.core.max_dim(number, 2)
    first = jnp.arange(at_most(size, entries), dtype=jnp.int32)
    return Ranges(jnp.zeros_like(like, jnp.int32) + first, number)


def log_add(a: jax.Array, b: jax.Array) -> jax.Array:
    """logaddexp, whose gradient stays finite where both are -inf."""
    empty = (a == -jnp.inf) & (b == -jnp.inf)
    return jnp.where(empty, -jnp.inf, jnp.logaddexp(jnp.where(empty, 0, a), b))
