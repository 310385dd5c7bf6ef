"""An operation declares its arrays, its reference and its kernels, and gets every JAX rule."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .._base.checks import Implementation
from .._base.config import Config
from ..reference.views import STRIDED_PARTS, Views, copy_out
from .axes import Arrays, Axes, mapped_shape
from .primitive import Call, Primitive, one_example
from .refusals import reverse_mode_only
from .sharding import Split, repeat_heads, vary_alike

Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Operation:
    """A forward primitive and, if some operands are differentiable, a backward one.

    Args:
        name: the forward primitive's.
        operands: each one's axes, as in axes.py. The first decides how a mesh is split.
        results: their names. A call may leave the last ones out.
        result_shapes: (operands' shapes, **options) -> the results', in order.
        reference: (**operands, **options) -> the results, in order.
        kernels: (operands, config, **options) -> the results, in order; or raises Unsupported.
        keys: the operands that examples may share without a copy; see `Folding.fold`.
        differentiable: the operands that have gradients.
        backward_kernels: like `kernels`. It also gets each result, and its cotangent under a name
            that starts with "d_", and returns the gradients by name. Without it, jnp gives them.
        spread: whether devices that would repeat the work share it, and then gather the results.
        result_axes: those that each result begins with.
    """

    def __init__(
        self,
        name: str,
        *,
        operands: Axes,
        results: Sequence[str],
        result_shapes: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        reference: Callable[..., Sequence[jax.Array]],
        kernels: Callable[..., Sequence[jax.Array]],
        keys: Collection[str] = (),
        differentiable: Collection[str] = (),
        backward_kernels: Callable[..., Arrays] | None = None,
        spread: bool = False,
        result_axes: str = "bth",
    ) -> None:
        self._operands, self._results, self._differentiable = operands, results, differentiable
        self._result_shapes, self._reference = result_shapes, reference
        self._kernels, self._viewing = kernels, functools.cache(self._with_pools)
        axes = {**operands, **{prefix + n: result_axes for n in results for prefix in ("", "d_")}}
        self._forward = Primitive(
            name,
            axes,
            keys,
            self._result_avals,
            self._reference_results,
            lambda *args, **options: self._named(kernels(*args, **options)),
            spread=spread,
        )
        self._backward = Primitive(
            f"{name}_backward",
            axes,
            keys,
            self._gradient_avals,
            self._reference_gradients,
            backward_kernels,
            subject="the gradient of {}",
            spread=spread,
        )

    def __call__(
        self,
        operands: Mapping[str, jax.Array | None],
        *,
        implementation: Implementation | None,
        config: Config,
        function: str | None = None,
        **options: Any,
    ) -> list[jax.Array]:
        """Operands that are missing or None are left out everywhere.

        `function` is the public one that errors name, if that is not this operation's own.
        """
        exact = implementation == "reference"
        given = {
            name: array if exact or self._has_gradient(name, array) else lax.stop_gradient(array)
            for name in self._operands
            if (array := operands.get(name)) is not None
        }
        given = vary_alike(repeat_heads(given, self._operands))
        call = Call(function or self._forward.name, implementation, config, tuple(options.items()))
        if exact:
            avals = {name: jax.typeof(array) for name, array in given.items()}
            split = Split(avals, self._forward.axes)
            reference = functools.partial(self._reference_results, **options)
            results = split.run(reference, given, self._result_avals(avals, split, 0, **options))
            results = named_for_checkpoints(results, config)
        else:
            results = self._bind(given, call)
        return [results[name] for name in self._results if name in results]

    def on_views(
        self, views: Views, operands: Mapping[str, Any], **options: Any
    ) -> list[jax.Array]:
        """A call where the operands that `views` name are pools. With any, it has no gradients."""
        if not views:
            return self(operands, **options)
        pools = {}
        for view in views:
            heads = "h" if "h" in self._operands[view.name] else "."
            letters = {view.kept[0].axis: "b", view.kept[-1].axis: heads}
            pools[view.name] = "".join(letters.get(i, ".") for i in range(max(letters) + 1))
        by_heads = all(x.kept[-1].size is None for x in views if "h" in self._operands[x.name])
        return self._viewing(tuple(pools.items()), by_heads)(operands, views=views, **options)

    def _with_pools(self, pools: tuple[tuple[str, str], ...], by_heads: bool) -> "Operation":
        """A mesh cannot split heads that are an odd part of their pool's axis."""
        axes = dict(self._operands) | {
            name + part: x for name, x in pools for part in STRIDED_PARTS
        }
        axes |= {f"{name}_index": "" for name, _ in pools}

        def reference(*, views: Views, **given: Any) -> Sequence[jax.Array]:
            arrays = {name: given.pop(name) for name in axes if name in given}
            return self._reference(**copy_out(arrays, views), **given)

        return Operation(
            self._forward.name,
            operands={name: x if by_heads else x.replace("h", ".") for name, x in axes.items()},
            results=self._results,
            result_shapes=self._result_shapes,
            reference=reference,
            kernels=self._kernels,
            keys=self._forward.keys,
            spread=self._forward.spread,
            result_axes="bth" if by_heads else "bt",
        )

    def _named(self, results: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._results[: len(results)], results, strict=True))

    def _has_gradient(self, name: str, array: Any) -> bool:
        return name in self._differentiable and jnp.issubdtype(array.dtype, jnp.floating)

    def _bind(self, operands: Arrays, call: Call) -> Arrays:
        def in_order(arrays: Arrays) -> Arrays:  # JAX sorts a dict that it flattens
            return {name: arrays[name] for name in names}

        def forward(arrays: Arrays) -> Arrays:
            """Results are named here, so that the saved copies are the named ones."""
            return named_for_checkpoints(self._forward(in_order(arrays), call), call.config)

        def saving(arrays: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            results = forward(arrays)
            return results, (arrays, results if self._backward.kernels else {})

        def backward(saved: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[Any]:
            arrays = in_order(saved[0]) | saved[1] | {f"d_{n}": x for n, x in cotangents.items()}
            return (dict.fromkeys(names) | self._backward(arrays, call),)

        names = tuple(operands)
        if not self._differentiable:
            return forward(operands)
        function = jax.custom_vjp(forward)
        function.defvjp(saving, backward)
        return function(reverse_mode_only(operands, call.function))

    def _result_avals(self, avals: Any, split: Split, mapped: int, **options: Any) -> Any:
        first, examples = next(iter(avals.values())), mapped_shape(avals, mapped)
        shapes = self._result_shapes(one_example(avals, mapped), **options)
        return {
            name: split.result(name, first, examples + shape.shape, shape.dtype)
            for name, shape in self._named(shapes).items()
        }

    def _gradient_avals(self, avals: Any, split: Split, mapped: int, **_: Any) -> Any:
        examples = mapped_shape(avals, mapped)
        return {
            n: split.gradient(x, examples) for n, x in avals.items() if self._has_gradient(n, x)
        }

    def _reference_results(self, operands: Arrays, **options: Any) -> Arrays:
        return self._named(self._reference(**operands, **options))

    def _reference_gradients(self, arrays: Arrays, **options: Any) -> Arrays:
        operands = {name: x for name, x in arrays.items() if name in self._operands}

        def results(floats: Arrays) -> Arrays:
            """An empty result may come out as a constant, but must vary like its cotangent."""
            alike = vary_alike(arrays | self._reference_results(operands | floats, **options))
            return {name: alike[name] for name in self._results}

        floats = {name: x for name, x in operands.items() if self._has_gradient(name, x)}
        return jax.vjp(results, floats)[1]({n: arrays[f"d_{n}"] for n in self._results})[0]


def named_for_checkpoints(results: Arrays, config: Config) -> Arrays:
    if config.residual_name is None:
        return results
    return {name: checkpoint_name(x, config.residual_name) for name, x in results.items()}
