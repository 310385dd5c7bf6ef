"""Launch the backward pass, a chunk of queries at a time.

Its kernels see one flat cache, in which a second cache follows the first, and one sorted list.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..._base.checks import INT32_MAX
from ..._base.config import Config
from ..._kernels.gradients.params import STATISTICS_BYTES
from ..._kernels.token_sparse.params import (
    LIST_MULTIPLE,
    OWNER_BITS,
    SPAN_BYTES,
    AddEntries,
    KeySums,
    Pieces,
    SortLists,
    Source,
    Tokens,
)
from ..._kernels.variant import PORTABLE, SM90
from ..calls import Arrays, check_budget, check_limits, float_sinks, present, sinks_gradient
from ..gradients.cotangents import boosts_for_attention
from ..gradients.rows import RowKernels, Rows, round_params
from ..runtime.program import Place, Program
from ..runtime.target import Target, Unsupported
from ..runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out, scratch
from .caches import ListedCache
from .problem import Problem

MAX_CHUNK_LISTS = 1 << 16
L2_SUM_BYTES = 25 << 20  # of float32 sums in use at a time, which then stay in L2
LEAST_SPLIT_ENTRIES = 128  # each split reads Q and dO again
FEW_SPLITS = 8  # with more, reading Q and dO costs more than reading dS and P for each slice


def _key_sums(problem: Problem, target: Target, keys: int) -> KeySums:
    """Cut the sorted lists so that L2 holds the sums that all queries add to at a time."""
    width, channels, padded = problem.channels.width, problem.channels.slice, problem.padded_top_k

    def cut(together: int) -> KeySums:
        wanted = ceil_div(4 * channels * together * keys * problem.kv_heads, L2_SUM_BYTES)
        entries = max(LEAST_SPLIT_ENTRIES, LIST_MULTIPLE * ceil_div(padded, LIST_MULTIPLE * wanted))
        return KeySums(splits=ceil_div(padded, entries), split_entries=entries, together=together)

    shares_slopes = target.family == SM90 and 4 * width * keys <= FEW_SPLITS * L2_SUM_BYTES
    return cut(width // channels if shares_slopes else 1)


def _joined(problem: Problem) -> Arrays:
    """The operands of one flat cache."""
    arrays = problem.arrays
    if "extra_key_value" not in arrays:
        return present(arrays, "key_value", "key_row", "value")
    parts = [arrays[f"{x}key_value"][arrays[f"{x}key_row"]] for x in ("", "extra_")]
    rows = jnp.arange(problem.batch, dtype=jnp.int32)
    return {"key_value": jnp.concatenate(parts, 1), "key_row": rows}


def _parted(problem: Problem, d_rows: jax.Array) -> Arrays:
    if "value" in problem.arrays:
        return dict(zip(("key_value", "value"), jnp.split(d_rows, 2, -1), strict=True))
    parts = jnp.split(d_rows, [problem.caches[0].row_keys], 1)
    return {cache.name: part for cache, part in zip(problem.caches, parts, strict=False)}


def _chunk_lists(problem: Problem, config: Config, heads: int) -> tuple[int, dict[str, int]]:
    """The lists of a query chunk, and its tables. `heads` counts those that pad a list's groups."""
    padded = problem.padded_top_k
    sizes = {
        "sorted_lists": 4 * padded,
        "sorted_spans": SPAN_BYTES,
        "statistics": problem.group * STATISTICS_BYTES,
        "d_scores": 4 * heads * padded,
        "entry_sums": 4 * problem.channels.width * padded * config.deterministic_backward,
    }
    query_bytes, spare = problem.kv_heads * sum(sizes.values()), len(sizes) * ALIGNMENT
    check_budget(query_bytes + spare, config.max_workspace_bytes)
    most = min(MAX_CHUNK_LISTS, INT32_MAX // padded) // problem.kv_heads
    most = min((config.max_workspace_bytes - spare) // query_bytes, max(most, 1))
    lists = problem.kv_heads * even_share(problem.batch * problem.queries, most)
    return lists, lay_out(**{name: lists * size for name, size in sizes.items()})


def _from_list(params: Tokens, first: int, count: int) -> Tokens:
    """With the tables that are indexed by slot moved on."""

    def moved(source: Source) -> Source:
        lists = source.token_indices.plus(4 * first * source.top_k) if source.top_k else None
        return source._replace(token_indices=lists)

    return params._replace(
        first_slot=first,
        slots=count,
        spans=params.spans.plus(SPAN_BYTES * first),
        cache=moved(params.cache),
        extra=moved(params.extra),
    )


def _gradient_params(given: Tokens, cache: Source, at: Mapping[str, Place]) -> Tokens:
    return given._replace(
        spans=at["sorted_spans"],
        cache=cache._replace(token_indices=at["sorted_lists"], top_k=given.padded_top_k),
        extra=Source(),
        main_at=0,
        d_output=at["d_output"],
        statistics=at["statistics"],
        d_scores=at["d_scores"],
        d_query=at["d_query"],
        boosts=at.get("boosts"),
        row_factors=at.get("row_factors"),
    )


def gradients(arrays: Arrays, config: Config, **options: Any) -> Arrays:
    problem, query = Problem(arrays, **options), arrays["query"]
    if problem.quantized or present(arrays, "page_table", "extra_page_table"):
        raise Unsupported(
            "the gradient kernels take flat 16-bit caches, not pages or other formats"
        )
    target, (batch, _, heads, _) = problem.target(config), query.shape
    names = ["token_slopes", *["token_queries"] * (target.family != PORTABLE), "token_keys"]
    *walkers, key_kernel = (target.kernel(name, **problem.features()) for name in names)
    joined, width = _joined(problem), problem.channels.width
    keys, others = joined["key_value"].shape[1], {}
    rows = batch * keys * problem.kv_heads
    check_limits({"keys (B * S) for gradients": (rows, INT32_MAX // 64)})
    d_rows = jax.ShapeDtypeStruct((batch, keys, problem.kv_heads, width), query.dtype)
    if "sinks" in arrays:
        others["sinks"] = sinks_gradient(arrays)
    if problem.is_empty:
        return others | _parted(problem, jnp.zeros_like(d_rows)) | {"query": jnp.zeros_like(query)}

    starts = [arrays["key_start"], problem.caches[0].row_keys]
    operands = present(arrays, "query", "output", "lse", "d_output", "d_lse", "scale_factor")
    operands |= joined | {
        "spans": problem.spans(starts),
        "sinks": float_sinks(arrays, batch, heads),
    }
    for cache in problem.caches:
        operands |= cache.lists()
    gain = abs(problem.scale) * arrays.get("scale_factor", 1.0)
    operands |= boosts_for_attention(arrays, joined.get("value", joined["key_value"]), gain)
    results = {"d_query": jax.ShapeDtypeStruct(query.shape, query.dtype), "d_rows": d_rows}
    program = Program(operands, results | {"key_sums": scratch(4 * width * rows)})
    at, row_kernels = program.places, RowKernels(program, target, problem.dtype)
    given = problem.params(at, group_heads := problem.group_heads(target))
    chunk_lists, offsets = _chunk_lists(problem, config, given.head_groups * group_heads)
    program.add_workspace(offsets)
    params = _gradient_params(given, ListedCache(operands, "").params(at), at)
    plan = _key_sums(problem, target, keys)._replace(sums=at["key_sums"])
    if config.deterministic_backward:
        plan = _key_sums(problem, target, 1)._replace(sums=at["entry_sums"], by_entry=1)

    program.zero(at["key_sums"], 4 * width * rows)
    for first in range(0, problem.lists, chunk_lists):
        count = min(chunk_lists, problem.lists - first)
        chunk = params._replace(first_slot=first, slots=count, pieces=Pieces(count), key_sums=plan)
        tables = at["key_row"], keys, 1 / keys, at["sorted_lists"], at["sorted_spans"]
        sort = SortLists(_from_list(given, first, count), *tables)
        program.launch_threads(target.kernel("sort_lists"), 32 * count, sort)
        tokens = first // problem.kv_heads, count // problem.kv_heads
        row_kernels.prepare(Rows(*tokens, problem.queries, 1, heads, problem.value_dim))
        for kernel in walkers:  # persistent; a list is at most so many work items
            program.launch(kernel, count * max(given.head_groups, 2), chunk)
        program.launch(key_kernel, count * plan.splits * (width // problem.channels.slice), chunk)
        if config.deterministic_backward:
            add = AddEntries(chunk, at["key_sums"], 4 * width)
            program.launch_threads(target.kernel("add_entries"), 32 << OWNER_BITS, add)
    # As heads of 16 channels, whose pairs share a line, the sums have that kernel's layout.
    key_rows = Rows(0, rows, keys * problem.kv_heads, 1, width // 16, 16)
    rounding = round_params(key_rows, at["key_sums"], at["d_rows"], row_factors=params.row_factors)
    row_kernels.round(rounding)
    outputs = program.call()
    return others | _parted(problem, outputs["d_rows"]) | {"query": outputs["d_query"]}
