"""Launch block-sparse attention for few queries: token by token, splitting lists if need be."""

from typing import Any

from .._kernels.cache.params import PIECE
from .._kernels.decode.params import MAX_SPLITS, WARPS
from .._kernels.params import reciprocal
from .problem import Problem
from .runtime.program import Program
from .runtime.target import Target
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out, scratch

MAX_QUERIES = 8  # for each sequence, on average
ENOUGH_CTAS = 264  # two for each SM of a large GPU


def add_decode(
    program: Program,
    target: Target,
    problem: Problem,
    features: dict[str, Any],
    values: dict[str, Any],
    budget: int,
) -> None:
    attend = target.kernel("attend_decode", **features | {"block_size": None})
    slots = problem.batch * problem.queries * problem.kv_heads
    work_items, rows = slots * ceil_div(problem.group, 16), slots * problem.group
    turns = ceil_div(problem.top_k * problem.block_size, PIECE * WARPS)
    affordable = (budget - 2 * ALIGNMENT) // (4 * rows * (problem.head_dim + 1))
    splits = max(1, min(ENOUGH_CTAS // work_items, MAX_SPLITS, turns, affordable))
    splits = even_share(turns, splits)
    values = values | problem.values() | {"splits": splits, "rows": rows}
    values |= {"heads": problem.kv_heads * problem.group}
    counts = {"batch_row": problem.batch, "token": slots // problem.kv_heads, "list": slots}
    values |= {f"per_{name}": reciprocal(work_items * splits // n) for name, n in counts.items()}
    values["per_warp_tile"] = reciprocal(splits)
    if splits == 1:
        unused = dict.fromkeys(("partials", "partial_lse"), values["lse"])
        program.launch(attend, work_items, values | unused)
        return
    offsets = lay_out(partials=4 * rows * splits * problem.head_dim, partial_lse=4 * rows * splits)
    workspace = program.add_result("workspace", scratch(offsets["end"]))
    values |= {name: workspace.plus(offset) for name, offset in offsets.items()}
    program.launch(attend, work_items * splits, values)
    merge = target.kernel("merge_splits", dtype=features["dtype"])
    program.launch_threads(merge, 32 * rows, values)
