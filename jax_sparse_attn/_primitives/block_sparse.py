"""The block-sparse attention operation. Its operands are those of the reference."""

from typing import Any

import jax
import jax.numpy as jnp

from .._cuda import block_sparse, block_sparse_backward
from ..reference.block_sparse import attend
from .operation import Operation, Shapes


def _result_shapes(shapes: Shapes, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [shapes["query"], jax.ShapeDtypeStruct(shapes["query"].shape[:3], jnp.float32)]


BLOCK_SPARSE_ATTENTION = Operation(
    "block_sparse_attention",
    operands={
        "query": "bth",
        "key": "b.h",
        "value": "b.h",
        "block_indices": "bth",
        "key_start": "bt",
        "visible": "bt",
        "sinks": "bh",
    },
    results=("output", "lse"),
    result_shapes=_result_shapes,
    reference=attend,
    kernels=block_sparse.attend,
    keys=("key", "value"),
    differentiable=("query", "key", "value", "sinks"),
    backward_kernels=block_sparse_backward.gradients,
)
