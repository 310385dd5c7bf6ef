"""The block-sparse attention operation. Its operands are those of the reference."""

from typing import Any

import jax
import jax.numpy as jnp

from .._cuda import backward, block_sparse
from .._cuda.narrow import query_shape
from ..reference.block_sparse import attend, output_dtype
from .operation import Operation, Shapes


def _result_shapes(shapes: Shapes, **_: Any) -> list[jax.ShapeDtypeStruct]:
    query = shapes["query"]
    output = jax.ShapeDtypeStruct(query_shape(shapes), output_dtype(query))
    return [output, jax.ShapeDtypeStruct(query.shape[:3], jnp.float32)]


def _declare(cache_axes: str, spread: bool = False) -> Operation:
    cache = ("key", "value", "key_block_scales", "value_block_scales")
    queries, scales = ("query", "query_block_scales"), ("query_scale", "key_scale", "value_scale")
    return Operation(
        "block_sparse_attention",
        operands={
            **dict.fromkeys(queries, "bth"),
            **dict.fromkeys(cache, cache_axes),
            **dict.fromkeys((*scales, "scale_factor"), ""),
            "page_table": "b",
            "block_indices": "bth",
            **dict.fromkeys(("key_start", "visible", "hidden"), "bt"),
            "sinks": "bh",
        },
        results=("output", "lse"),
        result_shapes=_result_shapes,
        reference=attend,
        kernels=block_sparse.attend,
        keys=cache,
        differentiable=(*queries, *cache, "sinks", *scales),
        backward_kernels=backward.gradients,
        spread=spread,
    )


BLOCK_SPARSE_ATTENTION, PAGED_ATTENTION = _declare("b.h"), _declare("b..h")
ATTENTION_FOR_LSE = _declare("b.h", spread=True)  # for callers that drop the output
