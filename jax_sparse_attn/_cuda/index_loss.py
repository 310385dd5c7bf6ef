"""Launch the indexer's loss and its gradients, on the planning of attention's backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from .._config import Config
from . import pairs
from .block_sparse import describe
from .cache import Cache
from .calls import Arrays, check_scale
from .pair_schedule import PairCosts, make_pair_schedule
from .program import Program
from .target import Unsupported, find_target
from .workspace import scratch

_OPERANDS = ("query", "index_query", "index_key", "teacher_lse", "student_lse", "block_indices")


def _run(
    arrays: Arrays, config: Config, *, block_size: int, scale: float, index_scale: float
) -> Arrays | None:
    """The gradients if there is a cotangent, otherwise each entry's loss; None for no work."""
    target, cache, backward = find_target(config), Cache(arrays), "d_loss" in arrays
    teacher, features = describe(arrays, cache, target, config, block_size, scale)
    index_query, index_dim = arrays["index_query"], arrays["index_query"].shape[-1]
    kernel = target.kernel("index_loss", **features, index_dim=index_dim)
    check_scale(index_scale)
    if index_query.dtype != (dtype := arrays["query"].dtype):
        raise Unsupported(
            f"the kernels take index_query of query's {dtype}, got {index_query.dtype}"
        )
    if backward and config.deterministic_backward:
        raise Unsupported("the loss's gradient kernels cannot honour deterministic_backward")
    if teacher.is_empty:
        return None

    problem = teacher._replace(group=1, head_dim=index_dim)
    key_sum_bytes = (pairs.check_key_slots(problem) + 1) * 4 * index_dim
    costs = PairCosts(
        4 * index_dim * backward, 2 * teacher.group * teacher.head_dim + 6 * index_dim, (1, 4)
    )
    schedule = make_pair_schedule(problem, costs, False, config.max_workspace_bytes)
    results = {"workspace": scratch(schedule.offsets()["end"])}
    operands = {
        name: arrays[name] for name in _OPERANDS + ("d_loss",) * backward
    } | cache.operands()
    if backward:
        shapes = {
            "index_query": index_query.shape,
            "index_key": (problem.batch, *arrays["index_key"].shape[1:]),
        }
        results |= {
            f"d_{name}": jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()
        }
        results["key_sums"] = scratch(key_sum_bytes)
    else:
        results["losses"] = jax.ShapeDtypeStruct(arrays["block_indices"].shape, jnp.float32)
    program = Program(operands, results)
    places, rounding = program.places, target.kernel("round_gradients", dtype=dtype.name)
    shared: dict[str, Any] = (
        dict.fromkeys(("losses", "d_loss", "key_sums"), places["workspace"]) | places
    )
    shared |= dict(teacher_heads=teacher.group, backward=backward, per_entry=not backward)
    shared["teacher_scale_log2"], shared["student_scale_log2"] = (
        x * math.log2(math.e) for x in (scale, index_scale)
    )

    zeroed = "key_sums" if backward else "losses"
    program.zero(places[zeroed], key_sum_bytes if backward else 4 * results["losses"].size)
    for values in pairs.plan_passes(program, target, schedule, shared):
        program.launch(kernel, values["segment_count"] * schedule.segment_items, values)
        if backward:
            sums = dict(sums=values["query_sums"], gradient=places["d_index_query"])
            pairs.round_sums(program, rounding, values, **sums, scale=index_scale)
    if backward:
        sums = dict(sums=places["key_sums"], gradient=places["d_index_key"], scale=index_scale)
        pairs.round_sums(
            program,
            rounding,
            values,
            **sums,
            **pairs.key_rounding(problem.batch, problem.kv_heads, problem.keys),
        )
    return program.call()


def loss(arrays: Arrays, config: Config, **options: Any) -> list[jax.Array]:
    if results := _run(arrays, config, **options):
        return [results["losses"].sum(-1)]
    return [jnp.zeros(arrays["index_query"].shape[:3], jnp.float32)]


def gradients(arrays: Arrays, config: Config, **options: Any) -> Arrays:
    results, batch = _run(arrays, config, **options), len(arrays["index_query"])
    return {
        name: results[f"d_{name}"] if results else jnp.zeros((batch, *x.shape[1:]), x.dtype)
        for name, x in arrays.items()
        if name in ("index_query", "index_key")
    }
