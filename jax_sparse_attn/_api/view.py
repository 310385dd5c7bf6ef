"""A strided part of a pool, which the kernels read in place."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.pytree import pytree
from ..reference.formats import FORMATS
from ..reference.views import as_slice
from .quantized import Quantized

_CUT_FORMATS = ("fp8", "mxfp8", "nvfp4")  # the others have scales or a layout for the whole row


@pytree
@dataclasses.dataclass(frozen=True)
class View:
    """A pytree that stands for a strided part of an array or of a `Quantized`, without a copy.

    `View(pool)` is all of it. Integers, traced scalars, slices with static bounds and `...` select
    a part, and `transpose` and `swapaxes` reorder its axes. Channels must stay last and contiguous.
    A traced index is clamped, as in JAX. It goes wherever keys, values or index keys go.
    """

    pool: Any
    # For each of the pool's axes: its traced index or None, and its range's start, stop and step.
    _traced: tuple[jax.Array | None, ...] | None = None
    _bounds: tuple[tuple[int, int, int], ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    _axes: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def _parts(self) -> tuple[list[Any], list[range], list[int]]:
        """The traced indices, the ranges, and the pool's axes that the view has, in its order."""
        if not isinstance(self.pool, jax.Array | np.ndarray | jax.ShapeDtypeStruct | Quantized):
            raise TypeError(f"a View takes an array or a Quantized, got {type(self.pool).__name__}")
        if self._traced is None or self._bounds is None or self._axes is None:
            shape = self.pool.shape
            return [None] * len(shape), [range(n) for n in shape], list(range(len(shape)))
        return list(self._traced), [range(*x) for x in self._bounds], list(self._axes)

    def _with(self, traced: list[Any], ranges: list[range], axes: list[int]) -> "View":
        if axes[-1:] != [len(ranges) - 1] or (ranges[-1].step != 1 and len(ranges[-1]) > 1):
            raise IndexError("a View's channels must stay last and contiguous")
        if isinstance(self.pool, Quantized) and len(ranges[-1]) != self.pool.shape[-1]:
            format = FORMATS[self.pool.format]
            if format.name not in _CUT_FORMATS:
                raise IndexError(f"a View of {format.name} must leave its channels whole")
            if (ranges[-1].start | len(ranges[-1])) % (multiple := format.channel_multiple):
                raise IndexError(
                    f"a View of {format.name} must cut channels at multiples of {multiple}"
                )
        steps = [x.step if len(x) > 1 else 1 for x in ranges]
        starts = [x.start if x else 0 for x in ranges]
        bounds = (
            (a, a + step * len(x), step) for a, step, x in zip(starts, steps, ranges, strict=True)
        )
        return View(self.pool, tuple(traced), tuple(bounds), tuple(axes))

    @property
    def shape(self) -> tuple[int, ...]:
        _, ranges, axes = self._parts()
        return tuple(len(ranges[axis]) for axis in axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.pool.dtype

    def __getitem__(self, index: Any) -> "View":
        (traced, ranges, axes), items = (
            self._parts(),
            index if isinstance(index, tuple) else (index,),
        )
        dots = [i for i, item in enumerate(items) if item is ...]
        if len(dots) > 1 or len(items) - len(dots) > len(axes):
            raise IndexError(f"too many indices for a View of shape {list(self.shape)}")
        at, rest = dots[0] if dots else len(items), len(axes) + len(dots) - len(items)
        items = (*items[:at], *[slice(None)] * rest, *items[at + 1 :])
        for axis, item in zip(tuple(axes), items, strict=True):
            if isinstance(item, slice):
                ranges[axis] = ranges[axis][_static(item)]
            else:
                traced[axis], ranges[axis] = _pick(ranges[axis], item)
                axes.remove(axis)
        return self._with(traced, ranges, axes)

    __iter__ = None  # or Python would iterate by index

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a View stands only for keys, values or index keys; pass its copy()")

    def transpose(self, *axes: int | Sequence[int]) -> "View":
        traced, ranges, own = self._parts()
        order = [normalize_axis_index(int(axis), len(own)) for axis in np.ravel(axes)]
        if sorted(order) != list(range(len(own))):
            raise ValueError(f"axes must be a permutation of {len(own)} axes, got {order}")
        return self._with(traced, ranges, [own[axis] for axis in order])

    def swapaxes(self, first: int, second: int) -> "View":
        order = list(range(self.ndim))
        i, j = (normalize_axis_index(axis, self.ndim) for axis in (first, second))
        order[i], order[j] = j, i
        return self.transpose(order)

    def copy(self) -> Any:
        """The array or the `Quantized` that it stands for."""
        traced, ranges, axes = self._parts()
        index = [
            as_slice(places) if axis in axes else places.start if own is None else own
            for axis, (own, places) in enumerate(zip(traced[:-1], ranges[:-1], strict=True))
        ]

        def part(leaf: Any) -> Any:
            if not leaf.ndim:  # a tensor scale
                return leaf
            bounds = ranges[-1].start, ranges[-1].stop
            start, stop = (x * leaf.shape[-1] // max(self.pool.shape[-1], 1) for x in bounds)
            taken = jnp.asarray(leaf)[(*index, slice(start, stop))]
            return taken.transpose([sorted(axes).index(axis) for axis in axes])

        return jax.tree.map(part, self.pool)


def _static(item: slice) -> slice:
    bounds = item.start, item.stop, item.step
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        raise IndexError("a View's slices must be static; only single indices may be traced")
    return slice(*(None if bound is None else operator.index(bound) for bound in bounds))


def _pick(places: range, item: Any) -> tuple[jax.Array | None, range]:
    """One of them: as a traced index, or else as a range of one."""
    dtype = np.asarray(item).dtype if not isinstance(item, jax.Array) else item.dtype
    if not jnp.issubdtype(dtype, jnp.integer) or np.ndim(item):
        raise IndexError(f"a View takes integers, integer scalars, slices and ..., got {item!r}")
    if not places or not (isinstance(item, jax.Array) or -len(places) <= item < len(places)):
        raise IndexError(f"index {item} is out of range for an axis of size {len(places)}")
    if not isinstance(item, jax.Array):
        return None, range(places[item], places[item] + 1)
    largest = min(len(places) - 1, jnp.iinfo(dtype).max)
    index = (
        jnp.minimum(item, largest).clip(max(-len(places), jnp.iinfo(dtype).min)).astype(jnp.int32)
    )
    return places.start + places.step * jnp.where(index < 0, index + len(places), index), range(1)
