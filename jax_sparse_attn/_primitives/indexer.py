"""The operations that select blocks and train their selector."""

from typing import Any

import jax
import jax.numpy as jnp

from .._cuda import indexer_loss as loss_kernels
from .._cuda import select as select_kernels
from ..reference.index_loss import index_loss
from ..reference.select import list_shapes, select_blocks
from .operation import Operation, Shapes


def _list_shapes(
    shapes: Shapes, *, top_k: int, return_scores: bool, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    return list_shapes((*shapes["query"].shape[:3], top_k), return_scores)


def _loss_shapes(shapes: Shapes, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shapes["index_query"].shape[:3], jnp.float32)]


SELECT_BLOCKS = Operation(
    "select_blocks",
    operands={
        **dict.fromkeys(("query", "query_block_scales"), "bth"),
        **dict.fromkeys(("key", "key_block_scales", "page_table"), "b"),
        **dict.fromkeys(("query_scale", "key_scale"), ""),
        **dict.fromkeys(("key_start", "visible", "position"), "bt"),
    },
    results=("block_indices", "scores"),
    result_shapes=_list_shapes,
    reference=select_blocks,
    kernels=select_kernels.select,
    keys=("key", "key_block_scales"),
    spread=True,
)
INDEX_LOSS = Operation(
    "indexer_loss",
    operands={
        **dict.fromkeys(("index_query", "query", "teacher_lse", "student_lse"), "bth"),
        "index_key": "b",
        "key": "b.h",
        **dict.fromkeys(("block_indices", "weights"), "bth"),
        **dict.fromkeys(("key_start", "visible", "hidden"), "bt"),
        **dict.fromkeys(("scale_factor", "index_scale_factor"), ""),
    },
    results=("loss",),
    result_shapes=_loss_shapes,
    reference=index_loss,
    kernels=loss_kernels.loss,
    keys=("index_key", "key"),
    differentiable=("index_query", "index_key", "weights"),
    backward_kernels=loss_kernels.gradients,
    spread=True,
)
