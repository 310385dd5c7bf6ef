"""Launch the combine kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._config import Config
from .program import Place, Program
from .target import Unsupported, find_target

_VECTOR_BYTES = 16


def plan_combine(avals: Sequence[Any], config: Config) -> Callable[..., Sequence[jax.Array]]:
    """Return a function of the primitive's operands, or raise Unsupported."""
    (parts, *shape), dtype = avals[0].shape, avals[0].dtype
    _, tokens, heads, head_dim = shape
    kernel = find_target(config).kernel("combine", dtype=dtype.name)
    lanes = _VECTOR_BYTES // dtype.itemsize
    if head_dim % lanes or not head_dim:
        raise Unsupported(f"the kernel takes H a multiple of {lanes} in {dtype}, got {head_dim}")
    rows, program = math.prod(shape[:3]), Program()
    buffers = ("outputs", "residuals", "sinks", "output", "lse")
    values = {name: Place(index) for index, name in enumerate(buffers)}
    sizes = dict(rows=rows, batch_rows=tokens * heads, parts=parts, heads=heads)
    blocks = min(2**20, math.ceil(rows * (head_dim // lanes) / kernel.manifest["threads"]))
    program.launch(kernel, blocks, values | sizes | {"row_vectors": head_dim // lanes})

    def combine(outputs: jax.Array, residuals: jax.Array, sinks: jax.Array) -> Sequence[jax.Array]:
        if rows == 0 or parts == 0:
            return jnp.zeros(shape, dtype), jnp.full(shape[:3], -jnp.inf, jnp.float32)
        results = [jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:3], jnp.float32)]
        return program.call([outputs, residuals, sinks.astype(jnp.float32)], results)

    return combine
