"""Tell the decode tokens of a packed call from its chunks of prefill, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .calls import Arrays

MAX_QUERIES = 8  # of a sequence that decodes


class Routes(NamedTuple):
    """A *run* is neighbouring tokens of one sequence that see keys. Both arrays are [B, T]."""

    decodes: jax.Array  # whether the token's run is short
    lengths: jax.Array  # at a short run's first token; 0 elsewhere

    def for_prefill(self, operands: Arrays) -> Arrays:
        """Decode tokens and padding see no keys, and merge into one span."""
        visible = jnp.where(self.decodes, 0, operands["visible"])
        key_start = jnp.where(visible > 0, operands["key_start"], 0)
        return {"prefill_key_start": key_start, "prefill_visible": visible}


def route(operands: Arrays, longest: int, most: int) -> Routes:
    """The first `most` runs of up to `longest` tokens are short, given the kernels' key ranges."""
    names = jnp.where(operands["visible"] > 0, operands["key_start"], -1)
    shape, names = names.shape, names.ravel()
    padded = jnp.pad(names, longest, constant_values=-1)

    def neighbours(direction: int) -> jax.Array:
        alike, count = names >= 0, jnp.zeros_like(names)
        for distance in range(1, longest + 1):
            alike &= padded[longest + direction * distance :][: len(names)] == names
            count += alike
        return count

    before, after = neighbours(-1), neighbours(1)
    short = (names >= 0) & (before + after < longest)
    if len(names) > most:
        short &= jnp.cumsum(short & (before == 0), dtype=jnp.int32) <= most
    return Routes(
        short.reshape(shape), jnp.where(short & (before == 0), after + 1, 0).reshape(shape)
    )
