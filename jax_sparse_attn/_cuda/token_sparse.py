"""Launch token-sparse attention, its gradients, and the teacher of its indexer."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.gradients.params import STATISTICS_BYTES
from .._kernels.token_sparse.params import (
    CHUNK,
    D_SCORE_BYTES,
    HEADS,
    VALUE_DIM,
    Tokens,
    slice_channels,
)
from .calls import (
    LOG2_E,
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
from .gradients.cotangents import boosts_for_attention
from .gradients.rows import RowKernels, Rows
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


def _check(arrays: Arrays, value_dim: int, scale: float) -> None:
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


def _sizes(arrays: Arrays) -> tuple[int, int, int]:
    """The queries of all batch rows, the head groups of each, and the padded top_k."""
    (batch, queries, heads, _), top_k = arrays["query"].shape, arrays["token_indices"].shape[-1]
    return batch * queries, ceil_div(heads, HEADS), ceil_div(top_k, 64) * 64


def _params(arrays: Arrays, at: Mapping[str, Place], scale: float) -> Tokens:
    """What all kernels take, for one query chunk without splits."""
    tokens, head_groups, padded_top_k = _sizes(arrays)
    return Tokens(
        query=at["query"],
        key_value=at["key_value"],
        token_indices=at["token_indices"],
        top_k_lengths=at["top_k_lengths"],
        key_row=at["key_row"],
        sinks=at["sinks"],
        first_slot=0,
        slots=tokens,
        queries=arrays["query"].shape[1],
        keys=arrays["key_value"].shape[1],
        heads=arrays["query"].shape[2],
        head_groups=head_groups,
        top_k=arrays["token_indices"].shape[-1],
        padded_top_k=padded_top_k,
        splits=1,
        split_entries=padded_top_k,
        scale=scale,
        scale_log2=scale * LOG2_E,
        scale_factor=at.get("scale_factor"),
    )


def _operands(arrays: Arrays, *others: str) -> Arrays:
    names = ("query", "key_value", "token_indices", "top_k_lengths", "key_row", *others)
    batch, _, heads, _ = arrays["query"].shape
    return present(arrays, *names, "scale_factor", "boosts", "row_factors") | {
        "sinks": float_sinks(arrays, batch, heads)
    }


def _is_empty(arrays: Arrays) -> bool:
    return any(arrays[name].size == 0 for name in ("query", "key_value", "token_indices"))


def attend(arrays: Arrays, config: Config, *, value_dim: int, scale: float) -> list[jax.Array]:
    """Return the output, the lse and the largest logits, or raise Unsupported."""
    query, positive = positive_scale(arrays["query"], scale)
    target = find_target(config)
    kernel = target.kernel("attend_tokens", dtype=query.dtype.name, head_dim=query.shape[3])
    _check(arrays, value_dim, positive)
    shape, (tokens, head_groups, _) = (*query.shape[:3], value_dim), _sizes(arrays)
    if _is_empty(arrays):
        output, lse = no_attention(shape, query.dtype)
        return [output, lse, lse]

    work_items, chunks = tokens * head_groups, ceil_div(arrays["token_indices"].shape[-1], CHUNK)
    affordable = config.max_workspace_bytes // (math.prod(shape[:3]) * (2 * value_dim + 8))
    splits = max(
        1, min(ENOUGH_WORK_ITEMS // work_items, chunks // LEAST_CHUNKS, MAX_SPLITS, affordable)
    )
    split_chunks = ceil_div(chunks, splits)
    splits = ceil_div(chunks, split_chunks)
    results = attention_results((splits * len(query), *shape[1:]), query.dtype)
    results["max_logits"] = results["lse"]
    program = Program(_operands(arrays | {"query": query}), results)
    at = program.places
    params = _params(arrays, at, positive)._replace(
        splits=splits,
        split_entries=CHUNK * split_chunks,
        output=at["output"],
        lse=at["lse"],
        max_logits=at["max_logits"],
    )
    program.launch(kernel, work_items * splits, params)
    called = program.call()
    parts = [called[name] for name in ("output", "lse", "max_logits")]
    if splits == 1:
        return parts
    outputs, residuals, largest = (x.reshape(splits, -1, *x.shape[1:]) for x in parts)
    return [*combine(arrays | {"outputs": outputs, "residuals": residuals}, config), largest.max(0)]


def teach(arrays: Arrays, config: Config, *, scale: float) -> list[jax.Array]:
    """Return each entry's weights summed over the heads; or where there is no "lse", that."""
    query, positive = positive_scale(arrays["query"], scale)
    kernel = find_target(config).kernel(
        "token_teacher", dtype=query.dtype.name, head_dim=query.shape[3]
    )
    _check(arrays, VALUE_DIM, positive)
    weighs = "lse" in arrays
    shape = arrays["token_indices"].shape if weighs else query.shape[:3]
    if _is_empty(arrays):
        return [jnp.full(shape, 0 if weighs else -jnp.inf, jnp.float32)]
    names = ["weights"] if weighs else ["lse", "max_logits"]
    results = dict.fromkeys(names, jax.ShapeDtypeStruct(shape, jnp.float32))
    program = Program(_operands(arrays | {"query": query}, "lse"), results)
    at = program.places
    params = _params(arrays, at, positive)._replace(
        head_groups=1, lse=at["lse"], max_logits=at.get("max_logits"), weights=at.get("weights")
    )
    if weighs:
        program.zero(at["weights"], 4 * math.prod(shape))
    program.launch(kernel, params.slots, params)
    return [program.call()[names[0]]]


