"""Sweep the block-sparse forward over sizes and overlaps, beside portable and dense attention.

Lists are drawn on the device: a query takes its own block, and for each other entry either what its
whole block of queries shares, or with probability `scatter` a block of its own choice.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings
from peers import dense
from suite import Job, implementation
from workloads import Workload

LONGEST_DENSE = 2**15


@partial(jax.jit, static_argnums=(0, 1))
def draw_lists(workload: Workload, length: int, scatter: float) -> jax.Array:
    """For sequences of `length` tokens. Entry i comes from the i-th share of the earlier blocks."""
    token, entry = jnp.arange(workload.tokens)[:, None, None], jnp.arange(workload.top_k)
    own = token % length // workload.block_size
    shape = (workload.tokens, workload.kv_heads, workload.top_k)
    mine, shared, coin = jax.random.uniform(jax.random.key(0, impl="rbg"), (3, *shape))
    place = jnp.where(coin < scatter, mine, shared[token[:, 0, 0] // workload.block_size])
    low, high = (own * i // max(workload.top_k - 1, 1) for i in (entry, entry + 1))
    earlier = jnp.where(high > low, low + (place * (high - low)).astype(jnp.int32), -1)
    return jnp.where(entry == workload.top_k - 1, own, earlier)[None]


def point(scatter: float = 0.25, length: int | None = None, **sizes: Any) -> Job:
    workload, options = Workload(**sizes), implementation()
    operands = [*workload.arrays(), draw_lists(workload, length or workload.tokens, scatter)]
    if length:
        options["packing"] = jsa.Packing.from_segment_ids(jnp.arange(workload.tokens) // length)
    attend = partial(
        jsa.block_sparse_attention, block_size=workload.block_size, is_causal=True, **options
    )
    functions = {
        name: partial(
            jax.jit(partial(attend, config=jsa.Config(portable=name != "ours"))), *operands
        )
        for name in ("ours", "portable")
    }
    ours, portable = (
        function()[:, :: 1 + workload.tokens // 256] for function in functions.values()
    )
    if length:
        batch = workload.tokens // length
        operands = [x.reshape(batch, length, *x.shape[2:]) for x in operands]
    others = (
        {"dense": dense(workload, operands).call}
        if (length or workload.tokens) <= LONGEST_DENSE
        else {}
    )
    changed = {k: x for k, x in dataclasses.asdict(workload).items() if x != getattr(Workload, k)}
    description = ", ".join(
        f"{k} {x}"
        for k, x in (changed | {"scatter": scatter, "length": length}).items()
        if x is not None
    )
    # The two families share no matrix code, and each may be a full tolerance from the truth.
    return Job(description, functions | others, roundings(ours, portable.astype(jnp.float32)) / 2)


CASES = {
    **{f"tokens{n}k": partial(point, tokens=1024 * n) for n in (1, 2, 8, 32, 128)},
    "tokens1024k": partial(point, tokens=2**20, heads=16, kv_heads=1),
    **{f"scatter{n}": partial(point, n / 100) for n in (0, 10, 50, 100)},
    **{f"group{n}": partial(point, heads=4 * n) for n in (1, 4, 8)},
    **{f"top{n}": partial(point, top_k=n) for n in (4, 64)},
    "top128-all": partial(point, top_k=128, tokens=16384),
    "block64": partial(point, block_size=64),
    "head64": partial(point, head_dim=64),
    **{f"packed{n}": partial(point, length=n) for n in (64, 512)},
}

if __name__ == "__main__":
    tiny = partial(point, length=256, tokens=512, heads=2, kv_heads=1, top_k=2)
    suite.main(__doc__, CASES | {"tiny": tiny}, list(CASES))
