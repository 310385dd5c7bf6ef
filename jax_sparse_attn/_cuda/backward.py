"""Launch the backward pass of block-sparse attention."""

import math

import jax
import jax.numpy as jnp

from .._base.config import Config
from .cache import Cache
from .calls import Arrays, float_sinks, present, sinks_gradient
from .gradients import pairs
from .gradients.cotangents import scale_for_attention
from .gradients.pair_schedule import PairCosts, make_pair_schedule
from .gradients.rounding import Rounding, key_sum_bytes
from .problem import describe
from .runtime.program import Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import scratch


def gradients(
    arrays: Arrays, config: Config, *, block_size: int, scale: float, sequences: int
) -> Arrays:
    target, query, cache = find_target(config), arrays["query"], Cache(arrays)
    if cache.paged or cache.format:
        kind = "paged" if cache.paged else "quantized"
        raise Unsupported(
            f"the kernels give no gradients through a {kind} cache, only through flat 16-bit keys"
        )
    problem, features = describe(arrays, cache, target, config, block_size, scale)
    attend = target.kernel("attend_backward", **features)
    prepare = target.kernel("prepare_rows", dtype=query.dtype.name)
    key_shape = (problem.batch, *arrays["key"].shape[1:])  # shared keys have a gradient for each
    shapes = {"query": query.shape, "key": key_shape, "value": key_shape}
    others = {"sinks": sinks_gradient(arrays)} if "sinks" in arrays else {}
    if problem.is_empty:
        return others | {name: jnp.zeros(shape, query.dtype) for name, shape in shapes.items()}

    row_bytes = 4 * problem.head_dim
    sum_bytes = key_sum_bytes(pairs.check_key_slots(problem), problem.head_dim)
    costs = PairCosts(
        problem.group * row_bytes, 2 * problem.group * row_bytes, work_item_gathered_tiles=(8, 64)
    )
    schedule = make_pair_schedule(
        problem, costs, config.deterministic_backward, config.max_workspace_bytes
    )
    results = {f"d_{n}": jax.ShapeDtypeStruct(shape, query.dtype) for n, shape in shapes.items()}
    results |= {name: scratch(sum_bytes) for name in ("key_sums", "value_sums")}
    results["workspace"] = scratch(schedule.offsets()["end"])
    names = ("query", "block_indices", "output", "lse", "d_output", "d_lse")
    arrays = scale_for_attention(arrays, arrays["value"])
    operands = present(arrays, *names, "scale_factor", "row_factors") | cache.operands()
    operands["sinks"] = float_sinks(arrays, problem.batch, query.shape[2])
    program = Program(operands, results)
    rounding = Rounding(program, target, query.dtype.name)
    shared = cache.values(program.places, block_size)
    shared |= {"has_sinks": "sinks" in arrays, "scale_log2": scale * math.log2(math.e)}

    program.zero(shared["key_sums"], sum_bytes)
    program.zero(shared["value_sums"], sum_bytes)
    for values in pairs.plan_chunks(program, target, schedule, shared):
        program.launch_threads(prepare, 8 * values["slots"] * problem.group, values)
        program.launch(attend, values["l2_group_count"] * schedule.l2_group_work_items, values)
        rounding.queries(values, "d_query", scale)
    rounding.keys(values, "key_sums", "d_key", scale)
    rounding.keys(values | {"scale_factor": None}, "value_sums", "d_value", 1.0)
    outputs = program.call()
    return others | {name: outputs[f"d_{name}"] for name in shapes}