def _key_split_entries(keys: int, padded_top_k: int, channels: int) -> int:
    """Cut sorted lists so that L2 holds the sums that all queries' splits add to at a time."""
    wanted = ceil_div(4 * channels * keys, L2_SUM_BYTES)
    return max(LEAST_SPLIT_ENTRIES, 64 * ceil_div(padded_top_k, 64 * wanted))


def _sorted_lists(arrays: Arrays) -> jax.Array:
    """Negative entries, and those past a list's length, go last."""
    lists = arrays["token_indices"]
    lengths = arrays["top_k_lengths"].reshape(*lists.shape[:-1], 1)
    inside = jax.lax.broadcasted_iota(jnp.int32, lists.shape, lists.ndim - 1) < lengths
    keys = jnp.where(inside, lists, -1).astype(jnp.uint32)
    return jnp.sort(keys, stable=False).astype(jnp.int32)


def gradients(arrays: Arrays, config: Config, *, value_dim: int, scale: float) -> Arrays:
    target, query = find_target(config), arrays["query"]
    _check(arrays, value_dim, scale)
    (batch, length, heads, head_dim), dtype = query.shape, query.dtype.name
    d_scores, queries, keys = (
        target.kernel(name, dtype=dtype, head_dim=head_dim)
        for name in ("token_slopes", "token_queries", "token_keys")
    )
    if config.deterministic_backward:
        raise Unsupported("the token-sparse gradient kernels cannot honour deterministic_backward")
    tokens, head_groups, padded_top_k = _sizes(arrays)
    key_rows = Rows.of_keys(batch, arrays["key_value"].shape[1], 1, head_dim)
    check_limits({"keys (B * S) for gradients": (key_rows.slots, INT32_MAX // 64)})
    shapes = {"query": query.shape, "key_value": (batch, *arrays["key_value"].shape[1:])}
    others = {"sinks": sinks_gradient(arrays)} if "sinks" in arrays else {}
    if _is_empty(arrays):
        return others | {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}

    sizes = {
        "statistics": heads * STATISTICS_BYTES,
        "d_scores": head_groups * padded_top_k // 16 * D_SCORE_BYTES,
    }
    budget = config.max_workspace_bytes
    check_budget(sum(sizes.values()) + 2 * ALIGNMENT, budget)
    most = min((budget - 2 * ALIGNMENT) // sum(sizes.values()), MAX_CHUNK_TOKENS)
    chunk_tokens = even_share(tokens, most)
    offsets = lay_out(**{name: chunk_tokens * size for name, size in sizes.items()})
    results = {f"d_{name}": jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    results["key_sums"] = scratch(key_rows.sum_bytes)
    entries = _key_split_entries(key_rows.queries, padded_top_k, slice_channels(head_dim))
    splits, slices = ceil_div(padded_top_k, entries), head_dim // slice_channels(head_dim)
    if splits > 1:
        arrays = arrays | {"token_indices": _sorted_lists(arrays)}
    gain = abs(scale) * arrays.get("scale_factor", 1.0)
    arrays = arrays | boosts_for_attention(arrays, arrays["key_value"], gain)
    program = Program(_operands(arrays, "output", "lse", "d_output", "d_lse"), results)
    program.add_workspace(offsets)
    at, row_kernels = program.places, RowKernels(program, target, dtype)
    params = _params(arrays, at, scale)._replace(
        d_output=at["d_output"],
        statistics=at["statistics"],
        d_scores=at["d_scores"],
        d_query=at["d_query"],
        key_sums=at["key_sums"],
        boosts=at.get("boosts"),
        row_factors=at.get("row_factors"),
    )

    program.zero(at["key_sums"], key_rows.sum_bytes)
    for first in range(0, tokens, chunk_tokens):
        count = min(chunk_tokens, tokens - first)
        chunk = params._replace(first_slot=first, slots=count)
        row_kernels.prepare(Rows(first, count, length, 1, heads, value_dim))
        program.launch(d_scores, count * head_groups, chunk)
        program.launch(queries, count * head_groups, chunk)
        split = chunk._replace(splits=splits, split_entries=entries)
        program.launch(keys, count * splits * slices, split)
    row_kernels.round(key_rows, at["key_sums"], at["d_key_value"], row_factors=params.row_factors)
    outputs = program.call()
    return others | {name: outputs[f"d_{name}"] for name in shapes}
