"""The public function that trains DeepSeek's indexer."""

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
from .._primitives.operation import named_for_checkpoints
from .._primitives.sharding import sum_over_own_axes
from .._primitives.token_indexer import LISTED_SCORES, TOKEN_TEACHER
from ..reference.softmax import compute_dtype
from .packing import Packing
from .pools import copied
from .ranges import Ranges, dense_ranges, log_add
from .scale import check_scale, split_scale
from .sequences import Layout, check_layout, key_ranges, resolve_tokens
from .view import View

DENSE_RANGE = 2048  # keys that the dense loss takes at a time


@hiding_inner_infs
def token_indexer_loss(
    query: ArrayLike,
    key_value: ArrayLike | View,
    index_query: ArrayLike,
    index_key: ArrayLike | View,
    index_weights: ArrayLike,
    token_indices: ArrayLike | None,
    *,
    scale: ArrayLike | None = None,
    index_scale: ArrayLike | None = None,
    top_k_lengths: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    packing: Packing | None = None,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array:
    """KL(teacher || student) over the tokens that each query attends to; 0 if it has none.

    The teacher is the sum of all heads' attention weights, divided by its total, and gets no
    gradients. The student is the softmax of `select_tokens`' scores. Arguments that are not
    described here are as for `token_sparse_attention` and `block_sparse_attention`.

    Args:
        index_query: [B, T, J, D].
        index_key: [B, S, 1, D], of the index query's type.
        index_weights: floats of either sign, [B, T, J].
        token_indices: [B, T, 1, top_k], counted from the sequence's start; an entry that the query
            may not see is ignored. Or None for every visible key: the dense warm-up.
        index_scale: multiplies the student's scores; D ** -0.5 by default.
        residual: [B, T, N]. A head's weights are then exp(logit - residual). Attention's lse on the
            same lists and scale saves computing it again.

    Returns:
        float32 [B, T, 1].
    """
    query = checks.queries("query", query)
    key_value = checks.like("key_value", copied(key_value), "query", query)
    *batch, queries, _, head_dim = query.shape
    checks.shape("key_value", key_value, "B S K H", (*batch, None, None, head_dim))
    checks.heads("key_value", key_value, query)
    index_query = checks.queries("index_query", index_query, "J")
    checks.shape("index_query", index_query, "B T J D", (*batch, queries, None, None))
    index_key = checks.like("index_key", copied(index_key), "index_query", index_query)
    index_dim = index_query.shape[-1]
    checks.shape("index_key", index_key, "B S K D", (*key_value.shape[:-2], 1, index_dim))
    weights = checks.index_weights(index_weights, index_query)
    lists = lengths = lse = None
    if token_indices is not None:
        lists = checks.lists("token_indices", token_indices, (*batch, queries, 1))
    if top_k_lengths is not None:
        if lists is None:
            raise ValueError("top_k_lengths needs token_indices, got None for those")
        lengths = checks.by_batch_row("top_k_lengths", top_k_lengths, "B T", batch, queries)
    if residual is not None:
        lse = checks.floats("residual", residual).astype(jnp.float32)
        checks.shape("residual", lse, "B T N", query.shape[:-1])
    scale, traced_scale = check_scale("scale", scale, head_dim**-0.5)
    index_scale, traced_index = check_scale("index_scale", index_scale, index_dim**-0.5)
    is_causal = checks.static_bool("is_causal", is_causal)
    given: Any = (query_seq_lengths, key_value_seq_lengths, query_positions, packing, None)
    return _loss(
        ((query, key_value, lse), (index_query, index_key, weights), lists, lengths),
        (traced_scale, index_scale if traced_index is None else traced_index),
        check_layout(Layout(*given), query, key_value, is_causal),
        scale=scale,
        is_causal=is_causal,
        implementation=checks.implementation(implementation),
        config=config_or_default(config),
    )


@functools.partial(jax.jit, static_argnames=("scale", "is_causal", "implementation", "config"))
@default_promotion()
def _loss(
    operands: Any, scales: Any, layout: Layout, *, scale: float, is_causal: bool, **options: Any
) -> jax.Array:
    """Each range adds to three sums, from which the divergence follows."""
    batched = operands[0][0].ndim == 4
    *operands, lengths = operands
    teacher, student, given = jax.tree.map(lambda x: x if batched else x[None], operands)
    query, key_value, lse, traced_scale = lax.stop_gradient((*teacher, scales[0]))
    query, scale_factor = split_scale(query, traced_scale)
    sequences, _ = key_ranges(layout, query.shape, key_value.shape, is_causal)
    ranges, dtype, wide = Ranges(given), student[0].dtype, compute_dtype(student[0])
    index = dict(index_query=student[0], index_key=student[1], weights=student[2].astype(wide))
    if given is None:
        ranges = dense_ranges(
            index["weights"].sum(2)[..., None, None], key_value.shape[1], DENSE_RANGE
        )
        index = {name: x.astype(wide) for name, x in index.items()}  # gradients add up in this
    options["function"] = "token_indexer_loss"

    def resolved(lists: jax.Array) -> dict[str, jax.Array]:
        return resolve_tokens(lists, lengths, sequences)

    def teach(lists: jax.Array, lse: jax.Array | None = None) -> jax.Array:
        arrays = dict(query=query, key_value=key_value, lse=lse, scale_factor=scale_factor)
        return TOKEN_TEACHER(arrays | resolved(lists), scale=scale, **options)[0]

    def logits(lists: jax.Array, index: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        [scores] = LISTED_SCORES(index | resolved(lists), index_dtype=dtype, **options)
        return scores * jnp.asarray(scales[1], wide), resolved(lists)["token_indices"] >= 0

    def largest(logits: jax.Array, listed: jax.Array) -> jax.Array:
        return lax.stop_gradient(logits).max(-1, where=listed, initial=-jnp.inf)

    # A checkpoint cannot see the names inside a call that is not differentiated.
    whole = {"lse": ranges.reduce(teach, log_add) if lse is None else lse}
    if given is None:
        fixed = lax.stop_gradient(index)
        whole["peak"] = ranges.reduce(lambda lists: largest(*logits(lists, fixed)), jnp.maximum)
    whole = named_for_checkpoints(whole, options["config"])

    def sums(lists: jax.Array) -> list[jax.Array]:
        p = sum_over_own_axes(teach(lists, whole["lse"]), query, index["index_query"])
        scores, listed = logits(lists, index)
        peak = whole["peak"] if given is None else largest(scores, listed)
        logs = jnp.where(listed, scores - jnp.where(listed, peak[..., None], 0), 0)
        terms = jnp.where(p == 0, 0, p * (jnp.log(jnp.where(p == 0, 1, p)) - logs))
        return [x.sum(-1) for x in (p, terms, jnp.where(listed, jnp.exp(logs), 0))]

    teacher_total, cross, student_total = ranges.reduce(sums, jnp.add)
    live = teacher_total != 0
    teacher_total, student_total = (jnp.where(live, x, 1) for x in (teacher_total, student_total))
    loss = cross / teacher_total - jnp.log(teacher_total) + jnp.log(student_total)
    return loss.astype(jnp.float32) if batched else loss[0].astype(jnp.float32)
