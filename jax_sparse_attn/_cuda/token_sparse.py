"""Launch token-sparse attention and its gradients."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.gradients.params import STATISTICS_BYTES
from .._kernels.params import parameter_kinds
from .._kernels.token_sparse.params import (
    CHUNK,
    D_SCORE_BYTES,
    HEADS,
    VALUE_DIM,
    Tokens,
    slice_channels,
)
from .calls import (
    Arrays,
    attention_results,
    check_budget,
    check_limits,
    check_scale,
    float_sinks,
    no_attention,
    positive_scale,
    present,
    sinks_gradient,
)
from .combine import combine
from .gradients.cotangents import scale_for_attention
from .gradients.rounding import Rounding, key_sum_bytes
from .runtime.program import Place, Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out, scratch

MAX_HEADS = 128
ENOUGH_WORK_ITEMS = 132  # one for each SM of a large GPU
LEAST_CHUNKS = 4  # in a split
MAX_SPLITS = 16
MAX_CHUNK_TOKENS = 1 << 16
L2_SUM_BYTES = 13 << 20  # of float32 dKV in use at a time, which then stays in L2
LEAST_SPLIT_ENTRIES = 128  # for dKV; each split reads Q and dO again


def _describe(arrays: Arrays, value_dim: int, scale: float) -> dict[str, Any]:
    """The kernel parameters for one query chunk without splits."""
    batch, queries, heads, _ = arrays["query"].shape
    rows, keys, kv_heads, _ = arrays["key_value"].shape
    top_k = arrays["token_indices"].shape[-1]
    if (value_dim, kv_heads) != (VALUE_DIM, 1):
        found = f"{value_dim} and {kv_heads}"
        raise Unsupported(
            f"the kernels take value_dim {VALUE_DIM} and one key-value head, got {found}"
        )
    check_scale(scale)
    check_limits(
        {
            "query heads": (heads, MAX_HEADS),
            "entries in a list": (top_k, 1 << 20),
            "query rows (B * T * N)": (batch * queries * heads, INT32_MAX // 2),
            "keys over all batch rows": (rows * keys, INT32_MAX),
        }
    )
    padded = ceil_div(top_k, 64) * 64
    values: dict[str, Any] = dict.fromkeys(parameter_kinds(Tokens), Place(0))
    values |= dict(scale_factor=None, row_factors=None)
    values |= dict(first_slot=0, slots=batch * queries, queries=queries, keys=keys, heads=heads)
    values |= dict(head_groups=ceil_div(heads, HEADS), top_k=top_k, padded_top_k=padded)
    values |= dict(splits=1, split_entries=padded)
    return values | dict(scale=scale, scale_log2=scale * math.log2(math.e))


def _operands(arrays: Arrays, *others: str) -> Arrays:
    names = ("query", "key_value", "token_indices", "top_k_lengths", "key_row", *others)
    batch, _, heads, _ = arrays["query"].shape
    return present(arrays, *names, "scale_factor", "row_factors") | {
        "sinks": float_sinks(arrays, batch, heads)
    }


def _is_empty(arrays: Arrays) -> bool:
    return any(arrays[name].size == 0 for name in ("query", "key_value", "token_indices"))


def attend(arrays: Arrays, config: Config, *, value_dim: int, scale: float) -> list[jax.Array]:
    """Return the output, the lse and the largest logits, or raise Unsupported."""
    query, positive = positive_scale(arrays["query"], scale)
    target = find_target(config)
    kernel = target.kernel("attend_tokens", dtype=query.dtype.name, head_dim=query.shape[3])
    values, shape = _describe(arrays, value_dim, positive), (*query.shape[:3], value_dim)
    if _is_empty(arrays):
        output, lse = no_attention(shape, query.dtype)
        return [output, lse, lse]

    work_items, chunks = values["slots"] * values["head_groups"], ceil_div(values["top_k"], CHUNK)
    affordable = config.max_workspace_bytes // (math.prod(shape[:3]) * (2 * value_dim + 8))
    splits = max(
        1, min(ENOUGH_WORK_ITEMS // work_items, chunks // LEAST_CHUNKS, MAX_SPLITS, affordable)
    )
    split_chunks = ceil_div(chunks, splits)
    splits = ceil_div(chunks, split_chunks)
    results = attention_results((splits * len(query), *shape[1:]), query.dtype)
    results["max_logits"] = results["lse"]
    program = Program(_operands(arrays | {"query": query}), results)
    values |= program.places | dict(splits=splits, split_entries=CHUNK * split_chunks)
    program.launch(kernel, work_items * splits, values)
    called = program.call()
    parts = [called[name] for name in ("output", "lse", "max_logits")]
    if splits == 1:
        return parts
    outputs, residuals, largest = (x.reshape(splits, -1, *x.shape[1:]) for x in parts)
    return [*combine(arrays | {"outputs": outputs, "residuals": residuals}, config), largest.max(0)]


def _key_splits(values: dict[str, Any], channels: int) -> dict[str, int]:
    """Cut sorted lists so that L2 holds the sums that all queries' splits add to at a time."""
    wanted = ceil_div(4 * channels * values["keys"], L2_SUM_BYTES)
    entries = max(LEAST_SPLIT_ENTRIES, 64 * ceil_div(values["padded_top_k"], 64 * wanted))
    return dict(splits=ceil_div(values["padded_top_k"], entries), split_entries=entries)


