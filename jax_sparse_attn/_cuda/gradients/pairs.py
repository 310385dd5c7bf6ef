"""Launch the planning that all key-stationary gradient kernels share."""

from collections.abc import Iterator
from typing import Any

from ..._base.checks import INT32_MAX
from ..calls import check_limits
from ..problem import Problem
from ..runtime.program import Program
from ..runtime.target import Target
from ..runtime.workspace import ceil_div
from .pair_schedule import PairSchedule


def check_key_slots(problem: Problem) -> int:
    slots = problem.batch * problem.kv_heads * problem.keys
    check_limits({"keys (B * S * K) for gradients": (slots, INT32_MAX // 16)})
    return slots


def plan_chunks(
    program: Program, target: Target, schedule: PairSchedule, shared: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Plan each query chunk, and then yield its kernel parameters. `shared` holds the buffers."""
    problem, offsets = schedule.problem, schedule.offsets()
    total = problem.batch * problem.kv_heads * problem.queries
    sizes = (
        "l2_group_slots",
        "l2_group_buckets",
        "l2_group_work_items",
        "work_item_pairs",
        "parts",
    )
    values = shared | problem.values() | {name: getattr(schedule, name) for name in sizes}
    values |= {name: shared["workspace"].plus(offset) for name, offset in offsets.items()}
    values = dict.fromkeys(("per_entry", "deterministic"), schedule.deterministic) | values
    for first in range(0, total, schedule.chunk_slots):
        slots = min(schedule.chunk_slots, total - first)
        l2_groups, entries = ceil_div(slots, schedule.l2_group_slots), slots * problem.top_k
        buckets = l2_groups * schedule.l2_group_buckets
        values |= dict(
            first_slot=first, slots=slots, l2_group_count=l2_groups, bucket_count=buckets
        )
        program.zero(values["l2_groups"], offsets["work_items"])
        steps = [("count_pairs", entries), ("plan_items", buckets), ("place_pairs", entries)]
        steps += [("order_pairs", entries), ("place_pairs", entries)] * schedule.deterministic
        for name, threads in steps:
            program.launch_threads(target.kernel(name), threads, values)
        if schedule.costs.sum_bytes and not schedule.deterministic:
            program.zero(values["query_sums"], (slots + 1) * schedule.costs.sum_bytes)
        yield values
