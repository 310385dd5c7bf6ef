"""The token-sparse attention operation."""

from typing import Any

import jax
import jax.numpy as jnp

from .._cuda import token_sparse
from ..reference.token_sparse import attend
from .operation import Operation, Shapes


def _result_shapes(shapes: Shapes, *, value_dim: int, **_: Any) -> list[jax.ShapeDtypeStruct]:
    rows = jax.ShapeDtypeStruct(shapes["query"].shape[:3], jnp.float32)
    return [jax.ShapeDtypeStruct((*rows.shape, value_dim), shapes["query"].dtype), rows, rows]


TOKEN_SPARSE_ATTENTION = Operation(
    "token_sparse_attention",
    operands={
        "query": "bth",
        "key_value": "b.h",
        "token_indices": "bth",
        "top_k_lengths": "bt",
        "sinks": "bh",
        "scale_factor": "",
    },
    results=("output", "lse", "max_logits"),
    result_shapes=_result_shapes,
    reference=attend,
    kernels=token_sparse.attend,
    keys=("key_value",),
    differentiable=("query", "key_value", "sinks"),
    backward_kernels=token_sparse.gradients,
)
