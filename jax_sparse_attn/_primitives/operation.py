"""Turn a reference, its kernels and a description of its axes into JAX primitives."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._checks import Implementation
from .._config import Config
from .._cuda.target import Unsupported

Arrays = Sequence[jax.Array]
MappedAxes = Sequence[int | None]
# (operands' abstract values, config, **options) -> a function of the operands; or Unsupported.
Planner = Callable[..., Callable[..., Arrays]]
# (operands, their mapped axes, the axis size, whether to copy shared operands) -> folded operands
Folder = Callable[[Arrays, MappedAxes, int, bool], Arrays]


class FallbackWarning(UserWarning):
    """A call on a GPU runs the jnp reference, because no kernel serves it."""


def fold(array: jax.Array, mapped: int | None, size: int, batch_axis: int = 0) -> jax.Array:
    """Merge a mapped axis into the batch axis, as its major part."""
    if mapped is None:
        array, mapped = jnp.broadcast_to(array, (size, *array.shape)), 0
    return jax.lax.collapse(jnp.moveaxis(array, mapped, batch_axis), batch_axis, batch_axis + 2)


def _unfold(array: jax.Array, batch_axis: int, size: int, batch: int) -> jax.Array:
    return array.reshape(*array.shape[:batch_axis], size, batch, *array.shape[batch_axis + 1 :])


def batch_size(array: jax.Array, mapped: int | None, batch_axis: int = 0) -> int:
    """The batch size of one example."""
    return [size for axis, size in enumerate(array.shape) if axis != mapped][batch_axis]


def _define(
    name: str, abstract_eval: Callable[..., Any], reference: Callable[..., Arrays], plan: Planner
) -> Primitive:
    """A primitive that lowers to its kernels where they serve, and otherwise to the reference."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *avals, **_: abstract_eval(*avals))

    @functools.cache
    def compiled(**parameters: Any) -> Callable[..., Arrays]:
        return jax.jit(functools.partial(primitive.bind, **parameters))

    @primitive.def_impl
    def run_eagerly(*operands: jax.Array, **parameters: Any) -> Arrays:
        with jax.disable_jit(False):
            return compiled(**parameters)(*operands)

    def lower(
        on_cuda: bool,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        implementation: Implementation | None,
        config: Config,
        **options: Any,
    ) -> Any:
        try:
            if not on_cuda:
                platforms = ctx.platforms or ctx.module_context.platforms
                raise Unsupported(f"the kernels need an NVIDIA GPU, not {' or '.join(platforms)}")
            function = plan(ctx.avals_in, config, **options)
        except Unsupported as reason:
            if implementation == "cuda":
                raise ValueError(f"{name} with implementation='cuda': {reason}") from None
            if on_cuda or "rocm" in ctx.module_context.platforms:
                message = f"{name} runs the slow jnp reference: {reason}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
            function = functools.partial(reference, **options)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

    mlir.register_lowering(primitive, functools.partial(lower, False))
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cuda")
    return primitive


def _no_backward_kernel(*_: Any, **__: Any) -> Any:
    raise Unsupported("there is no backward kernel; only the reference gives gradients")


class Operation:
    """A differentiable operation that returns an output and an lse, both with the batch first.

    Its float operands come first, and `batch_axes` says where the batch axis of each one is.
    """

    def __init__(
        self,
        name: str,
        *,
        abstract_eval: Callable[..., Any],
        reference: Callable[..., Arrays],
        plan: Planner,
        fold_operands: Folder,
        batch_axes: Sequence[int],
    ) -> None:
        self._reference, self._fold_operands = reference, fold_operands
        self._batch_axes, self._floats = batch_axes, len(batch_axes)
        self.forward = _define(name, abstract_eval, reference, plan)
        self.backward = _define(
            f"{name}_backward",
            lambda *avals: avals[2 : 2 + self._floats],
            self._reference_gradients,
            _no_backward_kernel,
        )
        batching.primitive_batchers[self.forward] = self._batch_forward
        batching.primitive_batchers[self.backward] = self._batch_backward

    def __call__(
        self,
        *operands: jax.Array,
        implementation: Implementation | None,
        config: Config,
        **options: Any,
    ) -> Arrays:
        if implementation == "reference":
            return self._reference(*operands, **options)
        parameters = dict(options, implementation=implementation, config=config)

        @jax.custom_vjp
        def operation(*operands: jax.Array) -> Arrays:
            return self.forward.bind(*operands, **parameters)

        def backward(operands: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
            gradients = self.backward.bind(*cotangents, *operands, **parameters)
            return (*gradients, *[None] * (len(operands) - self._floats))

        operation.defvjp(lambda *operands: (operation(*operands), operands), backward)
        return operation(*operands)

    def _reference_gradients(self, *arrays: jax.Array, **options: Any) -> Arrays:
        cotangents, floats, rest = (
            arrays[:2],
            arrays[2 : 2 + self._floats],
            arrays[2 + self._floats :],
        )
        _, pull_back = jax.vjp(lambda *floats: self._reference(*floats, *rest, **options), *floats)
        return pull_back(cotangents)

    def _batch_forward(self, operands: Arrays, axes: MappedAxes, **parameters: Any) -> Any:
        size = _mapped_size(operands, axes)
        results = self.forward.bind(*self._fold_operands(operands, axes, size, False), **parameters)
        batch = batch_size(operands[0], axes[0], self._batch_axes[0])
        return [_unfold(result, 0, size, batch) for result in results], [0, 0]

    def _batch_backward(self, arrays: Arrays, axes: MappedAxes, **parameters: Any) -> Any:
        size = _mapped_size(arrays, axes)
        cotangents = [fold(arrays[i], axes[i], size) for i in range(2)]
        # Each example has its own gradient, even for an operand that all of them share.
        operands = self._fold_operands(arrays[2:], axes[2:], size, True)
        gradients = self.backward.bind(*cotangents, *operands, **parameters)
        unfolded = [
            _unfold(gradient, axis, size, batch_size(arrays[2 + i], axes[2 + i], axis))
            for i, (gradient, axis) in enumerate(zip(gradients, self._batch_axes, strict=True))
        ]
        return unfolded, self._batch_axes


def _mapped_size(arrays: Arrays, axes: MappedAxes) -> int:
    return next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
