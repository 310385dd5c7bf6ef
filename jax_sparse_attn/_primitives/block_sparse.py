"""The block-sparse attention primitive. Its operands are those of the reference."""

import math
from typing import Any

import jax.numpy as jnp

from .._checks import INT32_MAX
from .._cuda.block_sparse import plan_attention
from ..reference.block_sparse import attend
from .operation import Arrays, MappedAxes, Operation, batch_size, fold


def _abstract_eval(query: Any, key: Any, *_: Any) -> list[Any]:
    if (rows := math.prod(key.shape[:2])) >= INT32_MAX:
        raise ValueError(f"key has {rows} tokens over all batch rows; the limit is {INT32_MAX - 1}")
    sharding = query.sharding.update(spec=query.sharding.spec[:3])
    return [
        query,
        query.update(shape=query.shape[:3], dtype=jnp.dtype("float32"), sharding=sharding),
    ]


def _fold_operands(operands: Arrays, axes: MappedAxes, size: int, copy_shared: bool) -> Arrays:
    """Keys that all examples share are not copied: every example's `key_start` points into them."""
    share_keys = not copy_shared and axes[1] is None and axes[2] is None
    query, key, value, sinks, indices, key_start, visible = (
        array if share_keys and i in (1, 2) else fold(array, axis, size)
        for i, (array, axis) in enumerate(zip(operands, axes, strict=True))
    )
    if not share_keys:
        example_rows = batch_size(operands[1], axes[1]) * key.shape[1]
        example = jnp.repeat(jnp.arange(size, dtype=jnp.int32), batch_size(operands[0], axes[0]))
        key_start += example_rows * example[:, None]
    return query, key, value, sinks, indices, key_start, visible


BLOCK_SPARSE_ATTENTION = Operation(
    "block_sparse_attention",
    abstract_eval=_abstract_eval,
    reference=attend,
    plan=plan_attention,
    fold_operands=_fold_operands,
    batch_axes=(0, 0, 0, 0),
)
