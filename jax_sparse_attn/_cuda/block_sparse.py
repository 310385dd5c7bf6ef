"""Send block-sparse attention to the prefill kernels or to the decode kernels."""

import jax

from .._base.config import Config
from . import decode
from .cache import Cache
from .calls import (
    LOG2_E,
    Arrays,
    attention_results,
    float_sinks,
    no_attention,
    positive_scale,
    present,
)
from .prefill import add_prefill
from .problem import describe
from .runtime.program import Program
from .runtime.target import find_target


def attend(
    arrays: Arrays, config: Config, *, block_size: int, scale: float, sequences: int
) -> list[jax.Array]:
    """Return the output and the lse, or raise Unsupported. `sequences` share a batch row."""
    target, cache = find_target(config), Cache(arrays)
    problem, features = describe(arrays, cache, target, config, block_size, scale)
    query, scale = positive_scale(arrays["query"], scale)
    if problem.is_empty:
        return no_attention(query.shape, query.dtype)
    operands = {"query": query, "block_indices": arrays["block_indices"]} | cache.operands()
    operands |= present(arrays, "scale_factor")
    few = problem.queries <= decode.MAX_QUERIES * sequences
    if "sinks" in arrays or not few:  # filling them would cost a decode step another launch
        operands["sinks"] = float_sinks(arrays, problem.batch, query.shape[2])
    program = Program(operands, attention_results(query.shape, query.dtype))
    add = decode.add_decode if few else add_prefill
    cache_params, budget = cache.params(program.places, block_size), config.max_workspace_bytes
    add(program, target, problem, features, cache_params, scale * LOG2_E, budget)
    results = program.call()
    return [results["output"], results["lse"]]
