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


def plan_passes(
    program: Program, target: Target, schedule: PairSchedule, shared: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Plan each pass, and then yield its kernel parameters. `shared` holds the buffers."""
    problem, offsets = schedule.problem, schedule.offsets()
    total = problem.batch * problem.kv_heads * problem.queries
    sizes = ("segment_slots", "segment_buckets", "segment_items", "item_pairs", "parts")
    values = shared | problem.values() | {name: getattr(schedule, name) for name in sizes}
    values |= {name: shared["workspace"].plus(offset) for name, offset in offsets.items()}
    values = dict.fromkeys(("per_entry", "deterministic"), schedule.deterministic) | values
    for first in range(0, total, schedule.pass_slots):
        slots = min(schedule.pass_slots, total - first)
        segments, entries = ceil_div(slots, schedule.segment_slots), slots * problem.top_k
        buckets = segments * schedule.segment_buckets
        values |= dict(first_slot=first, slots=slots, segment_count=segments, bucket_count=buckets)
        program.zero(values["segments"], offsets["items"])
        steps = [("count_pairs", entries), ("plan_items", buckets), ("place_pairs", entries)]
        steps += [("order_pairs", entries), ("place_pairs", entries)] * schedule.deterministic
        for name, threads in steps:
            program.launch_threads(target.kernel(name), threads, values)
        if schedule.costs.sum_bytes and not schedule.deterministic:
            program.zero(values["query_sums"], (slots + 1) * schedule.costs.sum_bytes)
        yield values
