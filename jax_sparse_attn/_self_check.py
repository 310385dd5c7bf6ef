"""Run the main job on this machine: show the kernels chosen, check them and time them."""

import functools
import platform
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import __version__
from ._accuracy import TOLERANCE, sampled_error
from ._attention import block_sparse_attention
from ._checks import Implementation
from ._config import Config
from ._cuda.block_sparse import choose
from ._cuda.target import Unsupported, find_target, local_arch
from ._timing import median_seconds

BLOCK = 128


def _lists(tokens: int, kv_heads: int, top_k: int) -> np.ndarray:
    """The first block, the most recent ones, and two that each query draws for itself."""
    own = np.arange(tokens)[:, None, None] // BLOCK
    lists = np.broadcast_to(own - np.arange(top_k), (tokens, kv_heads, top_k)).copy()
    lists[..., -1] = 0
    lists[..., -3:-1] = np.random.default_rng(0).integers(0, own + 1, (tokens, kv_heads, 2))
    return lists[None].astype(np.int32)


def make_operands(tokens: int, heads: int, kv_heads: int, top_k: int) -> list[jax.Array]:
    arrays = [
        jax.random.normal(jax.random.key(seed), (1, tokens, count, 128), jnp.bfloat16)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    ]
    return [*arrays, jnp.asarray(_lists(tokens, kv_heads, top_k))]


def check_and_time(operands: list[jax.Array], implementation: Implementation) -> bool:
    query, key, value, indices = operands
    print(
        f"job: {query.shape[1]:,} tokens, {query.shape[2]} / {key.shape[2]} heads of size 128, "
        f"top-{indices.shape[-1]} blocks of {BLOCK}, causal, bfloat16"
    )
    sparse = jax.jit(
        functools.partial(block_sparse_attention, is_causal=True, implementation=implementation)
    )
    error = sampled_error(sparse(*operands), *operands)
    passed = error <= TOLERANCE
    verdict = "ok" if passed else "FAILED"
    print(f"check: {verdict}; {error:.1f} roundings from the float32 reference, limit {TOLERANCE}")
    if not passed:
        return False

    backend: Any = "cudnn" if implementation == "cuda" else "xla"
    dense = jax.jit(
        functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend)
    )
    functions = {f"sparse ({implementation})": lambda: sparse(*operands)}
    try:
        dense(query, key, value)
        functions[f"dense ({backend})"] = lambda: dense(query, key, value)
    except (RuntimeError, NotImplementedError) as failure:
        print(f"dense ({backend}): unavailable: {failure}")
    for name, seconds in median_seconds(functions, range(5)).items():
        print(f"{name}: {seconds * 1e3:.2f} ms")
    return True


def self_check() -> bool:
    """Print a report, and return whether the results were right."""
    print(
        f"jax_sparse_attn {__version__}, jax {jax.__version__}, Python {platform.python_version()}"
    )
    print(f"device: {jax.devices()[0].device_kind} ({local_arch() or 'no NVIDIA GPU'})")
    try:
        find_target(Config())
        operands = make_operands(tokens=32768, heads=64, kv_heads=4, top_k=16)
        kernels, _ = choose([*operands[:3], None, operands[3]], Config(), BLOCK)
    except Unsupported as reason:
        print(f"kernels: none, so the reference runs a small job: {reason}")
        return check_and_time(
            make_operands(tokens=1024, heads=16, kv_heads=1, top_k=4), "reference"
        )
    print("kernels:", *(kernel.handle for kernel in kernels.values()), sep="\n  ")
    return check_and_time(operands, "cuda")
