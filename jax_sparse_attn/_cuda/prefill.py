"""Launch block-sparse prefill: planning, then the strays and the tiles of each round."""

from collections.abc import Mapping
from typing import Any

from .._kernels.prefill.params import ROUND_WORDS
from .cache import PANEL
from .prefill_schedule import ZEROED_TABLES, Schedule
from .runtime.installed import Kernel
from .runtime.program import Place, Program, TensorMap
from .runtime.target import Target
from .runtime.workspace import ceil_div

_KERNELS = ("plan_tiles", "plan_buckets", "plan_rounds", "plan_slabs")


def choose(target: Target, features: Mapping[str, Any]) -> dict[str, Kernel]:
    kernels = {name: target.kernel(name, **features) for name in ("attend_strays", "attend_tiles")}
    return kernels | {name: target.kernel(name) for name in _KERNELS}


def _shared_values(schedule: Schedule, places: dict[str, Place]) -> dict[str, Any]:
    """The kernel parameters that are the same in every launch, by name."""
    problem = schedule.problem
    heads, head_bytes = problem.kv_heads * problem.group, 2 * problem.head_dim
    # A stray costs about as much as half a consumer's step. A step that few consumers take idles
    # the rest.
    half = ceil_div(problem.consumer_tokens, 2)
    quorums = (half, problem.consumer_tokens if problem.tiling.consumers > 1 else half)
    return {
        **problem.values(),
        **places,
        **{name: places["workspace"].plus(at) for name, at in schedule.offsets().items()},
        "query_map": TensorMap(
            places["query"],
            dims=(problem.head_dim, heads, problem.batch * problem.queries),
            box=(PANEL, problem.group, problem.consumer_tokens),
            strides=(head_bytes, heads * head_bytes),
        ),
        "consumer_tokens": problem.consumer_tokens,
        "consumer_quorum": quorums[0] if schedule.has_strays else 1,
        "tile_quorum": quorums[1] if schedule.has_strays else 1,
        "head_tiles": schedule.head_tiles,
        "l2_group_tiles": schedule.l2_group_tiles,
        "buckets": schedule.buckets,
        "round_gathered_tiles": schedule.round_gathered_tiles,
        "wide_partials": problem.partial_bytes == 4,
    }


def _add_chunk(
    program: Program,
    kernels: dict[str, Kernel],
    schedule: Schedule,
    first_l2_group: int,
    shared: dict[str, Any],
) -> None:
    problem = schedule.problem
    l2_groups = min(schedule.chunk_l2_groups, schedule.l2_groups - first_l2_group)
    tiles, rounds = l2_groups * schedule.l2_group_tiles, schedule.rounds(l2_groups)
    values: dict[str, Any] = shared | {
        "first_tile": first_l2_group * schedule.l2_group_tiles,
        "l2_groups": l2_groups,
        "tokens": tiles * problem.tile_tokens,
        "round_count": rounds,
    }

    def launch(name: str, ctas: int, **extra: Place) -> None:
        program.launch(kernels[name], ctas, values | extra)

    program.zero(values[ZEROED_TABLES[0]], list(schedule.offsets().values())[len(ZEROED_TABLES)])
    launch("plan_tiles", tiles)
    if schedule.has_strays:
        launch("plan_buckets", l2_groups)
    launch("plan_rounds", 1)
    if schedule.has_strays:
        program.launch_threads(kernels["plan_slabs"], values["tokens"] * problem.top_k, values)
    for index in range(rounds):
        this_round = values["rounds"].plus(4 * ROUND_WORDS * index)
        if schedule.has_strays:
            launch(
                "attend_strays", l2_groups * schedule.l2_group_gathered_tiles, this_round=this_round
            )
        counter = values["tile_counter"].plus(4 * index)
        launch("attend_tiles", tiles, this_round=this_round, tile_counter=counter)
