"""Cut the keys of a short chunk of dense prefill into parts, so that its tiles fill the GPU.

The prefill kernels take each part as further batch rows with a window, and `combine` merges them.
"""

import jax
import jax.numpy as jnp

from .._base.config import Config
from .calls import Arrays, present
from .combine import combine
from .problem import Problem
from .runtime.workspace import ceil_div

TILES = 256  # two waves
LEAST_PARTS, LEAST_KEYS = 3, 4096  # fewer would not make up for the copies and the merge


def part_bytes(problem: Problem) -> int:
    """Of its queries, results and ranges."""
    heads = problem.kv_heads * problem.group
    return problem.batch * problem.queries * (heads * (4 * problem.head_dim + 4) + 12)


def count_parts(problem: Problem, config: Config) -> int:
    """The parts' results have the queries' type, and take at most a quarter of the workspace."""
    if problem.given or problem.partial_bytes > 2 or config.batch_invariant:
        return 1
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.queries, problem.tile_tokens)
    affordable = config.max_workspace_bytes // (4 * part_bytes(problem))
    parts = min(TILES // tiles, problem.top_k * problem.block_size // LEAST_KEYS, affordable)
    return parts if parts >= LEAST_PARTS else 1


def split_keys(operands: Arrays, parts: int, block_size: int) -> Arrays:
    """Operands for the prefill kernels. Those that the decode kernels read stay as they are."""
    query, key_start, visible = (
        operands.get(f"prefill_{name}", operands[name])
        for name in ("query", "key_start", "visible")
    )
    hidden = jnp.minimum(operands.get("hidden", 0), visible)
    part = jnp.arange(parts + 1, dtype=jnp.int32)[:, None, None]
    bounds = hidden + (visible - hidden) // parts * part & -block_size
    bounds = jnp.where(part == parts, visible, jnp.maximum(bounds, hidden))
    ranges = {"hidden": bounds[:-1], "visible": bounds[1:]}
    split = {
        f"prefill_{name}": jnp.where(bounds[:-1] < bounds[1:], x, 0).reshape(-1, x.shape[-1])
        for name, x in ranges.items()
    }
    split["prefill_query"] = jnp.tile(query, (parts, 1, 1, 1))
    split["prefill_key_start"] = jnp.tile(key_start, (parts, 1))
    return {name: x for name, x in operands.items() if name != "sinks"} | split


def merge_parts(
    output: jax.Array, lse: jax.Array, parts: int, arrays: Arrays, config: Config
) -> list[jax.Array]:
    outputs, residuals = (x.reshape(parts, -1, *x.shape[1:]) for x in (output, lse))
    return combine({"outputs": outputs, "residuals": residuals} | present(arrays, "sinks"), config)