def _sorted_lists(arrays: Arrays) -> jax.Array:
    """Negative entries, and those past a list's length, go last."""
    lists = arrays["token_indices"]
    lengths = arrays["top_k_lengths"].reshape(*lists.shape[:-1], 1)
    inside = jax.lax.broadcasted_iota(jnp.int32, lists.shape, lists.ndim - 1) < lengths
    keys = jnp.where(inside, lists, -1).astype(jnp.uint32)
    return jnp.sort(keys, stable=False).astype(jnp.int32)


def gradients(arrays: Arrays, config: Config, *, value_dim: int, scale: float) -> Arrays:
    target, query = find_target(config), arrays["query"]
    values = _describe(arrays, value_dim, scale)
    (batch, _, heads, head_dim), dtype = query.shape, query.dtype.name
    d_scores, queries, keys = (
        target.kernel(name, dtype=dtype, head_dim=head_dim)
        for name in ("token_slopes", "token_queries", "token_keys")
    )
    prepare = target.kernel("prepare_rows", dtype=dtype)
    if config.deterministic_backward:
        raise Unsupported("the token-sparse gradient kernels cannot honour deterministic_backward")
    tokens, key_rows = values["slots"], batch * values["keys"]
    check_limits({"keys (B * S) for gradients": (key_rows, INT32_MAX // 64)})
    shapes = {"query": query.shape, "key_value": (batch, *arrays["key_value"].shape[1:])}
    others = {"sinks": sinks_gradient(arrays)} if "sinks" in arrays else {}
    if _is_empty(arrays):
        return others | {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}

    sizes = {
        "statistics": heads * STATISTICS_BYTES,
        "d_scores": values["head_groups"] * values["padded_top_k"] // 16 * D_SCORE_BYTES,
    }
    budget = config.max_workspace_bytes
    check_budget(sum(sizes.values()) + 2 * ALIGNMENT, budget)
    most = min((budget - 2 * ALIGNMENT) // sum(sizes.values()), MAX_CHUNK_TOKENS)
    chunk_tokens, sum_bytes = even_share(tokens, most), key_sum_bytes(key_rows, head_dim)
    offsets = lay_out(**{name: chunk_tokens * size for name, size in sizes.items()})
    results = {f"d_{name}": jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    results |= {"key_sums": scratch(sum_bytes), "workspace": scratch(offsets["end"])}
    key_splits = _key_splits(values, slice_channels(head_dim))
    key_work_items = key_splits["splits"] * head_dim // slice_channels(head_dim)  # for each token
    if key_splits["splits"] > 1:
        arrays = arrays | {"token_indices": _sorted_lists(arrays)}
    gain = abs(scale) * arrays.get("scale_factor", 1.0)
    arrays = scale_for_attention(arrays, arrays["key_value"], gain)
    program = Program(_operands(arrays, "output", "lse", "d_output", "d_lse"), results)
    places = program.places
    values |= places | {name: places["workspace"].plus(at) for name, at in offsets.items()}
    values |= dict(kv_heads=1, group=heads, head_dim=value_dim)

    program.zero(places["key_sums"], sum_bytes)
    for first in range(0, tokens, chunk_tokens):
        count = min(chunk_tokens, tokens - first)
        values |= dict(first_slot=first, slots=count)
        program.launch_threads(prepare, 8 * count * heads, values)
        program.launch(d_scores, count * values["head_groups"], values)
        program.launch(queries, count * values["head_groups"], values)
        program.launch(keys, count * key_work_items, values | key_splits)
    values |= dict(batch=batch, head_dim=head_dim, places=places["workspace"], scale_factor=None)
    Rounding(program, target, dtype).keys(values, "key_sums", "d_key_value", 1.0)
    outputs = program.call()
    return others | {name: outputs[f"d_{name}"] for name in shapes}
