"""Reduce lengths, positions, packing, pages and the causal mask to a few integers a query."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config
from .._primitives.sharding import gathered
from .packing import Packing
from .split_queries import warn_of_split_queries


class SequenceOptions(TypedDict, total=False):
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    query_positions: ArrayLike | None
    packing: Packing | None
    page_table: ArrayLike | None
    implementation: Implementation | None
    config: Config | None


class Layout(NamedTuple):
    """The caller's description of its sequences, checked, as int32 and with a batch axis, or 1."""

    query_seq_lengths: jax.Array | None
    key_value_seq_lengths: jax.Array | None
    query_positions: jax.Array | None
    packing: Packing | None
    page_table: jax.Array | None  # [B * sequences, pages_per_sequence]


class Window(NamedTuple):
    """A query sees this many keys before its position, and after it."""

    left: int
    right: int

    def keys(self, is_causal: bool) -> int:
        return self.left + 1 + (0 if is_causal else self.right)


def check_layout(
    given: Layout, query: Any, key: Any, is_causal: bool, keeps_local: bool = False
) -> Layout:
    """Check the raw arguments. The query lacks B if the caller left that axis out.

    `keeps_local` says that the queries' positions matter even without a causal mask.
    """
    batch, queries, keys = query.shape[:-3], query.shape[-3], key.shape[-3]

    def checked(name: str, value: Any, axes: str, *sizes: int) -> jax.Array | None:
        return None if value is None else checks.by_batch_row(name, value, axes, batch, *sizes)

    if given.packing is not None:
        packing = _check_packing(given, batch, queries)
        positions = checked("query_positions", given.query_positions, "B T", queries)
        return Layout(None, None, positions, packing, check_table(given, batch, key.shape[1]))
    unplaced = given.query_seq_lengths is None and given.query_positions is None
    square = queries == keys > 1 and given.page_table is None
    if is_causal and square and unplaced and given.key_value_seq_lengths is not None:
        raise ValueError(
            "a causal call with as many queries as keys got key_value_seq_lengths alone, which "
            "would shift the mask of a padded batch; also pass query_seq_lengths or query_positions"
        )
    layout = Layout(
        checked("query_seq_lengths", given.query_seq_lengths, "B"),
        checked("key_value_seq_lengths", given.key_value_seq_lengths, "B"),
        checked("query_positions", given.query_positions, "B T", queries),
        None,
        check_table(given, batch, key.shape[1]),
    )
    if (is_causal or keeps_local) and given.query_positions is None and given.page_table is None:
        warn_of_split_queries(query, key, layout.key_value_seq_lengths)
    return layout


def check_window(given: Any) -> Window | None:
    if given is None:
        return None
    sizes = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(sizes) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {given!r}")
    left, right = (checks.static_int("local_window_size", x, minimum=0) for x in sizes)
    return Window(min(left, checks.INT32_MAX), min(right, checks.INT32_MAX))


def check_table(
    given: Layout, batch: tuple[int, ...], page_size: int, name: str = "page_table"
) -> jax.Array | None:
    if given.page_table is None:
        return None
    sequences = 1 if given.packing is None else given.packing._sequences
    if sequences is None:
        raise ValueError(f"{name} needs a packing from offsets, got one from segment ids")
    table, rows = checks.int32s(name, given.page_table), math.prod(batch)
    if not batch and given.packing is None and table.ndim == 1:
        table = table[None]
    checks.shape(name, table, "sequences pages_per_sequence", (rows * sequences, None))
    if (keys := sequences * table.shape[1] * page_size) > checks.INT32_MAX:
        raise ValueError(f"{name} gives a batch row {keys} keys; the limit is {checks.INT32_MAX}")
    return table


def _by_batch_row(table: jax.Array, rows: int, packing: Packing | None) -> jax.Array:
    """A batch row's sequences one after another: [B, entries]."""
    sequences = 1 if packing is None else packing._sequences
    # Splitting an axis and merging two are separate steps, or an Explicit mesh would refuse them.
    table = gathered(gathered(table, 1), 0, rows).reshape(rows, sequences, table.shape[1])
    return lax.collapse(table, 1)


