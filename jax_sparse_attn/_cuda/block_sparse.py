"""Launch block-sparse attention: planning, then the strays and the tiles of each round."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._checks import INT32_MAX
from .._config import Config
from .._kernels.signatures.forward import ROUND_WORDS
from . import decode
from .cache import PANEL, Cache
from .calls import (
    Arrays,
    attention_results,
    check_limits,
    check_scale,
    float_sinks,
    no_attention,
    positive_scale,
    present,
)
from .installed import Kernel
from .program import Place, Program, TensorMap
from .schedule import ZEROED_TABLES, Problem, Schedule, make_schedule
from .target import Target, Unsupported, find_target
from .workspace import ceil_div, scratch

MAX_GROUP = 64
MAX_TOP_K = 128
_KERNELS = ("plan_tiles", "plan_buckets", "plan_rounds", "plan_slabs")


def describe(
    arrays: Arrays, cache: Cache, target: Target, config: Config, block_size: int, scale: float
) -> tuple[Problem, dict[str, Any]]:
    """A call's sizes, and the features of the kernel variants that it needs."""
    query, top_k = arrays["query"], arrays["block_indices"].shape[-1]
    (batch, queries, heads, head_dim), kv_heads = query.shape, cache.kv_heads
    keys = cache.row_keys if cache.rows else 0
    features = dict(
        dtype=query.dtype.name, cache=cache.format, head_dim=head_dim, block_size=block_size
    )
    target.kernel("attend_tiles", **features)
    check_scale(scale)
    check_limits(
        {
            "query heads for each key-value head": (heads // kv_heads, MAX_GROUP),
            "entries in a list": (top_k, MAX_TOP_K),
            "query rows (B * T * N)": (batch * queries * heads, INT32_MAX // 2),
        }
    )
    partial = jnp.dtype(config.partial_dtype or query.dtype)
    if partial not in (query.dtype, jnp.float32):
        raise Unsupported(f"partial_dtype must be query's {query.dtype} or float32, got {partial}")
    sizes = (batch, queries, keys, kv_heads, heads // kv_heads, head_dim, top_k, block_size)
    return Problem(*sizes, partial.itemsize, target.family.tiling), features


def choose(target: Target, features: Mapping[str, Any]) -> dict[str, Kernel]:
    kernels = {name: target.kernel(name, **features) for name in ("attend_strays", "attend_tiles")}
    return kernels | {name: target.kernel(name) for name in _KERNELS}


def _shared_values(schedule: Schedule, places: dict[str, Place]) -> dict[str, Any]:
    """The kernel parameters that are the same in every launch, by name."""
    problem = schedule.problem
    heads, head_bytes = problem.kv_heads * problem.group, 2 * problem.head_dim
    # A stray costs about as much as half a crew's step. A step that few crews take idles the rest.
    half = ceil_div(problem.crew_tokens, 2)
    quorums = (half, problem.crew_tokens if problem.tiling.crews > 1 else half)
    return {
        **problem.values(),
        **places,
        **{name: places["workspace"].plus(at) for name, at in schedule.offsets().items()},
        "query_map": TensorMap(
            places["query"],
            dims=(problem.head_dim, heads, problem.batch * problem.queries),
            box=(PANEL, problem.group, problem.crew_tokens),
            strides=(head_bytes, heads * head_bytes),
        ),
        "crew_tokens": problem.crew_tokens,
        "crew_quorum": quorums[0] if schedule.has_strays else 1,
        "tile_quorum": quorums[1] if schedule.has_strays else 1,
        "head_tiles": schedule.head_tiles,
        "segment_tiles": schedule.segment_tiles,
        "buckets": schedule.buckets,
        "round_slabs": schedule.round_slabs,
        "wide_partials": problem.partial_bytes == 4,
    }


def _add_pass(
    program: Program,
    kernels: dict[str, Kernel],
    schedule: Schedule,
    first_segment: int,
    shared: dict[str, Any],
) -> None:
    problem = schedule.problem
    segments = min(schedule.pass_segments, schedule.segments - first_segment)
    tiles, rounds = segments * schedule.segment_tiles, schedule.rounds(segments)
    values: dict[str, Any] = shared | {
        "first_tile": first_segment * schedule.segment_tiles,
        "segments": segments,
        "tokens": tiles * problem.tile_tokens,
        "round_count": rounds,
    }

    def launch(name: str, blocks: int, **extra: Place) -> None:
        program.launch(kernels[name], blocks, values | extra)

    program.zero(values[ZEROED_TABLES[0]], list(schedule.offsets().values())[len(ZEROED_TABLES)])
    launch("plan_tiles", tiles)
    if schedule.has_strays:
        launch("plan_buckets", segments)
    launch("plan_rounds", 1)
    if schedule.has_strays:
        program.launch_threads(kernels["plan_slabs"], values["tokens"] * problem.top_k, values)
    for index in range(rounds):
        this_round = values["rounds"].plus(4 * ROUND_WORDS * index)
        if schedule.has_strays:
            launch("attend_strays", segments * schedule.segment_slabs, this_round=this_round)
        counter = values["tile_counter"].plus(4 * index)
        launch("attend_tiles", tiles, this_round=this_round, tile_counter=counter)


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
        for first_segment in range(0, schedule.segments, schedule.pass_segments):
            _add_pass(program, kernels, schedule, first_segment, values)
    results = program.call()
    return [results["output"], results["lse"]]
