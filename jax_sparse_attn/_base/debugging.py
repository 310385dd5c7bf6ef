"""Make `jax_debug_nans` and `jax_debug_infs` report what a function returns, and nothing else."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

P = ParamSpec("P")
T = TypeVar("T")


def check_values(results: Any, function: str) -> None:
    """Raise FloatingPointError as JAX's own operations do. Traced results are their jit's job."""
    flags = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
    for kind in (kind for kind, flag in flags.items() if flag):
        for array in jax.tree.leaves(results):
            found = getattr(jnp, f"is{kind}")(array).any()
            if not isinstance(found, jax.core.Tracer) and found:
                raise FloatingPointError(f"invalid value ({kind}) encountered in {function}")


def hiding_inner_infs(function: Callable[P, T]) -> Callable[P, T]:
    """A query without keys has an lse of -inf, whether or not the caller asks for it."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not jax.debug_infs.value:
            return function(*args, **kwargs)
        with jax.debug_infs(False):
            results = function(*args, **kwargs)
        check_values(results, function.__name__)
        return results

    return wrapped
