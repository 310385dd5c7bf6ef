"""Send block-sparse attention to the prefill kernels or to the decode kernels."""

import math

import jax

from .._base.config import Config
from . import decode
from .cache import Cache
from .calls import Arrays, attention_results, float_sinks, no_attention, positive_scale, present
from .prefill import _add_chunk, _shared_values, choose
from .prefill_schedule import make_schedule
from .problem import describe
from .runtime.program import Program
from .runtime.target import find_target
from .runtime.workspace import scratch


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
    values = {"sinks": program.places["query"]} | cache.values(program.places, block_size)
    values |= {"scale_log2": scale * math.log2(math.e), "has_sinks": "sinks" in arrays}
    if few:
        decode.add_decode(program, target, problem, features, values, config.max_workspace_bytes)
    else:
        kernels = choose(target, features)
        schedule = make_schedule(problem, config.max_workspace_bytes)
        program.add_result("workspace", scratch(schedule.workspace_bytes))
        values |= _shared_values(schedule, program.places)
        for first_l2_group in range(0, schedule.l2_groups, schedule.chunk_l2_groups):
            _add_chunk(program, kernels, schedule, first_l2_group, values)
    results = program.call()
    return [results["output"], results["lse"]]
