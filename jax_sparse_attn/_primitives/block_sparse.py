"""The block-sparse attention operation. Its operands are those of the reference."""

from typing import Any

import jax
import jax.numpy as jnp

from .._cuda import backward, block_sparse
from ..reference.block_sparse import attend
from .operation import Operation, Shapes


def _result_shapes(shapes: Shapes, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [shapes["query"], jax.ShapeDtypeStruct(shapes["query"].shape[:3], jnp.float32)]


def _declare(cache_axes: str, spread: bool = False) -> Operation:
    cache = ("key", "value", "key_block_scales", "value_block_scales")
    return Operation(
        "block_sparse_attention",
        operands={
            "query": "bth",
            **dict.fromkeys(cache, cache_axes),
            **dict.fromkeys(("key_scale", "value_scale", "scale_factor"), ""),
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
        differentiable=("query", *cache, "sinks", "key_scale", "value_scale"),
        backward_kernels=backward.gradients,
        spread=spread,
    )


BLOCK_SPARSE_ATTENTION, PAGED_ATTENTION = _declare("b.h"), _declare("b..h")
ATTENTION_FOR_LSE = _declare("b.h", spread=True)  # for callers that drop the output
