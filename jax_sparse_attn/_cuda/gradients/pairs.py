"""Launch the planning that all key-stationary gradient kernels share."""

from collections.abc import Iterator

from ..._base.checks import INT32_MAX
from ..._kernels.gradients.params import CountPairs, OrderPairs, PlacePairs, Plan, PlanItems
from ..calls import check_limits
from ..problem import Problem
from ..runtime.program import Program
from ..runtime.target import Target
from ..runtime.workspace import ceil_div
from .pair_schedule import PairSchedule
from .rows import Rows


def check_key_slots(problem: Problem) -> None:
    slots = problem.batch * problem.kv_heads * problem.keys
    check_limits({"keys (B * S * K) for gradients": (slots, INT32_MAX // 16)})


def plan_chunks(
    program: Program, target: Target, schedule: PairSchedule, per_entry: bool
) -> Iterator[tuple[Rows, Plan]]:
    """Plan each query chunk, and then yield it. With `per_entry`, each has sums of its own."""
    problem, offsets = schedule.problem, schedule.offsets()
    program.add_workspace(offsets)
    at, total = program.places, problem.batch * problem.kv_heads * problem.queries
    for first in range(0, total, schedule.chunk_slots):
        slots = min(schedule.chunk_slots, total - first)
        rows = Rows(
            first, slots, problem.queries, problem.kv_heads, problem.group, problem.head_dim
        )
        program.zero(at["l2_groups"], offsets["work_items"])
        _find_pairs(program, target, schedule, rows, per_entry)
        if schedule.costs.sum_bytes and not schedule.deterministic:
            program.zero(at["query_sums"], (slots + 1) * schedule.costs.sum_bytes)
        plan = Plan(
            buckets=at["buckets"],
            l2_groups=at["l2_groups"],
            work_items=at["work_items"],
            pairs=at["pairs"],
            l2_group_count=ceil_div(slots, schedule.l2_group_slots),
            l2_group_work_items=schedule.l2_group_work_items,
            group=problem.group,
            deterministic=schedule.deterministic,
            rounds_pairs=schedule.costs.rounds_pairs,
        )
        yield rows, plan


def _find_pairs(
    program: Program, target: Target, schedule: PairSchedule, rows: Rows, per_entry: bool
) -> None:
    problem, at = schedule.problem, program.places
    count = CountPairs(
        lists=problem.lists(at),
        key_start=at["key_start"],
        visible=at["visible"],
        buckets=at["buckets"],
        places=at["places"],
        first_slot=rows.first_slot,
        slots=rows.slots,
        queries=problem.queries,
        keys=problem.keys,
        kv_heads=problem.kv_heads,
        top_k=problem.top_k,
        block_shift=problem.block_shift,
        l2_group_slots=schedule.l2_group_slots,
        l2_group_buckets=schedule.l2_group_buckets,
    )
    cut = PlanItems(
        buckets=at["buckets"],
        l2_groups=at["l2_groups"],
        work_items=at["work_items"],
        bucket_count=ceil_div(rows.slots, schedule.l2_group_slots) * schedule.l2_group_buckets,
        keys=problem.keys,
        kv_heads=problem.kv_heads,
        top_k=problem.top_k,
        l2_group_slots=schedule.l2_group_slots,
        l2_group_buckets=schedule.l2_group_buckets,
        l2_group_work_items=schedule.l2_group_work_items,
        work_item_pairs=schedule.work_item_pairs,
    )
    place = PlacePairs(
        lists=problem.lists(at),
        visible=at["visible"],
        buckets=at["buckets"],
        places=at["places"],
        pairs=at["pairs"],
        pair_entries=at["pair_entries"] if schedule.deterministic else None,
        first_slot=rows.first_slot,
        slots=rows.slots,
        queries=problem.queries,
        kv_heads=problem.kv_heads,
        group=problem.group,
        top_k=problem.top_k,
        block_shift=problem.block_shift,
        per_entry=per_entry,
        deterministic=schedule.deterministic,
    )
    entries = rows.slots * problem.top_k
    program.launch_threads(target.kernel("count_pairs"), entries, count)
    program.launch_threads(target.kernel("plan_items"), cut.bucket_count, cut)
    program.launch_threads(target.kernel("place_pairs"), entries, place)
    if schedule.deterministic:
        order = OrderPairs(at["buckets"], at["l2_groups"], at["places"], at["pair_entries"])
        program.launch_threads(target.kernel("order_pairs"), entries, order)
        program.launch_threads(target.kernel("place_pairs"), entries, place)
