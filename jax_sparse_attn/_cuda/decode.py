"""Launch block-sparse attention for few queries: token by token, splitting lists if need be."""

from typing import Any

from .._kernels.cache.params import PIECE, Cache
from .._kernels.decode.params import MAX_SPLITS, WARPS, AttendDecode, MergeSplits
from .._kernels.params import reciprocal
from .problem import Problem
from .runtime.program import Program
from .runtime.target import Target
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out

MAX_QUERIES = 8  # for each sequence, on average
ENOUGH_CTAS = 264  # two for each SM of a large GPU


def add_decode(
    program: Program,
    target: Target,
    problem: Problem,
    features: dict[str, Any],
    cache: Cache,
    scale_log2: float,
    budget: int,
) -> None:
    attend = target.kernel("attend_decode", **features | {"block_size": None})
    slots = problem.batch * problem.queries * problem.kv_heads
    work_items, rows = slots * ceil_div(problem.group, 16), slots * problem.group
    turns = ceil_div(problem.top_k * problem.block_size, PIECE * WARPS)
    affordable = (budget - 2 * ALIGNMENT) // (4 * rows * (problem.head_dim + 1))
    splits = max(1, min(ENOUGH_CTAS // work_items, MAX_SPLITS, turns, affordable))
    splits = even_share(turns, splits)
    if splits > 1:
        parts = rows * splits
        program.add_workspace(lay_out(partials=4 * parts * problem.head_dim, partial_lse=4 * parts))
    at, ctas = program.places, work_items * splits
    params = AttendDecode(
        cache=cache,
        query=at["query"],
        block_indices=at["block_indices"],
        key_start=at["key_start"],
        visible=at["visible"],
        sinks=at.get("sinks"),
        output=at["output"],
        lse=at["lse"],
        partials=at.get("partials"),
        partial_lse=at.get("partial_lse"),
        per_batch_row=reciprocal(ctas // problem.batch),
        per_token=reciprocal(ctas // (problem.batch * problem.queries)),
        per_list=reciprocal(ctas // slots),
        per_warp_tile=reciprocal(splits),
        kv_heads=problem.kv_heads,
        group=problem.group,
        top_k=problem.top_k,
        block_shift=problem.block_shift,
        splits=splits,
        has_sinks="sinks" in at,
        scale_log2=scale_log2,
        scale_factor=at.get("scale_factor"),
    )
    program.launch(attend, ctas, params)
    if splits > 1:
        merge = MergeSplits(
            partials=params.partials,
            partial_lse=params.partial_lse,
            sinks=params.sinks,
            output=params.output,
            lse=params.lse,
            rows=rows,
            queries=problem.queries,
            heads=problem.kv_heads * problem.group,
            head_dim=problem.head_dim,
            splits=splits,
            has_sinks=params.has_sinks,
        )
        kernel = target.kernel("merge_splits", dtype=features["dtype"])
        program.launch_threads(kernel, 32 * rows, merge)
