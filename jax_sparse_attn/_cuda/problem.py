"""The sizes of a block-sparse call, within the kernels' limits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.attention.params import Lists
from .._kernels.params import reciprocal
from .._kernels.variant import Tiling
from ..reference.block_sparse import dense_blocks
from .cache import Cache
from .calls import Arrays, check_limits, check_scale
from .runtime.program import Place
from .runtime.target import Target, Unsupported
from .runtime.workspace import ceil_div

MAX_GROUP = 64
MAX_TOP_K = 4096


class Given(NamedTuple):
    """The caller's lists. Each of its blocks is `parts` of the kernels'."""

    size: int
    blocks: int  # in a sequence
    parts: int = 1


class Problem(NamedTuple):
    """The sizes of a call."""

    batch: int
    queries: int
    keys: int  # in a batch row
    kv_heads: int
    group: int
    head_dim: int
    top_k: int  # this and the next are the kernels'
    block_size: int
    partial_bytes: int  # per element
    tiling: Tiling
    given: Given | None = None  # None without lists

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

    def lists(self, at: Mapping[str, Place]) -> Lists:
        given = self.given or Given(0, 0)
        return Lists(at.get("block_indices"), *given, reciprocal(given.parts), at.get("hidden"))


def kernel_blocks(block_size: int, longest: int) -> tuple[int, int]:
    """The kernels' block size, and how many of theirs hold the keys of one of the caller's."""
    if block_size % 64:
        raise Unsupported(
            f"the kernels take a block_size that is a multiple of 64, got {block_size}"
        )
    own = 64 if block_size % 128 else 128
    return own, max(ceil_div(min(block_size, longest), own), 1)


def describe(
    arrays: Arrays,
    cache: Cache,
    target: Target,
    config: Config,
    block_size: int,
    scale: float,
    sequences: int = 1,
    window: int | None = None,
) -> tuple[Problem, dict[str, Any]]:
    """A call's sizes, and the features of the kernel variants that it needs."""
    query, kv_heads, longest = arrays["query"], cache.kv_heads, cache.longest(sequences)
    (batch, queries, heads, head_dim), keys = query.shape, 0 if cache.is_empty else cache.row_keys
    own_size, parts = kernel_blocks(block_size, longest)
    given, top_k = None, dense_blocks(longest, window, own_size)
    if "block_indices" in arrays:
        given = Given(arrays["block_indices"].shape[-1], ceil_div(longest, block_size), parts)
        top_k = given.size * parts
    features = dict(
        dtype=query.dtype.name, cache=cache.format, head_dim=head_dim, block_size=own_size
    )
    target.kernel("attend_tiles", **features)
    check_scale(scale)
    check_limits(
        {
            "query heads for each key-value head": (heads // kv_heads, MAX_GROUP),
            "entries in a list": (given.size if given else 0, MAX_TOP_K),
            "keys in a list's blocks": (top_k * own_size if given else 0, 1 << 26),
            "query rows (B * T * N)": (batch * queries * heads, INT32_MAX // 2),
        }
    )
    partial = jnp.dtype(config.partial_dtype or query.dtype)
    if partial not in (query.dtype, jnp.float32):
        raise Unsupported(f"partial_dtype must be query's {query.dtype} or float32, got {partial}")
    sizes = (batch, queries, keys, kv_heads, heads // kv_heads, head_dim, top_k, own_size)
    return Problem(*sizes, partial.itemsize, target.family.tiling, given), features
