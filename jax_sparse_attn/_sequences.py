"""Reduce lengths, positions, packing and the causal mask to two integers for each query."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import _checks
from ._packing import Packing


class Layout(NamedTuple):
    """The caller's description of its sequences, checked, with a batch axis and as int32."""

    query_seq_lengths: jax.Array | None
    key_value_seq_lengths: jax.Array | None
    query_positions: jax.Array | None
    packing: Packing | None


def check_layout(
    given: Layout, batch: tuple[int, ...], queries: int, keys: int, is_causal: bool
) -> Layout:
    """Check the raw arguments. `batch` is (B,), or () if the caller left that axis out."""

    def checked(name: str, value: Any, axes: str, *sizes: int) -> jax.Array | None:
        if value is None:
            return None
        array = _checks.int32s(name, value)
        _checks.shape(name, array, axes, (*batch, *sizes))
        return array if batch else array[None]

    if given.packing is not None:
        return Layout(None, None, None, _check_packing(given, batch, queries))
    unplaced = given.query_seq_lengths is None and given.query_positions is None
    if is_causal and queries == keys > 1 and unplaced and given.key_value_seq_lengths is not None:
        raise ValueError(
            "a causal call with as many queries as keys got key_value_seq_lengths alone, which "
            "would shift the mask of a padded batch; also pass query_seq_lengths or query_positions"
        )
    return Layout(
        checked("query_seq_lengths", given.query_seq_lengths, "B"),
        checked("key_value_seq_lengths", given.key_value_seq_lengths, "B"),
        checked("query_positions", given.query_positions, "B T", queries),
        None,
    )


def _check_packing(given: Layout, batch: tuple[int, ...], queries: int) -> Packing:
    if not isinstance(given.packing, Packing):
        raise TypeError(f"packing must be a Packing or None, got {type(given.packing).__name__}")
    for name, value in given._asdict().items():
        if name != "packing" and value is not None:
            raise ValueError(f"packing replaces {name}, but both were given")

    def checked(leaf: Any) -> jax.Array:
        array = _checks.int32s("packing", leaf)
        if array.shape != (queries,):  # one packing may serve every batch row
            _checks.shape("packing", array, "B T", (*batch, queries))
        return jnp.broadcast_to(array, (*(batch or (1,)), queries))

    return jax.tree.map(checked, given.packing)


def key_ranges(
    layout: Layout, batch: int, queries: int, keys: int, is_causal: bool
) -> tuple[jax.Array, jax.Array]:
    """Return `key_start` and `visible`, both [B, T].

    A query may see `visible` keys of its batch row, from `key_start` on. Whatever the caller's
    numbers were, that range lies inside the row.
    """

    def clamped(lengths: jax.Array | None, size: int) -> jax.Array:
        return (
            jnp.full((1, 1), size, jnp.int32) if lengths is None else lengths.clip(0, size)[:, None]
        )

    if (packing := layout.packing) is not None:
        start = packing._key_start.clip(0, keys)
        length = packing._key_length.clip(0, keys - start)
        position = length - 1 - packing._queries_after.clip(0)
    else:
        start = jnp.zeros((), jnp.int32)
        after = (
            clamped(layout.query_seq_lengths, queries) - 1 - jnp.arange(queries, dtype=jnp.int32)
        )
        length = jnp.where(after < 0, 0, clamped(layout.key_value_seq_lengths, keys))
        position = length - 1 - after if layout.query_positions is None else layout.query_positions
    visible = position.clip(-1, length - 1) + 1 if is_causal else length
    return jnp.broadcast_to(start, (batch, queries)), jnp.broadcast_to(visible, (batch, queries))
