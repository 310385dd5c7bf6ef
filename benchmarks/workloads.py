"""What a benchmark case is, and the named ones."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import patterns


@dataclasses.dataclass(frozen=True)
class Workload:
    """Causal self-attention on random normal data. The defaults are MiniMax-M3's shape."""

    pattern: str = "correlated"
    batch: int = 1
    tokens: int = 32768
    heads: int = 64
    kv_heads: int = 4
    head_dim: int = 128
    block_size: int = 128
    top_k: int = 16
    dtype: str = "bfloat16"
    partial_dtype: str = "input"
    max_workspace_bytes: int = 2 << 30
    kernels: str = "tuned"
    backward: str = "none"  # or "fast" or "deterministic": time the forward and backward together

    def lists(self) -> np.ndarray:
        """A stored pattern brings its own batch, tokens, key-value heads and top_k."""
        if generator := patterns.GENERATORS.get(self.pattern):
            sizes = (self.tokens, self.kv_heads, self.top_k, self.block_size)
            return np.concatenate([generator(*sizes, seed) for seed in range(self.batch)])
        return patterns.load(patterns.TRACE if self.pattern == "trace" else Path(self.pattern))

    def sized_like(self, lists: np.ndarray) -> "Workload":
        batch, tokens, kv_heads, top_k = lists.shape
        return dataclasses.replace(self, batch=batch, tokens=tokens, kv_heads=kv_heads, top_k=top_k)

    def arrays(self) -> list[jax.Array]:
        """Query, key and value; and for a backward pass, the output's cotangent."""
        counts = [self.heads, self.kv_heads, self.kv_heads] + [self.heads] * (
            self.backward != "none"
        )
        return [
            jax.random.normal(
                jax.random.key(seed, impl="rbg"),
                (self.batch, self.tokens, heads, self.head_dim),
                jnp.dtype(self.dtype),
            )
            for seed, heads in enumerate(counts)
        ]

    def timed(self, attend: Callable[..., Any]) -> Any:
        """Jit a function of the query, key, value and lists, with its backward if that is timed."""

        def both(*operands: jax.Array) -> tuple[jax.Array, Any]:
            *floats, lists, cotangent = operands
            output, pull_back = jax.vjp(lambda *floats: attend(*floats, lists), *floats)
            return output, pull_back(cotangent)

        return jax.jit(attend if self.backward == "none" else both)


CASES = {
    "window": Workload("window"),
    "correlated": Workload("correlated"),
    "sink": Workload("sink"),
    "trace": Workload("trace"),
    "sink320k": Workload("sink", tokens=327_680),
    "ring48k": Workload(tokens=49_152, heads=16, kv_heads=1),
    "ulysses384k": Workload(tokens=393_216, heads=2, kv_heads=1),
    "tiny": Workload(tokens=512, heads=4, kv_heads=1, head_dim=64, block_size=64, top_k=3),
}
DEFAULT_CASES = ("window", "correlated", "sink", "trace")
