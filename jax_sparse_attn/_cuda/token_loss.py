"""Launch the index scores of listed tokens, and their gradients."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.token_loss.params import MAX_HEADS, Entries
from .calls import Arrays, check_limits, present
from .gradients.cotangents import scale_for_token_loss
from .gradients.rows import RowKernels, Rows, round_params
from .runtime.installed import Kernel
from .runtime.program import Place, Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import scratch


def _kernel(name: str, arrays: Arrays, config: Config, dtype: Any) -> Kernel:
    (batch, queries, heads, head_dim), key = arrays["index_query"].shape, arrays["index_key"]
    kernel = find_target(config).kernel(name, dtype=jnp.dtype(dtype).name, head_dim=head_dim)
    check_limits(
        {
            "index heads": (heads, MAX_HEADS),
            "entries in a list": (arrays["token_indices"].shape[3], 1 << 20),
            "index rows (B * T * J)": (batch * queries * heads, INT32_MAX // 2),
            "keys over all batch rows": (len(key) * key.shape[1], INT32_MAX),
        }
    )
    return kernel


def _is_empty(arrays: Arrays) -> bool:
    return any(arrays[name].size == 0 for name in ("index_query", "index_key", "token_indices"))


def _operands(arrays: Arrays, dtype: Any) -> Arrays:
    operands = {name: arrays[name].astype(dtype) for name in ("index_query", "index_key")}
    others = "weights", "token_indices", "top_k_lengths", "key_row", "d_scores", "row_factors"
    return operands | present(arrays, *others)


def _params(arrays: Arrays, at: Mapping[str, Place]) -> Entries:
    return Entries(
        query=at["index_query"],
        key=at["index_key"],
        weights=at["weights"],
        token_indices=at["token_indices"],
        top_k_lengths=at["top_k_lengths"],
        key_row=at["key_row"],
        queries=arrays["index_query"].shape[1],
        keys=arrays["index_key"].shape[1],
        heads=arrays["index_query"].shape[2],
        top_k=arrays["token_indices"].shape[3],
    )


def scores(arrays: Arrays, config: Config, *, index_dtype: Any) -> list[jax.Array]:
    kernel, lists = _kernel("score_entries", arrays, config, index_dtype), arrays["token_indices"]
    if _is_empty(arrays):
        return [jnp.zeros(lists.shape, jnp.float32)]
    result = jax.ShapeDtypeStruct(lists.shape, jnp.float32)
    program = Program(_operands(arrays, index_dtype), {"scores": result})
    params = _params(arrays, program.places)._replace(scores=program.places["scores"])
    program.zero(params.scores, 4 * lists.size)
    program.launch(kernel, arrays["top_k_lengths"].size, params)
    return [program.call()["scores"]]


def gradients(arrays: Arrays, config: Config, *, index_dtype: Any) -> Arrays:
    kernel = _kernel("entry_gradients", arrays, config, index_dtype)
    if config.deterministic_backward:
        raise Unsupported("the loss's gradient kernels cannot honour deterministic_backward")
    query, weights = arrays["index_query"], arrays["weights"]
    # Keys that batch rows share have a gradient for each.
    key = jax.ShapeDtypeStruct((len(query), *arrays["index_key"].shape[1:]), query.dtype)
    key_rows = Rows.of_keys(*key.shape)
    check_limits({"keys (B * S) for gradients": (key_rows.slots, INT32_MAX // 64)})
    if _is_empty(arrays):
        likes: dict[str, Any] = {"index_query": query, "index_key": key, "weights": weights}
        return {name: jnp.zeros_like(like) for name, like in likes.items()}

    results = {
        "d_query": jax.ShapeDtypeStruct(query.shape, jnp.float32),
        "d_key": key,
        "d_weights": jax.ShapeDtypeStruct(weights.shape, jnp.float32),
        "key_sums": scratch(key_rows.sum_bytes),
    }
    program = Program(_operands(scale_for_token_loss(arrays, index_dtype), index_dtype), results)
    at = program.places
    params = _params(arrays, at)._replace(
        d_scores=at["d_scores"],
        factors=at.get("row_factors"),
        d_query=at["d_query"],
        d_weights=at["d_weights"],
        key_sums=at["key_sums"],
    )
    program.zero(at["key_sums"], key_rows.sum_bytes)
    program.launch(kernel, arrays["top_k_lengths"].size, params)
    row_kernels = RowKernels(program, find_target(config), query.dtype.name)
    row_kernels.round(round_params(key_rows, at["key_sums"], at["d_key"]))
    called = program.call()
    d_query = called["d_query"].astype(query.dtype)
    return {"index_query": d_query, "index_key": called["d_key"], "weights": called["d_weights"]}
