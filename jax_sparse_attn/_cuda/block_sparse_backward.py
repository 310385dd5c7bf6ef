"""Launch the backward pass of block-sparse attention."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from .._config import Config
from . import pairs
from .block_sparse import block_maps, describe, kernel_operands
from .calls import Arrays
from .pair_schedule import make_pair_schedule
from .program import Program
from .target import find_target
from .workspace import scratch


def sinks_gradient(arrays: Arrays) -> jax.Array:
    """[B, N]. XLA drops it where nothing asks for it."""
    sinks, lse = arrays["sinks"], arrays["lse"]
    delta = (arrays["output"].astype(jnp.float32) * arrays["d_output"].astype(jnp.float32)).sum(-1)
    lost = jax.nn.sigmoid(sinks[:, None].astype(jnp.float32) - lse)
    return -jnp.where(lse == -jnp.inf, 0, lost * delta).sum(1).astype(sinks.dtype)


def gradients(arrays: Arrays, config: Config, *, block_size: int, scale: float) -> Arrays:
    target, query = find_target(config), arrays["query"]
    problem, features = describe(arrays, target, config, block_size, scale)
    attend = target.kernel("attend_backward", **features)
    prepare, rounding = (
        target.kernel(name, dtype=query.dtype.name) for name in ("prepare_rows", "round_gradients")
    )
    key_shape = (problem.batch, *arrays["key"].shape[1:])  # shared keys have a gradient for each
    shapes = {"query": query.shape, "key": key_shape, "value": key_shape}
    others = {"sinks": sinks_gradient(arrays)} if "sinks" in arrays else {}
    if problem.is_empty:
        return others | {name: jnp.zeros(shape, query.dtype) for name, shape in shapes.items()}

    row_bytes = 4 * problem.head_dim
    key_sum_bytes = (pairs.check_key_slots(problem) + 1) * row_bytes
    schedule = make_pair_schedule(
        problem,
        problem.group * row_bytes,
        config.deterministic_backward,
        config.max_workspace_bytes,
    )
    results = {f"d_{n}": jax.ShapeDtypeStruct(shape, query.dtype) for n, shape in shapes.items()}
    results |= {name: scratch(key_sum_bytes) for name in ("key_sums", "value_sums")}
    results["workspace"] = scratch(schedule.offsets()["end"])
    saved = {name: arrays[name] for name in ("output", "lse", "d_output", "d_lse")}
    program = Program(kernel_operands(arrays) | saved, results)
    places = program.places
    shared: dict[str, Any] = places | block_maps(problem, arrays["key"], places)
    shared |= {"has_sinks": "sinks" in arrays, "scale_log2": scale * math.log2(math.e)}

    program.zero(places["key_sums"], key_sum_bytes)
    program.zero(places["value_sums"], key_sum_bytes)
    for values in pairs.plan_passes(program, target, schedule, shared):
        program.launch_threads(prepare, 8 * values["slots"] * problem.group, values)
        program.launch(attend, values["segment_count"] * schedule.segment_items, values)
        sums = dict(sums=values["query_sums"], gradient=places["d_query"], scale=scale)
        pairs.round_sums(program, rounding, values, **sums)
    for name, factor in (("key", scale), ("value", 1.0)):
        sums = dict(sums=places[f"{name}_sums"], gradient=places[f"d_{name}"], scale=factor)
        pairs.round_sums(program, rounding, values, **sums, **pairs.key_rounding(problem))
    outputs = program.call()
    return others | {name: outputs[f"d_{name}"] for name in shapes}
