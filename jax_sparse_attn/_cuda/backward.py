"""Launch the backward pass of block-sparse attention."""

import jax
import jax.numpy as jnp

from .._base.config import Config
from .._kernels.backward.params import AttendBackward
from .cache import Cache
from .calls import LOG2_E, Arrays, float_sinks, present, sinks_gradient
from .gradients import pairs
from .gradients.cotangents import boosts_for_attention
from .gradients.pair_schedule import PairCosts, make_pair_schedule
from .gradients.row_work import has_row_work, row_work
from .gradients.rows import RowKernels, Rows, as_scheduled, round_params
from .narrow import stored_format
from .problem import describe
from .runtime.program import Program
from .runtime.target import Unsupported, find_target


def gradients(
    arrays: Arrays,
    config: Config,
    *,
    block_size: int,
    scale: float,
    sequences: int,
    window: int | None,
) -> Arrays:
    target, query, cache = find_target(config), arrays["query"], Cache(arrays)
    if cache.paged or cache.format:
        kind = "paged" if cache.paged else "quantized"
        raise Unsupported(
            f"the kernels give no gradients through a {kind} cache, only through flat 16-bit keys"
        )
    if stored_format(arrays, "query"):
        raise Unsupported("the kernels give no gradients with a quantized query")
    problem, features = describe(arrays, cache, target, config, block_size, scale, 1, window)
    attend = target.kernel("attend_backward", **features)
    key_shape = (problem.batch, *arrays["key"].shape[1:])  # shared keys have a gradient for each
    shapes = {"query": query.shape, "key": key_shape, "value": key_shape}
    others = {"sinks": sinks_gradient(arrays)} if "sinks" in arrays else {}
    if problem.is_empty:
        return others | {name: jnp.zeros(shape, query.dtype) for name, shape in shapes.items()}

    row_bytes = 4 * problem.head_dim
    pairs.check_key_slots(problem)
    key_rows = Rows.of_keys(problem.batch, problem.keys, problem.kv_heads, problem.head_dim)
    sum_bytes = problem.group * row_bytes
    # A pair's gradient is not scaled yet, so float16 could not hold it.
    rounds = (
        config.deterministic_backward and query.dtype == "bfloat16" and problem.partial_bytes == 2
    )
    tile_rows = target.family.tiling.rows
    costs = PairCosts(sum_bytes >> rounds, 2 * sum_bytes, (8, 64), tile_rows, rounds, 2 * row_bytes)
    schedule = make_pair_schedule(
        problem, costs, config.deterministic_backward, config.max_workspace_bytes
    )
    results = {f"d_{n}": jax.ShapeDtypeStruct(shape, query.dtype) for n, shape in shapes.items()}
    names = ("query", "block_indices", "output", "lse", "d_output", "d_lse")
    arrays = arrays | boosts_for_attention(arrays, arrays["value"])
    operands = present(arrays, *names, "scale_factor", "boosts", "row_factors") | cache.operands()
    operands["sinks"] = float_sinks(arrays, problem.batch, query.shape[2])
    program = Program(operands | pairs.joined_l2_groups(schedule, arrays), results)
    at, row_kernels = program.places, RowKernels(program, target, query.dtype.name)
    factors = at.get("scale_factor"), at.get("row_factors")

    inside = has_row_work(target, schedule)
    sums = key_rows, ("key_sums", "value_sums"), inside
    for rows, plan in pairs.plan_chunks(program, target, schedule, schedule.deterministic, *sums):
        rounding = round_params(rows, at["query_sums"], at["d_query"], scale, *factors)
        rounding = as_scheduled(rounding, at, schedule)
        if not inside:
            row_kernels.prepare(rows)
        params = AttendBackward(
            cache=cache.flat_params(at, problem.block_size),
            plan=plan,
            query=at["query"],
            d_output=at["d_output"],
            statistics=at["statistics"],
            query_sums=at["query_sums"],
            key_sums=at["key_sums"],
            value_sums=at["value_sums"],
            has_sinks="sinks" in arrays,
            scale_log2=scale * LOG2_E,
            scale_factor=at.get("scale_factor"),
            boosts=at.get("boosts"),
            row_work=row_work(at, schedule, rows, rounding, inside),
        )
        program.launch(attend, plan.l2_group_count * plan.l2_group_work_items, params)
        if not inside:
            row_kernels.round(rounding)
    row_kernels.round(round_params(key_rows, at["key_sums"], at["d_key"], scale, *factors))
    row_kernels.round(round_params(key_rows, at["value_sums"], at["d_value"]))
    outputs = program.call()
    return others | {name: outputs[f"d_{name}"] for name in shapes}
