"""Reduce a `View` to its pool and a description of where the cache lies in it."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._primitives.primitive import FallbackWarning
from .._primitives.sharding import gathered
from ..reference.views import Kept, Strided
from .view import View


def is_view(x: Any) -> bool:
    return isinstance(x, View)


def copied(tree: Any) -> Any:
    """With each view's copy in its place."""
    return jax.tree.map(lambda x: x.copy() if is_view(x) else x, tree, is_leaf=is_view)


def _factors(length: int, places: range) -> list[tuple[int, int | None]] | None:
    """Split an axis so that `places` are a whole one. Each has its size, and its index or None."""
    period = places.step * len(places)
    if period <= 0 or length % period or places.start // places.step % len(places):
        return None
    outer, inner = (
        (length // period, places.start // period),
        (places.step, places.start % places.step),
    )
    return [x for x in (outer, (len(places), None), inner) if x[0] > 1 or x[1] is None]


def find_pool(name: str, view: View, add_batch: bool) -> tuple[Any, Strided | None, Any]:
    """The pool, reshaped; where the view lies in it; and any traced index.

    Heads become a whole axis where they can, so that a mesh may split it.
    """
    (traced, ranges, axes), lengths = view._parts(), view.pool.shape
    if 0 in view.shape:
        return view.copy(), None, None
    reasons = {
        "has only some of B": not add_batch and ranges[axes[0]] != range(lengths[axes[0]]),
        "has channels that are no even share of the pool's": not _factors(lengths[-1], ranges[-1]),
    }
    for reason in (reason for reason, found in reasons.items() if found):
        warnings.warn(f"{name} is copied, because its View {reason}", FallbackWarning, stacklevel=1)
        return view.copy(), None, None
    shape, kept, index, cuts = [1] * add_batch, {}, 0, {}
    for axis, (length, places) in enumerate(zip(lengths, ranges, strict=True)):
        factors = _factors(length, places) if axis in axes[-2:] else None
        if axis not in axes:
            factors = [(length, places.start if traced[axis] is None else traced[axis])]
        elif factors is None:
            size = None if places == range(length) else len(places)
            kept[axis], factors = (
                Kept(len(shape), places.start, places.step, size),
                [(length, None)],
            )
        if len(factors) > 1:
            cuts[axis] = factors[0][0]
        for size, own in factors:
            if own is None:
                kept.setdefault(axis, Kept(len(shape)))
            else:
                index = index * size + own
            shape.append(size)

    def reshaped(leaf: jax.Array) -> jax.Array:
        if not leaf.ndim:
            return leaf
        for axis, parts in cuts.items():
            leaf = gathered(leaf, axis, parts)
        leaf = leaf.reshape(*shape[add_batch:-1], leaf.shape[-1] * shape[-1] // lengths[-1])
        return leaf[None] if add_batch else leaf

    leading = [Kept(0)] * add_batch + [kept[axis] for axis in axes[:-1]]
    is_static = isinstance(index, int)
    strided = Strided(name, tuple(leading), index if is_static else None)
    return jax.tree.map(reshaped, view.pool), strided, None if is_static else jnp.int32(index)


def with_gradients_of_copies(function: Callable[[Any], Any], operands: Any) -> Any:
    """`function(operands)`, which reads views in place; but where it is differentiated, copies."""
    if not any(map(is_view, jax.tree.leaves(operands, is_leaf=is_view))):
        return function(operands)
    leaves, tree = jax.tree.flatten(operands)

    def rule(primals: Any, tangents: Any) -> Any:
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def of_moving(given: dict[int, Any]) -> Any:
            return function(
                copied(jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(primals)]))
            )

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    in_place = jax.custom_jvp(lambda *leaves: function(jax.tree.unflatten(tree, leaves)))
    in_place.defjvp(rule, symbolic_zeros=True)
    return in_place(*leaves)
