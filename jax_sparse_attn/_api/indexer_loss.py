"""The public function that trains the indexer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config, config_or_default
from .._base.debugging import hiding_inner_infs
from .._base.promotion import default_promotion
from .._primitives.block_sparse import ATTENTION_FOR_LSE
from .._primitives.indexer import INDEX_LOSS
from .._primitives.operation import named_for_checkpoints
from ..reference.block_sparse import dense_blocks
from .packing import Packing
from .pools import copied
from .ranges import Ranges, dense_ranges, log_add
from .scale import check_scale, split_scale
from .sequences import Layout, Window, check_layout, check_window, key_ranges
from .view import View
from .weighted_sum import weighted_sum

DENSE_RANGE = 64  # blocks that the dense loss takes at a time


@hiding_inner_infs
def indexer_loss(
    query: ArrayLike,
    key: ArrayLike | View,
    index_query: ArrayLike,
    index_key: ArrayLike | View,
    block_indices: ArrayLike | None,
    *,
    block_size: int = 128,
    scale: ArrayLike | None = None,
    index_scale: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    residual: ArrayLike | None = None,
    loss_weights: ArrayLike | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array:
    """KL(teacher || student) over the keys that each query attends to; 0 if it has none.

    The teacher is the mean of a group's heads' attention weights, and the student is the softmax of
    the index dot products. The teacher gets no gradients. Arguments that are not
    described here are as for `block_sparse_attention`.

    Args:
        index_query: [B, T, K, Hi].
        index_key: [B, S, 1, Hi], of the index query's type.
        block_indices: [B, T, K, top_k], or None for every visible key: the dense warm-up.
        index_scale: multiplies the student's logits; Hi ** -0.5 by default.
        temperature: divides both sets of logits. Like the scales, it may be traced.
        residual: the lse [B, T, N] of attention on the same lists and scale, which saves
            recomputing it. It needs a temperature of 1.
        loss_weights: floats that broadcast to [B, T, K]. The result is then the weighted sum, whose
            value and gradients together take one pass over the teacher instead of two.

    Returns:
        float32 [B, T, K]; with `loss_weights`, a scalar.
    """
    query, index_query = checks.queries("query", query), checks.floats("index_query", index_query)
    key = checks.like("key", copied(key), "query", query)
    checks.shape("key", key, "B S K H", (*query.shape[:-3], None, None, query.shape[-1]))
    checks.heads("key", key, query)
    slots = (*query.shape[:-2], key.shape[-2])
    checks.shape("index_query", index_query, "B T K Hi", (*slots, None))
    index_query = checks.queries("index_query", index_query, "K")
    index_key = checks.like("index_key", copied(index_key), "index_query", index_query)
    checks.shape("index_key", index_key, "B S K Hi", (*key.shape[:-2], 1, index_query.shape[-1]))
    indices = lse = weights = None
    if block_indices is not None:
        indices = checks.lists("block_indices", block_indices, slots)
    scale, traced_scale = check_scale("scale", scale, query.shape[-1] ** -0.5)
    index_scale, traced_index = check_scale("index_scale", index_scale, index_key.shape[-1] ** -0.5)
    temperature, traced_temperature = check_scale("temperature", temperature, 1.0)
    if temperature <= 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    if residual is not None:
        if temperature != 1 or traced_temperature is not None:
            found = temperature if traced_temperature is None else "a traced one"
            raise ValueError(f"residual needs a temperature of 1, got {found}")
        lse = checks.floats("residual", residual).astype(jnp.float32)
        checks.shape("residual", lse, "B T N", query.shape[:-1])
    if loss_weights is not None:
        weights = checks.floats("loss_weights", loss_weights).astype(jnp.float32)
        pairs = zip(weights.shape[::-1], slots[::-1], strict=False)
        if weights.ndim > len(slots) or not all(size in (1, wanted) for size, wanted in pairs):
            raise ValueError(
                f"loss_weights must broadcast to {list(slots)}, got shape {list(weights.shape)}"
            )
    is_causal, window = checks.static_bool("is_causal", is_causal), check_window(local_window_size)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, None)
    return _loss(
        (query, key, index_query, index_key, indices, lse, weights),
        (traced_scale, traced_index, traced_temperature),
        check_layout(Layout(*given), query, key, is_causal or window is not None),
        window=window,
        block_size=checks.static_int("block_size", block_size, minimum=1),
        scale=scale / temperature,
        index_scale=index_scale / temperature,
        is_causal=is_causal,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


@functools.partial(
    jax.jit,
    static_argnames=(
        "block_size",
        "scale",
        "index_scale",
        "is_causal",
        "window",
        "implementation",
        "config",
    ),
)
@default_promotion()
def _loss(
    operands: tuple[Any, ...],
    traced: tuple[Any, ...],
    layout: Layout,
    *,
    scale: float,
    index_scale: float,
    is_causal: bool,
    window: Window | None,
    **options: Any,
) -> jax.Array:
    batched = operands[0].ndim == 4
    operands = jax.tree.map(lambda x: x if batched else x[None], operands)
    query, key, index_query, index_key, lists, teacher_lse, weights = operands
    *scales, temperature = traced
    if temperature is not None:
        scales = [(1 if x is None else x) / temperature for x in scales]
    query, scale_factor = split_scale(query, scales[0])
    index_query, index_factor = split_scale(index_query, scales[1])
    query, key, teacher_lse = lax.stop_gradient((query, key, teacher_lse))
    sequences, _ = key_ranges(layout, query.shape, key.shape, is_causal, window)
    most_keys = window and window.keys(is_causal)
    dtype = index_query.dtype
    if lists is not None:
        ranges = Ranges(jnp.broadcast_to(lists, (*index_query.shape[:3], lists.shape[3])))
    else:
        blocks = dense_blocks(key.shape[1], most_keys, options["block_size"])
        ranges = dense_ranges(index_query[..., :1], blocks, DENSE_RANGE)
        if (hidden := sequences.get("hidden")) is not None:
            first = hidden[..., None, None] // min(options["block_size"], checks.INT32_MAX)
            ranges = ranges._replace(lists=ranges.lists + first)
    if lists is None or weights is not None:  # gradients are added up, or scaled, after the kernels
        wide = jnp.promote_types(dtype, jnp.float32)
        index_query, index_key = index_query.astype(wide), index_key.astype(wide)
    options["function"] = "indexer_loss"

    def log_total(q: jax.Array, k: jax.Array, scale: float, factor: Any) -> jax.Array:
        def lse(lists: jax.Array) -> jax.Array:
            arrays = dict(query=q, key=k, value=k, block_indices=lists, scale_factor=factor)
            arrays |= sequences
            return ATTENTION_FOR_LSE(arrays, scale=scale, sequences=1, window=None, **options)[1]

        # A checkpoint cannot see the names inside a call that is not differentiated.
        merged = {"lse": ranges.reduce(lse, log_add)}
        return named_for_checkpoints(merged, options["config"])["lse"]

    # The loss is stationary in the student's lse, so only higher derivatives flow through it.
    student = [index_query.astype(dtype), jnp.repeat(index_key.astype(dtype), key.shape[2], axis=2)]
    if options["implementation"] != "reference":
        student = lax.stop_gradient(student)
    student_lse = log_total(student[0], student[1], index_scale, index_factor)
    if teacher_lse is None:
        teacher_lse = log_total(query, key, scale, scale_factor)
    given: dict[str, Any] = dict(
        sequences, query=query, key=key, teacher_lse=teacher_lse, student_lse=student_lse
    )
    given |= dict(scale_factor=scale_factor, index_scale_factor=index_factor, lists=ranges.lists)
    given = {name: x for name, x in given.items() if x is not None}
    trained = dict(index_query=index_query, index_key=index_key)
    static: Any = dict(options, scale=scale, index_scale=index_scale, index_dtype=dtype)

    def loss(arrays: dict[str, jax.Array]) -> jax.Array:
        def of_range(lists: jax.Array) -> jax.Array:
            return INDEX_LOSS(dict(arrays, block_indices=lists), **static)[0]

        return ranges._replace(lists=arrays["lists"]).reduce(of_range, jnp.add)

    if weights is None:
        losses = loss(given | trained)
        return losses if batched else losses[0]
    trained["weights"] = jnp.zeros_like(student_lse) + weights
    if options["implementation"] == "reference":
        return loss(given | trained).sum()
    return weighted_sum(loss, trained, given, options["config"], "indexer_loss")
