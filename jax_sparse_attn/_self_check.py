"""Run the main job on this machine: show the kernels chosen, check them and time them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._accuracy import TOLERANCE, roundings, sampled_error
from ._attention import block_sparse_attention
from ._combine import combine
from ._config import Config
from ._cuda.block_sparse import choose
from ._cuda.target import Unsupported, find_target
from ._timing import median_seconds
from ._token_attention import token_sparse_attention

BLOCK = 128


def _lists(tokens: int, kv_heads: int, top_k: int) -> np.ndarray:
    """The first block, the most recent ones, and two that each query draws for itself."""
    own = np.arange(tokens)[:, None, None] // BLOCK
    lists = np.broadcast_to(own - np.arange(top_k), (tokens, kv_heads, top_k)).copy()
    lists[..., -1] = 0
    lists[..., -3:-1] = np.random.default_rng(0).integers(0, own + 1, (tokens, kv_heads, 2))
    return lists[None].astype(np.int32)


def make_operands(tokens: int, heads: int, kv_heads: int, top_k: int) -> list[jax.Array]:
    print(
        f"job: {tokens:,} tokens, {heads} / {kv_heads} heads of size 128, "
        f"top-{top_k} blocks of {BLOCK}, causal, bfloat16"
    )
    arrays = [
        jax.random.normal(jax.random.key(seed), (1, tokens, count, 128), jnp.bfloat16)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    ]
    return [*arrays, jnp.asarray(_lists(tokens, kv_heads, top_k))]


def _attend_in_two_parts(*operands: jax.Array, **options: Any) -> jax.Array:
    query, key, value, indices = operands
    attend = functools.partial(block_sparse_attention, query, key, value, is_causal=True, **options)
    parts = [attend(jnp.where(indices % 2 == i, indices, -1), return_residual=True) for i in (0, 1)]
    outputs, residuals = map(jnp.stack, zip(*parts, strict=True))
    return combine(outputs, residuals, **options)[0]


def _passes(name: str, error: float) -> bool:
    verdict = "ok" if error <= TOLERANCE else "FAILED"
    print(f"{name}: {verdict}; {error:.1f} roundings from the reference, limit {TOLERANCE}")
    return verdict == "ok"


def check_tokens(**options: Any) -> bool:
    query, key_value = (
        jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
        for shape in ((150, 64, 576), (4000, 1, 576))
    )
    lists = np.random.default_rng(0).integers(0, 4000, (150, 1, 200))
    exact = query.astype(jnp.float32), key_value.astype(jnp.float32)
    want = token_sparse_attention(*exact, lists, implementation="reference")
    got = token_sparse_attention(query, key_value, lists, **options)
    return _passes("token-sparse attention", roundings(got, want))


def check_and_time(operands: list[jax.Array], **options: Any) -> bool:
    """Print how right and how fast the implementation in `options` is; return if it is right."""
    sparse = jax.jit(functools.partial(block_sparse_attention, is_causal=True, **options))
    in_parts = jax.jit(functools.partial(_attend_in_two_parts, **options))
    for name, function in (("attention", sparse), ("combine", in_parts)):
        error = sampled_error(function(*operands), *operands)
        if not _passes(name, error):
            return False

    backend: Any = "cudnn" if options["implementation"] == "cuda" else "xla"
    dense = jax.jit(
        functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend)
    )
    functions = {"sparse": lambda: sparse(*operands)}
    try:
        dense(*operands[:3])
        functions[f"dense ({backend})"] = lambda: dense(*operands[:3])
    except (RuntimeError, NotImplementedError) as failure:
        print(f"dense ({backend}): unavailable: {failure}")
    for name, seconds in median_seconds(functions, range(5)).items():
        print(f"{name}: {seconds * 1e3:.2f} ms")
    return True


def check_family(name: str) -> bool:
    """Check "reference", or a kernel family that the local GPU runs."""
    if name == "reference":
        operands = make_operands(tokens=1024, heads=16, kv_heads=1, top_k=4)
        return check_and_time(operands, implementation="reference")
    config = Config(portable=name == "portable", max_workspace_bytes=1 << 30)
    operands = make_operands(tokens=16384, heads=64, kv_heads=4, top_k=16)
    try:
        features = dict(dtype="bfloat16", head_dim=128, block_size=BLOCK)
        kernels = choose(find_target(config), features)
    except Unsupported as reason:
        print(f"FAILED: {reason}")
        return False
    print("kernels:", *(kernel.handle for kernel in kernels.values()), sep="\n  ")
    family = kernels["attend_tiles"].variant.family
    if not family or family.name != name:
        print(f"FAILED: this GPU does not run the {name} kernels")
        return False
    passed = check_and_time(operands, implementation="cuda", config=config)
    return passed and (config.portable or check_tokens(implementation="cuda", config=config))
