"""Launch the indexer's loss and its gradients, on the planning of attention's backward pass.

One kernel gives each entry's loss, the gradients, or both. The loss is the gradient of its weights.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base.config import Config
from .._kernels.indexer_loss.params import IndexLoss
from .cache import Cache
from .calls import LOG2_E, Arrays, check_scale, present
from .gradients import pairs
from .gradients.cotangents import scale_for_loss
from .gradients.pair_schedule import PairCosts, PairSchedule, make_pair_schedule
from .gradients.rows import RowKernels, Rows, as_scheduled, round_params
from .problem import describe
from .runtime.program import Program
from .runtime.target import Unsupported, find_target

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
        self._repeats = self._backward and config.deterministic_backward
        heads = teacher.kv_heads if self._repeats else 1  # that have sums of their own
        self.key_rows = Rows.of_keys(teacher.batch, teacher.keys, heads, index_dim)
        self._scales_log2 = scale * LOG2_E, index_scale * LOG2_E

    @functools.cached_property
    def schedule(self) -> PairSchedule:
        teacher, index_dim = self.teacher, self.student.head_dim
        slot_bytes = 2 * teacher.group * teacher.head_dim + 6 * index_dim
        sum_bytes = 4 * index_dim * self._backward
        rows = self.target.family.tiling.rows
        costs = PairCosts(sum_bytes, slot_bytes, (1, 8), rows, key_bytes=4 * index_dim)
        return make_pair_schedule(
            self.student, costs, self._repeats, self._config.max_workspace_bytes
        )

    def program(self, with_losses: bool, **results: jax.ShapeDtypeStruct) -> Program:
        """The kernel takes a copy of the index keys for each key-value head."""
        pairs.check_key_slots(self.student)
        arrays = scale_for_loss(self._arrays) if self._backward else self._arrays
        query, key = (arrays[n].astype(arrays["query"].dtype) for n in ("index_query", "index_key"))
        operands = present(arrays, *_OPERANDS, *_FACTORS)
        operands |= {"index_query": query, "index_key": jnp.repeat(key, self.student.kv_heads, 2)}
        operands |= pairs.joined_l2_groups(self.schedule, arrays)
        program = Program(operands | self._cache.operands(), results)
        if with_losses:
            shape = (*query.shape[:3], self.teacher.top_k)
            losses = program.add_result("losses", jax.ShapeDtypeStruct(shape, jnp.float32))
            program.zero(losses, 4 * math.prod(shape))
        return program

    def launch_chunks(self, program: Program) -> Iterator[Rows]:
        """Plan and launch each query chunk, and then yield its rows."""
        at, teacher, backward = program.places, self.teacher, self._backward
        sums = self.key_rows, ["key_sums"] * backward
        for rows, plan in pairs.plan_chunks(program, self.target, self.schedule, True, *sums):
            params = IndexLoss(
                query=at["query"],
                key=at["key"],
                index_query=at["index_query"],
                index_key=at["index_key"],
                teacher_lse=at["teacher_lse"],
                student_lse=at["student_lse"],
                losses=at.get("losses"),
                d_loss=at.get("d_loss"),
                query_sums=at["query_sums"] if backward else None,
                key_sums=at.get("key_sums"),
                plan=plan,
                kv_heads=teacher.kv_heads,
                teacher_heads=teacher.group,
                top_k=teacher.top_k,
                backward=backward,
                teacher_scale_log2=self._scales_log2[0],
                student_scale_log2=self._scales_log2[1],
                scale_factor=at.get("scale_factor"),
                index_scale_factor=at.get("index_scale_factor"),
            )
            program.launch(self._kernel, plan.l2_group_count * plan.l2_group_work_items, params)
            yield rows


def loss(arrays: Arrays, config: Config, **options: Any) -> list[jax.Array]:
    call = _Call(arrays, config, **options)
    if call.teacher.is_empty:
        return [jnp.zeros(arrays["block_indices"].shape[:3], jnp.float32)]
    list(call.launch_chunks(program := call.program(with_losses=True)))
    return [program.call()["losses"].sum(-1) * arrays.get("weights", 1)]


def gradients(arrays: Arrays, config: Config, **options: Any) -> Arrays:
    d_loss, is_weighted = arrays["d_loss"], "weights" in arrays
    call = _Call(arrays | {"d_loss": d_loss * arrays.get("weights", 1)}, config, **options)
    scale, query = options["index_scale"], arrays["index_query"]
    # Keys that batch rows share have a gradient for each.
    key_shape = (len(query), *arrays["index_key"].shape[1:])
    if call.teacher.is_empty:
        given = present(arrays, "index_query", "weights")
        zeros = {name: jnp.zeros_like(x) for name, x in given.items()}
        return zeros | {"index_key": jnp.zeros(key_shape, query.dtype)}

    key_rows, heads = call.key_rows, call.key_rows.kv_heads
    key_dtype = query.dtype if heads == 1 else jnp.dtype("float32")
    program = call.program(
        is_weighted,
        d_index_query=jax.ShapeDtypeStruct(query.shape, query.dtype),
        d_index_key=jax.ShapeDtypeStruct((*key_shape[:2], heads, key_shape[3]), key_dtype),
    )
    at, row_kernels = program.places, RowKernels(program, call.target, query.dtype.name)
    factors = scale, at.get("index_scale_factor"), at.get("row_factors")
    for rows in call.launch_chunks(program):
        rounding = round_params(rows, at["query_sums"], at["d_index_query"], *factors)
        row_kernels.round(as_scheduled(rounding, at, call.schedule))
    key_kernels = RowKernels(program, call.target, key_dtype.name)
    key_kernels.round(round_params(key_rows, at["key_sums"], at["d_index_key"], *factors))
    results = program.call()
    d_key = results["d_index_key"].sum(2, keepdims=True).astype(query.dtype)
    d_weights = {"weights": results["losses"].sum(-1) * d_loss} if is_weighted else {}
    return d_weights | {"index_query": results["d_index_query"], "index_key": d_key}
