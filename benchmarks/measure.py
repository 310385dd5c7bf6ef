"""Check and time one workload."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

import jax_sparse_attn as jsa
import patterns
from jax_sparse_attn._diagnostics.accuracy import TOLERANCE, sampled_error, sampled_gradient_error
from jax_sparse_attn._diagnostics.timing import median_seconds
from kernel_times import kernel_seconds
from peers import PEERS
from suite import implementation
from workloads import Workload


class WrongResult(Exception):
    """An implementation disagrees with the reference, so its time would mean nothing."""


def compile_ours(workload: Workload, operands: Sequence[jax.Array]) -> Any:
    """On a GPU this is the kernels or an error, never the reference."""
    config = jsa.Config(
        partial_dtype=None if workload.partial_dtype == "input" else workload.partial_dtype,
        max_workspace_bytes=workload.max_workspace_bytes,
        deterministic_backward=workload.backward == "deterministic",
        portable=workload.kernels == "portable",
    )
    attend = functools.partial(
        jsa.block_sparse_attention,
        block_size=workload.block_size,
        is_causal=True,
        config=config,
        **implementation(),
    )
    return workload.timed(attend).lower(*operands).compile()


def prepare(workload: Workload) -> tuple[Workload, list[jax.Array], int]:
    """The workload at its pattern's sizes, its operands, and its useful FLOPs."""
    lists = workload.lists()
    workload = workload.sized_like(lists)
    keys = patterns.attended_keys(lists, workload.block_size)
    flops = 4 * workload.head_dim * (workload.heads // workload.kv_heads) * keys
    operands = workload.arrays()
    operands.insert(3, jnp.asarray(lists))
    return workload, operands, flops if workload.backward == "none" else flops * 7 // 2


def measure(name: str, workload: Workload, peers: Sequence[str], rounds: int) -> dict[str, Any]:
    """Return the case's record. A peer that is absent or fails is reported and left out."""
    progress = tqdm(total=len(peers) + rounds + 2, desc=f"{name}: lists", leave=False, disable=None)
    workload, operands, flops = prepare(workload)

    def within_tolerance(error: float) -> float:
        if not error <= TOLERANCE:
            raise WrongResult(f"{error:.1f} roundings from the reference, limit {TOLERANCE}")
        return error

    def check(result: Any) -> float:
        output = result if workload.backward == "none" else result[0]
        return within_tolerance(
            sampled_error(output, *operands[:4], block_size=workload.block_size)
        )

    def step(label: str) -> Any:
        progress.set_description(f"{name}: {label}")
        return progress.update()

    step("checking")
    ours = compile_ours(workload, operands)
    functions: dict[str, Callable[[], Any]] = {"ours": functools.partial(ours, *operands)}
    error, skipped = check(functions["ours"]()), {}
    if workload.backward != "none":
        gradient_error = sampled_gradient_error(
            lambda cotangent: ours(*operands[:4], cotangent)[1],
            *operands[:4],
            block_size=workload.block_size,
        )
        error = max(error, within_tolerance(gradient_error))
    for peer in peers:
        step(f"checking {peer}")
        try:
            contender = PEERS[peer](workload, operands)
            result = jax.block_until_ready(contender.call())
            if contender.output:
                check(contender.output(result))
            functions[peer] = contender.call
        except Exception as failure:  # other people's code, which fails in many ways
            skipped[peer] = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
    seconds = median_seconds(functions, (step("timing") for _ in range(rounds)))
    step("profiling")
    kernels = kernel_seconds(functions["ours"])
    progress.close()
    return {
        "case": name,
        "workload": dataclasses.asdict(workload),
        "flops": flops,
        "error_in_roundings": error,
        "workspace_bytes": ours.memory_analysis().temp_size_in_bytes,
        "seconds": seconds,
        "kernel_seconds": kernels,
        "skipped": skipped,
    }
