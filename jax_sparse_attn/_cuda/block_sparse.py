"""Send block-sparse attention to the prefill kernels, to the decode kernels, or to both."""

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from ..reference.block_sparse import output_dtype
from ..reference.views import Views
from .cache import Cache
from .calls import LOG2_E, Arrays, attention_results, no_attention, positive_scale, present
from .decode import add_decode
from .key_parts import count_parts, merge_parts, part_bytes, split_keys
from .narrow import stored_format, with_wide_query
from .prefill import add_prefill
from .problem import Problem, describe
from .routing import MAX_QUERIES, route
from .runtime.program import Program
from .runtime.target import Unsupported, find_target

FEW_KEYS = 1 << 18  # in a batch row's lists: decode reads them sooner than prefill has planned
LEAST_ROUTING_BYTES = 1 << 20  # of workspace, and 1 KB for each sequence
# Of queries and keys: the products for each row of a cache, and in all, that make up for a copy.
COPY_PRODUCTS, LEAST_COPY_PRODUCTS = 1 << 13, 1 << 28


def _is_few(problem: Problem, sequences: int) -> bool:
    """Whether even a lone chunk of all the queries is best taken token by token."""
    keys = problem.queries * problem.top_k * problem.block_size
    return problem.queries <= MAX_QUERIES * (sequences if keys <= FEW_KEYS else 1)


def _copy_bytes(problem: Problem, cache: Cache, budget: int) -> int:
    """Those of a 16-bit copy, where that is faster than dequantizing a block at each use; or 0."""
    rows = problem.batch * problem.keys * problem.kv_heads
    keys = min(problem.top_k * problem.block_size, problem.keys)
    products = problem.batch * problem.queries * problem.kv_heads * problem.group * keys
    pays = products >= max(COPY_PRODUCTS * rows, LEAST_COPY_PRODUCTS)
    size = 4 * rows * problem.head_dim
    return size if cache.format and pays and 4 * size <= budget and cache.rows <= INT32_MAX else 0


def attend(
    arrays: Arrays,
    config: Config,
    *,
    block_size: int,
    scale: float,
    sequences: int,
    window: int | None,
    views: Views = (),
) -> list[jax.Array]:
    """Return the output and the lse, or raise Unsupported. `sequences` share a batch row."""
    target, cache, budget = find_target(config), Cache(arrays, views), config.max_workspace_bytes
    given, arrays = arrays, with_wide_query(arrays, scale)
    problem, features = describe(
        arrays, cache, target, config, block_size, scale, sequences, window
    )
    if config.batch_invariant and cache.has_small_pages:
        raise Unsupported(
            f"batch_invariant needs a page_size of at least 16, got {cache.page_size}"
        )
    if problem.is_empty:
        return no_attention(arrays["query"].shape, output_dtype(given["query"]))
    few, runs, routed_tokens = _is_few(problem, sequences), problem.batch * sequences, 0
    may_decode = cache.paged or problem.queries <= MAX_QUERIES * sequences
    prefills = config.batch_invariant or not (few or cache.has_small_pages)
    may_route = sequences > 1 and budget >= LEAST_ROUTING_BYTES + 1024 * runs
    is_routed = prefills and may_route and may_decode and not config.batch_invariant
    narrow = features | {"dtype": given["query"].dtype.name}
    is_narrow = stored_format(given, "query") == cache.format == "fp8" and prefills
    is_narrow = is_narrow and target.has_kernel("attend_tiles", dtype=narrow["dtype"])
    may_copy = prefills and not (is_routed or is_narrow or config.batch_invariant)
    if may_copy and (size := _copy_bytes(problem, cache, budget)):
        arrays = cache.dequantized(arrays["query"].dtype, scale)
        cache, features, budget = Cache(arrays), features | {"cache": None}, budget - size

    query, positive = positive_scale(arrays["query"], scale)
    operands = {"query": query} | present(arrays, "block_indices", "scale_factor")
    operands |= cache.operands()
    operands |= {name: x.astype(jnp.float32) for name, x in present(arrays, "sinks").items()}
    if is_narrow:  # the kernels give the keys all signs
        sign = jnp.sign(given.get("query_scale", 1.0)) * round(scale / positive)
        operands["prefill_key_scale"] = (operands["key_scale"] * sign).astype(jnp.float32)
        operands["prefill_query" if is_routed else "query"] = given["query"]
    if config.batch_invariant and few and sequences > 1:  # a tile for each token
        operands |= {n: x.repeat(problem.queries, 0) for n, x in present(operands, "sinks").items()}
        problem = problem._replace(batch=problem.batch * problem.queries, queries=1)
    if is_routed:
        routes = route(operands, MAX_QUERIES, runs)
        operands |= routes.for_prefill(operands) | {"decodes": routes.decodes.astype(jnp.int32)}
        routed_tokens = min(problem.batch * problem.queries, MAX_QUERIES * runs)
    parts = count_parts(problem, config) if prefills else 1
    if parts > 1:
        operands = split_keys(operands, parts, problem.block_size)
        budget -= parts * part_bytes(problem)

    shape = (parts * len(query), *query.shape[1:])
    program = Program(operands, attention_results(shape, query.dtype))
    shared = cache, positive * LOG2_E, budget
    if prefills:
        stacked = problem._replace(batch=parts * problem.batch)
        variant = narrow if is_narrow else features
        add_prefill(program, target, stacked, *shared, variant, not config.batch_invariant)
    if is_routed or not prefills:
        add_decode(program, target, problem, *shared, features, routed_tokens)
    results = program.call()
    output, lse = results["output"], results["lse"]
    if parts > 1:
        output, lse = merge_parts(output, lse, parts, arrays, config)
    return [output.astype(output_dtype(given["query"])), lse]
