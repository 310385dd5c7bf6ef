"""The public function that merges attention over disjoint key sets."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.debugging import hiding_inner_infs
from .._base.promotion import default_promotion
from .._primitives.combine import COMBINE


@hiding_inner_infs
def combine(
    outputs: ArrayLike,
    residuals: ArrayLike,
    *,
    sinks: ArrayLike | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Merge attention over P disjoint key sets into attention over their union.

    Args:
        outputs: [P, ..., N, H], each computed without sinks.
        residuals: their lse, [P, ..., N]. A part whose lse is -inf is ignored, whatever its output
            holds.
        sinks: [N]; the output is multiplied by sigmoid(lse - sink).
        implementation: as for `block_sparse_attention`.
        config: see `Config`.

    Returns:
        The output [..., N, H] in the type of `outputs`, and its float32 lse [..., N].
    """
    outputs, residuals = checks.floats("outputs", outputs), checks.floats("residuals", residuals)
    if outputs.ndim < 3:
        raise ValueError(f"outputs must have shape [P, ..., N, H], got {list(outputs.shape)}")
    if residuals.shape != outputs.shape[:-1]:
        raise ValueError(
            f"residuals must have shape {list(outputs.shape[:-1])}, that of outputs without H, "
            f"got {list(residuals.shape)}"
        )
    return _combine(
        outputs,
        residuals,
        None if sinks is None else checks.sinks(sinks, outputs.shape[-2]),
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


@functools.partial(jax.jit, static_argnames=("implementation", "config"))
@default_promotion()
def _combine(
    outputs: jax.Array, residuals: jax.Array, sinks: jax.Array | None, **options: Any
) -> tuple[jax.Array, jax.Array]:
    def merge(outputs: jax.Array, residuals: jax.Array) -> list[jax.Array]:
        """Add or map token axes until there are two. Reshaping would lose their sharding."""
        if outputs.ndim < 5:
            return [result[0] for result in merge(outputs[:, None], residuals[:, None])]
        if outputs.ndim > 5:
            return jax.vmap(merge, 1)(outputs, residuals)
        shared = None if sinks is None else sinks[None]
        return COMBINE(dict(outputs=outputs, residuals=residuals, sinks=shared), **options)

    output, lse = merge(outputs, residuals.astype(jnp.float32))
    return output, lse
