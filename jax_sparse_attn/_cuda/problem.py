"""The sizes of a block-sparse call, within the kernels' limits."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.variant import Tiling
from .cache import Cache
from .calls import Arrays, check_limits, check_scale
from .runtime.target import Target, Unsupported

MAX_GROUP = 64
MAX_TOP_K = 128


class Problem(NamedTuple):
    """The sizes of a call."""

    batch: int
    queries: int
    keys: int
    kv_heads: int
    group: int
    head_dim: int
    top_k: int
    block_size: int
    partial_bytes: int  # per element
    tiling: Tiling

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.queries, self.keys, self.group, self.top_k)

    @property
    def block_shift(self) -> int:
        return self.block_size.bit_length() - 1

    @property
    def consumer_tokens(self) -> int:
        return self.tiling.rows // self.group

    @property
    def tile_tokens(self) -> int:
        return self.tiling.consumers * self.consumer_tokens

    @property
    def gathered_tile_bytes(self) -> int:
        """One gathered tile's partial results and their lse."""
        return self.tiling.rows * (self.head_dim * self.partial_bytes + 4)


def describe(
    arrays: Arrays, cache: Cache, target: Target, config: Config, block_size: int, scale: float
) -> tuple[Problem, dict[str, Any]]:
    """A call's sizes, and the features of the kernel variants that it needs."""
    query, top_k = arrays["query"], arrays["block_indices"].shape[-1]
    (batch, queries, heads, head_dim), kv_heads = query.shape, cache.kv_heads
    keys = cache.row_keys if cache.rows else 0
    features = dict(
        dtype=query.dtype.name, cache=cache.format, head_dim=head_dim, block_size=block_size
    )
    target.kernel("attend_tiles", **features)
    check_scale(scale)
    check_limits(
        {
            "query heads for each key-value head": (heads // kv_heads, MAX_GROUP),
            "entries in a list": (top_k, MAX_TOP_K),
            "query rows (B * T * N)": (batch * queries * heads, INT32_MAX // 2),
        }
    )
    partial = jnp.dtype(config.partial_dtype or query.dtype)
    if partial not in (query.dtype, jnp.float32):
        raise Unsupported(f"partial_dtype must be query's {query.dtype} or float32, got {partial}")
    sizes = (batch, queries, keys, kv_heads, heads // kv_heads, head_dim, top_k, block_size)
    return Problem(*sizes, partial.itemsize, target.family.tiling), features
