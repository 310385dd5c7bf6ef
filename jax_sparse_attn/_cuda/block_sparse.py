"""Send block-sparse attention to the prefill kernels, to the decode kernels, or to both."""

import jax
import jax.numpy as jnp

from .._base.config import Config
from ..reference.views import Views
from .cache import Cache
from .calls import LOG2_E, Arrays, attention_results, no_attention, positive_scale, present
from .decode import add_decode
from .prefill import add_prefill
from .problem import Problem, describe
from .routing import MAX_QUERIES, route
from .runtime.program import Program
from .runtime.target import Unsupported, find_target

FEW_KEYS = 1 << 18  # in a batch row's lists: decode reads them sooner than prefill has planned
LEAST_ROUTING_BYTES = 1 << 20  # of workspace, and 1 KB for each sequence


def _is_few(problem: Problem, sequences: int) -> bool:
    """Whether even a lone chunk of all the queries is best taken token by token."""
    keys = problem.queries * problem.top_k * problem.block_size
    return problem.queries <= MAX_QUERIES * (sequences if keys <= FEW_KEYS else 1)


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
    problem, features = describe(
        arrays, cache, target, config, block_size, scale, sequences, window
    )
    query, scale = positive_scale(arrays["query"], scale)
    if config.batch_invariant and cache.has_small_pages:
        raise Unsupported(
            f"batch_invariant needs a page_size of at least 16, got {cache.page_size}"
        )
    if problem.is_empty:
        return no_attention(query.shape, query.dtype)
    operands = (
        {"query": query} | present(arrays, "block_indices", "scale_factor") | cache.operands()
    )
    operands |= {name: x.astype(jnp.float32) for name, x in present(arrays, "sinks").items()}
    few, runs, routed_tokens = _is_few(problem, sequences), problem.batch * sequences, 0
    may_decode = cache.paged or problem.queries <= MAX_QUERIES * sequences
    if config.batch_invariant and few and sequences > 1:  # a tile for each token
        operands |= {n: x.repeat(problem.queries, 0) for n, x in present(operands, "sinks").items()}
        problem = problem._replace(batch=problem.batch * problem.queries, queries=1)
    prefills = config.batch_invariant or not (few or cache.has_small_pages)
    may_route = sequences > 1 and budget >= LEAST_ROUTING_BYTES + 1024 * runs
    if prefills and may_route and may_decode and not config.batch_invariant:
        routes = route(operands, MAX_QUERIES, runs)
        operands |= routes.for_prefill(operands) | {"decodes": routes.decodes.astype(jnp.int32)}
        routed_tokens = min(problem.batch * problem.queries, MAX_QUERIES * runs)

    program = Program(operands, attention_results(query.shape, query.dtype))
    shared = program, target, problem, features, cache, scale * LOG2_E, budget
    if prefills:
        add_prefill(*shared, may_stray=not config.batch_invariant)
    if routed_tokens or not prefills:
        add_decode(*shared, routed_tokens)
    results = program.call()
    return [results["output"], results["lse"]]
