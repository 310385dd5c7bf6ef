"""Time the backward pass of a few queries over many keys, as in context-parallel training."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import sampled_gradient_error
from suite import Job, implementation
from workloads import Workload


def backward(pattern: str, keys: int, queries: int = 12288, **sizes: Any) -> Job:
    """The queries are a sequence's last."""
    workload = Workload(pattern, tokens=keys, backward="fast", **sizes)
    query, key, value, cotangent = workload.arrays()
    query, cotangent, lists = (
        jnp.asarray(x[:, -queries:]) for x in (query, cotangent, workload.lists())
    )
    options: Any = dict(is_causal=True, **implementation())
    attend = partial(jsa.block_sparse_attention, block_indices=lists, **options)
    gradients = partial(
        jax.jit(lambda pull_back, x: pull_back(x)), jax.vjp(attend, query, key, value)[1]
    )
    error = sampled_gradient_error(gradients, query, key, value, lists)
    description = f"the backward pass alone, {queries:,} queries over {keys:,} keys, {pattern}"
    return Job(description, {"ours": partial(gradients, cotangent)}, error)


CASES = {
    "own-keys": partial(backward, "correlated", 12288),
    **{pattern: partial(backward, pattern, 178_834) for pattern in ("correlated", "sink")},
}

if __name__ == "__main__":
    tiny = partial(backward, "sink", 300, 20, heads=2, kv_heads=1, top_k=2)
    suite.main(__doc__, CASES | {"tiny": tiny}, list(CASES))
