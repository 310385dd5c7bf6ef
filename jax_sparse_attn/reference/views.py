"""A cache that is a strided part of a larger pool."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import lax

from .cache import PARTS

STRIDED_PARTS = PARTS[:2]  # those that have the cache's leading axes


class Kept(NamedTuple):
    """An axis of the pool that the cache has too."""

    axis: int
    start: int = 0
    step: int = 1
    size: int | None = None  # None for all of it, whatever share a device has

    def places(self, shape: tuple[int, ...]) -> range:
        size = shape[self.axis] if self.size is None else self.size
        return range(self.start, self.start + self.step * size, self.step)


class Strided(NamedTuple):
    """Where the cache `name` lies in the operand of that name."""

    name: str
    kept: tuple[Kept, ...]  # the cache's axes before H, from B on
    place: int | None  # along the pool's other axes, flattened; None if the operand "name_index"
    joins_pages: bool = False  # whether the reference takes pages and their keys as one axis

    def other_indices(self, arrays: Mapping[str, Any]) -> dict[int, Any]:
        """By axis."""
        shape, kept = arrays[self.name].shape, [own.axis for own in self.kept]
        others = [axis for axis in range(len(shape) - 1) if axis not in kept]
        index = arrays[f"{self.name}_index"] if self.place is None else self.place
        sizes = [shape[axis] for axis in others]
        return {
            axis: index // math.prod(sizes[i + 1 :]) % sizes[i] for i, axis in enumerate(others)
        }


Views = tuple[Strided, ...]


def as_slice(places: range) -> slice:
    return slice(places.start, None if places.stop < 0 else places.stop, places.step)


def copy_out(arrays: Mapping[str, jax.Array], views: Views) -> dict[str, jax.Array]:
    """The operands of the same call without views."""
    plain = dict(arrays)
    for view in views:
        plain.pop(f"{view.name}_index", None)
        in_memory = sorted(own.axis for own in view.kept)
        for name in {view.name + part for part in STRIDED_PARTS} & arrays.keys():
            pool = arrays[name]
            index = {own.axis: as_slice(own.places(pool.shape)) for own in view.kept}
            index |= view.other_indices(arrays)
            part = pool[tuple(index[axis] for axis in range(pool.ndim - 1))]
            part = part.transpose(*(in_memory.index(own.axis) for own in view.kept), -1)
            plain[name] = lax.collapse(part, 1, 3) if view.joins_pages else part
    return plain
