"""A JAX primitive over named arrays, which lowers to kernels where they serve, or else to jnp."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._base.checks import Implementation
from .._base.config import Config
from .._base.debugging import check_values
from .._base.promotion import default_promotion
from .._cuda.runtime.target import Unsupported, with_environment
from . import partitioner, placeholder
from .axes import Arrays, Axes, map_examples, run_folded
from .refusals import refuse_higher_derivatives
from .sharding import Split


class FallbackWarning(UserWarning):
    """A call on a GPU runs the jnp reference, because no kernel serves it; or copies a `View`."""


class Call(NamedTuple):
    """The static part of a call."""

    function: str  # what the user asked for, as errors name it
    implementation: Implementation | None
    config: Config
    options: tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Primitive:
    """Batching only adds leading axes. The lowering splits them over devices and folds them."""

    name: str
    axes: Axes  # of every operand and result
    keys: Collection[str]  # operands that are never copied for examples that share them
    # (operands' abstract values, their split, mapped axes, **options) -> the results'
    abstract_eval: Callable[..., dict[str, Any]]
    reference: Callable[..., Arrays]  # (one example's operands, **options)
    # (folded operands, config, **options), or Unsupported. None if jnp is all that it needs.
    kernels: Callable[..., Arrays] | None
    subject: str = "{}"  # of an error's message, given the function's name
    spread: bool = False  # its results are small, so devices that would repeat the work share it

    def __call__(self, operands: Arrays, call: Call) -> Arrays:
        names = tuple(operands)
        results = self._primitive.bind(*operands.values(), names=names, mapped=0, call=call)
        avals = self.result_avals(names, map(jax.typeof, operands.values()), 0, call)
        return dict(zip(avals, results, strict=True))

    def result_avals(
        self, names: Sequence[str], avals: Any, mapped: int, call: Call
    ) -> dict[str, Any]:
        named = dict(zip(names, avals, strict=True))
        split = Split(named, self.axes, mapped)
        return self.abstract_eval(named, split, mapped, **dict(call.options))

    @functools.cached_property
    def _primitive(self) -> core.Primitive:
        primitive = core.Primitive(self.name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(
            lambda *avals, names, **rest: list(self.result_avals(names, avals, **rest).values())
        )

        @functools.cache
        def compiled(**parameters: Any) -> Any:
            return jax.jit(functools.partial(primitive.bind, **parameters))

        @primitive.def_impl
        def run_eagerly(*operands: jax.Array, **parameters: Any) -> Any:
            """A jit that finds NaN or inf runs its body again eagerly, which would lead here."""
            with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
                results = compiled(**parameters)(*operands)
            check_values(results, parameters["call"].function)
            return results

        def batch(operands: Any, axes: Any, *, mapped: int, **parameters: Any) -> Any:
            operands = (
                jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
                for x, axis in zip(operands, axes, strict=True)
            )
            results = primitive.bind(*operands, mapped=mapped + 1, **parameters)
            return results, [0] * len(results)

        batching.primitive_batchers[primitive] = batch
        ad.primitive_jvps[primitive] = lambda *_, call, **__: refuse_higher_derivatives(
            function=call.function
        )
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cuda")
        return primitive

    def _lower(
        self,
        on_cuda: bool,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        names: tuple[str, ...],
        mapped: int,
        call: Call,
    ) -> Any:
        avals = dict(zip(names, ctx.avals_in, strict=True))
        results = self.result_avals(names, ctx.avals_in, mapped, call)
        split = Split(avals, self.axes, mapped)
        platforms = ("cuda",) if on_cuda else tuple(ctx.platforms or ctx.module_context.platforms)
        if on_cuda:
            call = call._replace(config=with_environment(call.config))
        local = default_promotion()(functools.partial(self._run, on_cuda, platforms, mapped, call))
        subject = self.subject.format(call.function)

        if (devices := placeholder.auto_devices(ctx, split.mesh)) > 1:
            if placeholder.serves(ctx, platforms):
                whole = partitioner.Whole(
                    subject, avals, results, self.axes, mapped, self.spread, local, platforms[0]
                )
                # The compiler would hide an error's type, and its cache a warning.
                if on_cuda or call.implementation == "cuda":
                    jax.eval_shape(local, whole.least_share(devices))
                return placeholder.lower(ctx, operands, whole, (self.name, call))
            if on_cuda:
                partitioner.warn_of_repeats(subject, devices, "an export cannot split Auto axes")
        elif self.spread:
            split.spread()

        @default_promotion()
        def lowered(*operands: jax.Array) -> list[jax.Array]:
            outputs = split.run(local, dict(zip(names, operands, strict=True)), results)
            return [outputs[name] for name in results]

        return mlir.lower_fun(lowered, multiple_results=True)(ctx, *operands)

    def _run(
        self, on_cuda: bool, platforms: Sequence[str], mapped: int, call: Call, operands: Arrays
    ) -> Arrays:
        options = dict(call.options)
        try:
            if self.kernels and on_cuda:
                _check_static_shapes(operands)
                kernels = functools.partial(self.kernels, config=call.config, **options)
                return run_folded(kernels, self.axes, self.keys, mapped, operands)
            if self.kernels:
                raise Unsupported(f"the kernels need an NVIDIA GPU, not {' or '.join(platforms)}")
        except Unsupported as reason:
            subject = self.subject.format(call.function)
            if call.implementation == "cuda":
                raise ValueError(f"{subject} with implementation='cuda': {reason}") from None
            if on_cuda or "rocm" in platforms:
                message = f"{subject} runs the slow jnp reference: {reason}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
        return map_examples(functools.partial(self.reference, **options), mapped, operands)


def _check_static_shapes(operands: Arrays) -> None:
    for name, array in operands.items():
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise Unsupported(f"the kernels take no symbolic shapes, got {name} of {array.shape}")


def one_example(avals: Mapping[str, Any], mapped: int) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape[mapped:], x.dtype) for name, x in avals.items()}