def _check_packing(given: Layout, batch: tuple[int, ...], queries: int) -> Packing:
    if not isinstance(given.packing, Packing):
        raise TypeError(f"packing must be a Packing or None, got {type(given.packing).__name__}")
    for name, value in given._asdict().items():
        if name.endswith("lengths") and value is not None:
            raise ValueError(f"packing replaces {name}, but both were given")

    def checked(leaf: Any) -> jax.Array:
        array = checks.int32s("packing", leaf)
        if array.shape != (queries,):  # one packing may serve every batch row
            checks.shape("packing", array, "B T", (*batch, queries))
        return jnp.broadcast_to(array, (*(batch or (1,)), queries))

    return jax.tree.map(checked, given.packing)


def key_ranges(
    layout: Layout,
    query_shape: tuple[int, ...],
    key_shape: tuple[int, ...],
    is_causal: bool,
    window: Window | None = None,
) -> tuple[dict[str, jax.Array | None], int]:
    """Return the operands about sequences, and how many share a batch row, if known; otherwise 1.

    A query may see `visible` keys of its batch row from `key_start` on, and lies at `position`. All
    three are [B, T]. Whatever the caller's numbers were, that range lies inside the row. With
    pages, a row's keys are those that its table names. A `window` hides the first `hidden` of them.
    """
    (batch, queries), table = query_shape[:2], layout.page_table
    table = None if table is None else _by_batch_row(table, batch, layout.packing)
    sequences = (layout.packing and layout.packing._sequences) or 1
    keys = key_shape[-3] * (1 if table is None else table.shape[1] // sequences)

    def clamped(lengths: jax.Array | None, size: int) -> jax.Array:
        if lengths is None:
            return jnp.full((1, 1), size, jnp.int32)
        return lengths.clip(0, size)[:, None]

    if (packing := layout.packing) is not None:
        start = packing._key_start.clip(0, keys)
        length = packing._key_length.clip(0, keys - start)
        if table is not None and packing._sequence is not None:
            start = packing._sequence.clip(0, sequences - 1) * keys
            length = packing._key_length.clip(0, keys)
        position = length - 1 - packing._queries_after.clip(0)
    else:
        start, token = jnp.zeros((), jnp.int32), jnp.arange(queries, dtype=jnp.int32)
        after = clamped(layout.query_seq_lengths, queries) - 1 - token
        length = jnp.where(after < 0, 0, clamped(layout.key_value_seq_lengths, keys))
        position = length - 1 - after
    position = position if layout.query_positions is None else layout.query_positions
    visible = position.clip(-1, length - 1) + 1 if is_causal else length
    numbers = {"key_start": start, "visible": visible, "position": position}
    if window is not None:
        last = jnp.minimum(position, checks.INT32_MAX - 1 - window.right) + window.right
        visible = jnp.minimum(visible, last + 1)
        hidden = jnp.maximum(position, window.left) - window.left
        numbers["visible"] = jnp.where(hidden < visible, visible, 0)
        numbers["hidden"] = jnp.where(hidden < visible, hidden, 0)
    ranges = {name: jnp.broadcast_to(x, (batch, queries)) for name, x in numbers.items()}
    return {**ranges, "page_table": table}, sequences


def resolve_tokens(
    lists: jax.Array, lengths: jax.Array | None, ranges: Mapping[str, Any]
) -> dict[str, jax.Array]:
    """Turn entries into keys of the batch row, or -1; and give each list's length without its -1s.

    `ranges` are those of `key_ranges`.
    """
    start, visible = (ranges[name][..., None, None] for name in ("key_start", "visible"))
    place = jnp.arange(lists.shape[-1], dtype=jnp.int32)
    counts = (lists >= 0) & (lists < visible)
    if lengths is not None:
        counts &= place < lengths[..., None, None]
    return {
        "token_indices": jnp.where(counts, start + lists, -1),
        "top_k_lengths": jnp.where(counts, place + 1, 0).max((2, 3), initial=0),
    }
