"""Launch block-sparse prefill: planning, then the strays and the tiles of each round."""

from typing import Any

import jax.numpy as jnp

from .._kernels.prefill.params import ROUND_WORDS, AttendStrays, AttendTiles
from .cache import PANEL, Cache
from .prefill_plan import plan_chunk
from .prefill_schedule import make_schedule
from .problem import Problem
from .runtime.program import Place, Program, TensorMap
from .runtime.target import Target
from .splits import prefill_places


def _query_map(problem: Problem, query: Place, dtype: str) -> TensorMap:
    heads, head_bytes = (
        problem.kv_heads * problem.group,
        problem.head_dim * jnp.dtype(dtype).itemsize,
    )
    return TensorMap(
        query,
        dims=(head_bytes // 2, heads, problem.batch * problem.queries),
        box=(PANEL, problem.group, problem.consumer_tokens),
        strides=(head_bytes, heads * head_bytes),
    )


def add_prefill(
    program: Program,
    target: Target,
    problem: Problem,
    cache: Cache,
    scale_log2: float,
    budget: int,
    features: dict[str, Any],
    may_stray: bool,
) -> None:
    attend_strays = target.kernel("attend_strays", **features)
    attend_tiles = target.kernel("attend_tiles", **features)
    if problem.given is None:
        problem, may_stray = problem._replace(top_k=1), False
    schedule = make_schedule(problem, budget, may_stray)
    program.add_workspace(schedule.offsets())
    at = prefill_places(program.places)
    cache_params = cache.params(at, problem.block_size)
    counters = at["tile_counter"] if schedule.has_strays else at["rounds"].plus(8 * ROUND_WORDS)
    strays = AttendStrays(
        cache=cache_params,
        query=at["query"],
        partials=at["partials"],
        partial_lse=at["partial_lse"],
        this_round=at["rounds"],
        gathered_tiles=at["gathered_tiles"],
        gathered_tile_queries=at["gathered_tile_queries"],
        group=problem.group,
        consumer_tokens=problem.consumer_tokens,
        wide_partials=problem.partial_bytes == 4,
        scale_log2=scale_log2,
        scale_factor=at.get("scale_factor"),
    )
    for first in range(0, schedule.l2_groups, schedule.chunk_l2_groups):
        l2_groups = min(schedule.chunk_l2_groups, schedule.l2_groups - first)
        first_tile = first * schedule.l2_group_tiles
        plan_chunk(program, target, schedule, cache, first_tile, l2_groups)
        for index in range(schedule.rounds(l2_groups)):
            this_round = at["rounds"].plus(4 * ROUND_WORDS * index)
            if schedule.has_strays:
                ctas = l2_groups * schedule.l2_group_gathered_tiles
                program.launch(attend_strays, ctas, strays._replace(this_round=this_round))
            tiles = AttendTiles(
                cache=cache_params,
                query_map=_query_map(problem, at["query"], features["dtype"]),
                query=at["query"],
                sinks=at.get("sinks"),
                output=at["output"],
                lse=at["lse"],
                partials=at["partials"],
                partial_lse=at["partial_lse"],
                visible=at["visible"],
                hidden=at.get("hidden"),
                this_round=this_round,
                tile_counter=counters.plus(4 * index),
                spans=at["spans"],
                steps=at["steps"],
                stray_count=at["stray_count"],
                strays=at["strays"],
                queries=problem.queries,
                kv_heads=problem.kv_heads,
                group=problem.group,
                top_k=problem.top_k,
                consumer_tokens=problem.consumer_tokens,
                first_tile=first_tile,
                head_tiles=schedule.head_tiles,
                is_dense=problem.given is None,
                wide_partials=strays.wide_partials,
                scale_log2=scale_log2,
                scale_factor=strays.scale_factor,
            )
            program.launch(attend_tiles, l2_groups * schedule.l2_group_tiles, tiles)
