"""Launch the indexer's loss and its gradients, on the planning of attention's backward pass.

One kernel gives the gradients if there is a cotangent, and otherwise each entry's loss.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base.config import Config
from .cache import Cache
from .calls import Arrays, check_scale, present
from .gradients import pairs
from .gradients.cotangents import scale_for_loss
from .gradients.pair_schedule import PairCosts, PairSchedule, make_pair_schedule
from .gradients.rounding import Rounding, key_sum_bytes
from .problem import describe
from .runtime.program import Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import scratch

_OPERANDS = ("query", "teacher_lse", "student_lse", "block_indices", "d_loss", "row_factors")
_FACTORS = ("scale_factor", "index_scale_factor")


class _Call:
    """What the value and the gradients share. Making one raises Unsupported if no kernel serves."""

    def __init__(
        self,
        arrays: Arrays,
        config: Config,
        *,
        block_size: int,
        scale: float,
        index_scale: float,
        index_dtype: Any,
    ) -> None:
        self._arrays, self._config, self._backward = arrays, config, "d_loss" in arrays
        self.target, self._cache = find_target(config), Cache(arrays)
        teacher, features = describe(arrays, self._cache, self.target, config, block_size, scale)
        index_dim, dtype = arrays["index_query"].shape[-1], arrays["query"].dtype
        self._kernel = self.target.kernel("index_loss", **features, index_dim=index_dim)
        check_scale(index_scale)
        if index_dtype != dtype:
            raise Unsupported(f"the kernels take index_query of query's {dtype}, got {index_dtype}")
        self.teacher, self.student = teacher, teacher._replace(group=1, head_dim=index_dim)
        self._values = {
            "teacher_heads": teacher.group,
            "teacher_scale_log2": scale * math.log2(math.e),
            "student_scale_log2": index_scale * math.log2(math.e),
            "backward": self._backward,
            "per_entry": not self._backward,
        }

    @functools.cached_property
    def _schedule(self) -> PairSchedule:
        teacher, index_dim = self.teacher, self.student.head_dim
        slot_bytes = 2 * teacher.group * teacher.head_dim + 6 * index_dim
        costs = PairCosts(
            4 * index_dim * self._backward, slot_bytes, work_item_gathered_tiles=(1, 4)
        )
        return make_pair_schedule(self.student, costs, False, self._config.max_workspace_bytes)

    def program(self, **results: jax.ShapeDtypeStruct) -> Program:
        """The kernel takes a copy of the index keys for each key-value head."""
        pairs.check_key_slots(self.student)
        arrays = scale_for_loss(self._arrays) if self._backward else self._arrays
        query, key = (arrays[n].astype(arrays["query"].dtype) for n in ("index_query", "index_key"))
        operands = present(arrays, *_OPERANDS, *_FACTORS)
        operands |= {"index_query": query, "index_key": jnp.repeat(key, self.student.kv_heads, 2)}
        workspace = scratch(self._schedule.offsets()["end"])
        return Program(operands | self._cache.operands(), {"workspace": workspace, **results})

    def plan_chunks(self, program: Program) -> Iterator[dict[str, Any]]:
        unused = dict.fromkeys(("losses", "d_loss", "key_sums"), program.places["workspace"])
        shared = unused | program.places | self._values
        return pairs.plan_chunks(program, self.target, self._schedule, shared)

    def launch(self, program: Program, values: dict[str, Any]) -> None:
        program.launch(
            self._kernel, values["l2_group_count"] * self._schedule.l2_group_work_items, values
        )


def loss(arrays: Arrays, config: Config, **options: Any) -> list[jax.Array]:
    call, shape = _Call(arrays, config, **options), arrays["block_indices"].shape
    if call.teacher.is_empty:
        return [jnp.zeros(shape[:3], jnp.float32)]
    program = call.program(losses=jax.ShapeDtypeStruct(shape, jnp.float32))
    program.zero(program.places["losses"], 4 * math.prod(shape))
    for values in call.plan_chunks(program):
        call.launch(program, values)
    return [program.call()["losses"].sum(-1)]


def gradients(arrays: Arrays, config: Config, **options: Any) -> Arrays:
    call, query = _Call(arrays, config, **options), arrays["index_query"]
    problem, scale = call.student, options["index_scale"]
    if config.deterministic_backward:
        raise Unsupported("the loss's gradient kernels cannot honour deterministic_backward")
    # Keys that batch rows share have a gradient for each.
    key_shape = (len(query), *arrays["index_key"].shape[1:])
    if call.teacher.is_empty:
        return {
            "index_query": jnp.zeros_like(query),
            "index_key": jnp.zeros(key_shape, query.dtype),
        }

    sum_bytes = key_sum_bytes(problem.batch * problem.keys, problem.head_dim)
    program = call.program(
        d_index_query=jax.ShapeDtypeStruct(query.shape, query.dtype),
        d_index_key=jax.ShapeDtypeStruct(key_shape, query.dtype),
        key_sums=scratch(sum_bytes),
    )
    rounding = Rounding(program, call.target, query.dtype.name)
    student = {"scale_factor": program.places.get("index_scale_factor")}
    program.zero(program.places["key_sums"], sum_bytes)
    for values in call.plan_chunks(program):
        call.launch(program, values)
        rounding.queries(values | student, "d_index_query", scale)
    rounding.keys(values | student | {"kv_heads": 1}, "key_sums", "d_index_key", scale)
    results = program.call()
    return {name: results[f"d_{name}"] for name in ("index_query", "index_key")}
