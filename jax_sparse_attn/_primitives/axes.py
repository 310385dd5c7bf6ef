"""What the axes of an operation's arrays mean, and folding mapped axes into the batch.

An array's axes are described by one letter each: "b" for the batch, "t" for queries, "h" for heads
and "." for any other. Trailing dots may be left out. Before those come the *mapped* axes that
`vmap` has added, equally many in all arrays. Along a mapped axis or the batch, an array of size 1
is shared by all. An array with no letters is a scalar, which a kernel takes once for a whole batch.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]
Axes = Mapping[str, str]


def labelled(letters: str, mapped: int, shape: tuple[int, ...]) -> list[tuple[int | str, int]]:
    """Each axis's label and size. A mapped axis goes by its number, any other by its letter."""
    labels: list[int | str] = [*range(mapped), *letters.ljust(len(shape), ".")]
    return list(zip(labels, shape, strict=False))


def mapped_shape(arrays: Mapping[str, Any], mapped: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(array.shape[:mapped] for array in arrays.values()))


def _split_first_axis(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Those that differ along it, and without it, those that are shared."""
    [size] = mapped_shape(arrays, 1)
    shared = {name: array[0] for name, array in arrays.items() if len(array) != size}
    return {name: array for name, array in arrays.items() if name not in shared}, shared


def map_examples(function: Callable[[Arrays], Arrays], mapped: int, arrays: Arrays) -> Arrays:
    """Apply a function of one example over the mapped axes."""
    if not mapped:
        return function(arrays)
    own, shared = _split_first_axis(arrays)
    inner = functools.partial(map_examples, function, mapped - 1)
    return jax.vmap(lambda own: inner(own | shared))(own)


def run_folded(
    function: Callable[[Arrays], Arrays],
    axes: Axes,
    keys: Collection[str],
    mapped: int,
    arrays: Arrays,
) -> Arrays:
    """Apply a function of one batch over the mapped axes: at once, unless a scalar is mapped."""
    scalars = {name: array for name, array in arrays.items() if not axes[name]}
    if any(array.size != 1 for array in scalars.values()):
        own, shared = _split_first_axis(arrays)
        return jax.lax.map(
            lambda own: run_folded(function, axes, keys, mapped - 1, own | shared), own
        )
    folding = Folding({name: x for name, x in arrays.items() if name not in scalars}, axes, mapped)
    results = function(folding.fold(keys) | {name: x.reshape(()) for name, x in scalars.items()})
    return {name: folding.unfold(name, result) for name, result in results.items()}


class Folding:
    """Merges the mapped axes into the batch, as its major part, and takes them out again."""

    def __init__(self, arrays: Arrays, axes: Axes, mapped: int) -> None:
        self._arrays, self._axes, self._mapped = arrays, axes, mapped
        self._examples = self._shape(arrays)

    def _batch_axis(self, name: str) -> int:
        return self._axes[name].index("b")

    def _batch_first(self, name: str) -> jax.Array:
        return jnp.moveaxis(self._arrays[name], self._mapped + self._batch_axis(name), self._mapped)

    def _shape(self, names: Collection[str]) -> tuple[int, ...]:
        return mapped_shape({name: self._batch_first(name) for name in names}, self._mapped + 1)

    def _fold(self, name: str, examples: tuple[int, ...]) -> jax.Array:
        if not self._mapped and self._shape([name]) == examples:
            return self._arrays[name]
        array = self._batch_first(name)
        rest = array.shape[len(examples) :]
        array = jnp.broadcast_to(array, examples + rest).reshape(math.prod(examples), *rest)
        return jnp.moveaxis(array, 0, self._batch_axis(name))

    def fold(self, keys: Collection[str]) -> Arrays:
        """The `keys` are not copied: the added "key_row" says which of their rows each row uses.

        Those of a second cache have names that start with "extra_", and an "extra_key_row".
        """
        folded = {n: self._fold(n, self._examples) for n in self._arrays if n not in keys}
        extra = [name for name in self._arrays if name in keys and name.startswith("extra_")]
        main = [name for name in self._arrays if name in keys and name not in extra]
        folded |= self._fold_keys(main, "key_row")
        return folded | (self._fold_keys(extra, "extra_key_row") if extra else {})

    def _fold_keys(self, names: Collection[str], row_name: str) -> Arrays:
        rows = self._shape(names) if names else self._examples
        key_row = jnp.arange(math.prod(rows), dtype=jnp.int32).reshape(rows)
        folded = {name: self._fold(name, rows) for name in names}
        return folded | {row_name: jnp.broadcast_to(key_row, self._examples).reshape(-1)}

    def unfold(self, name: str, array: jax.Array) -> jax.Array:
        """A result; or an operand's gradient, which is summed if the batch shares the operand."""
        axis = self._batch_axis(name)
        array = jnp.moveaxis(array, axis, 0)
        array = array.reshape(self._examples + array.shape[1:])
        if name in self._arrays and self._batch_first(name).shape[self._mapped] == 1:
            array = array.sum(self._mapped, keepdims=True, dtype=array.dtype)
        return jnp.moveaxis(array, self._mapped, self._mapped + axis)
