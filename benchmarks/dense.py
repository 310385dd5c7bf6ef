"""Check and time attention without lists, dense or in a window, beside cuDNN with the same mask."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings
from suite import Job, implementation, on_gpu
from workloads import Workload


def attention(window: int | None, backward: bool, workload: Workload | None = None) -> Job:
    """The two share no code, and each may be a full tolerance from the truth."""
    workload = dataclasses.replace(workload or Workload(), backward="fast" if backward else "none")
    options: dict[str, Any] = dict(is_causal=True, local_window_size=window and (window - 1, 0))
    theirs: Any = "cudnn" if on_gpu() else "xla"
    contenders: dict[str, Any] = {
        "ours": partial(jsa.block_sparse_attention, **options, **implementation()),
        "cuDNN": lambda q, k, v, _: jax.nn.dot_product_attention(
            q, k, v, implementation=theirs, **options
        ),
    }
    operands: list[Any] = workload.arrays()
    operands.insert(3, None)
    functions = {name: partial(workload.timed(x), *operands) for name, x in contenders.items()}
    got, want = (jax.tree.leaves(function()) for function in functions.values())
    stride = 1 + workload.tokens // 256
    errors = [
        roundings(a[:, ::stride], b[:, ::stride].astype(jnp.float32), None) / 2
        for a, b in zip(got, want, strict=True)
    ]
    keys = int(np.minimum(np.arange(1, workload.tokens + 1), window or workload.tokens).sum())
    description = f"{workload.tokens:,} tokens, " + (
        f"a window of {window:,}" if window else "dense"
    )
    flops = (14 if backward else 4) * workload.head_dim * workload.heads * keys
    return Job(description + ", forward and backward" * backward, functions, max(errors), flops)


CASES = {
    "dense": partial(attention, None, False),
    "window": partial(attention, 4096, False),
    "dense-backward": partial(attention, None, True),
    "window-backward": partial(attention, 4096, True),
    "tiny": partial(attention, 50, True, Workload(tokens=130, heads=2, kv_heads=1, head_dim=64)),
}

if __name__ == "__main__":
    suite.main(__doc__, CASES, list(CASES)[:-1])
