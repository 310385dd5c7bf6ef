"""A small model of attention layers alone, in Flax NNX. One code path trains it and serves it.

Its layers are those of msa.py or of deepseek.py.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_sparse_attn as jsa

Pools = tuple[jax.Array, ...]  # one layer's cache; each is [pages, page_size, heads, size]


@dataclasses.dataclass(frozen=True)
class Sizes:
    vocabulary: int
    width: int = 64
    layers: int = 2
    heads: int = 2
    kv_heads: int = 1
    head_dim: int = 64
    block_size: int = 64
    top_k: int = 2  # blocks
    top_tokens: int = 32
    latent_dim: int = 512
    dtype: Any = jnp.bfloat16
    implementation: Any = None


class Paging(NamedTuple):
    """A step's T tokens, from any of the table's sequences. They lie in one batch row."""

    table: jax.Array  # [sequences, pages_per_sequence]
    packing: jsa.Packing
    positions: jax.Array  # [1, T]
    pages: jax.Array  # [1, T]: where each token's keys go; -1 for padding

    def append(self, pools: Pools, rows: Pools) -> Pools:
        at = self.pages, self.positions % pools[0].shape[1]
        return tuple(
            pool.at[at].set(new, mode="drop", wrap_negative_indices=False)
            for pool, new in zip(pools, rows, strict=True)
        )


class Report(NamedTuple):
    """What a layer says besides its output."""

    lists: jax.Array  # [B, T, K, top_k], as the indexer chose them
    entry_tokens: int  # that an entry stands for
    index_loss: jax.Array | None  # when training
    pools: Pools | None  # when serving


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Normalize each head, and give a quarter of its channels rotary positions."""
    dtype, x = x.dtype, jax.nn.standardize(x.astype(jnp.float32), mean=0.0)
    pairs = x.shape[-1] // 8
    angles = positions[..., None, None] * 100.0 ** (-jnp.arange(pairs) / pairs)
    a, b, rest = jnp.split(x, (pairs, 2 * pairs), axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).astype(dtype)


def project(sizes: Sizes, heads: int, size: int, rngs: nnx.Rngs) -> nnx.LinearGeneral:
    return nnx.LinearGeneral(sizes.width, (heads, size), dtype=sizes.dtype, rngs=rngs)


def merge_heads(sizes: Sizes, rngs: nnx.Rngs) -> nnx.LinearGeneral:
    shape = (sizes.heads, sizes.head_dim)
    return nnx.LinearGeneral(shape, sizes.width, axis=(-2, -1), dtype=sizes.dtype, rngs=rngs)


class Model(nnx.Module):
    def __init__(self, layer: Any, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.sizes, self.norm = sizes, nnx.RMSNorm(sizes.width, rngs=rngs)
        self.embed = nnx.Embed(
            sizes.vocabulary, sizes.width, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.layers = nnx.List(layer(sizes, rngs) for _ in range(sizes.layers))
        self.head = nnx.Linear(sizes.width, sizes.vocabulary, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        dense: bool = False,
        cache: list[Pools] | None = None,
        paging: Paging | None = None,
    ) -> tuple[jax.Array, list[Report]]:
        """Return the logits. With `dense`, every key is attended: the indexer's warm-up."""
        x, reports = self.embed(tokens), []
        positions = paging.positions if paging else jnp.arange(tokens.shape[1])
        for i, layer in enumerate(self.layers):
            attended, report = layer(x, positions, dense, cache[i] if cache else None, paging)
            x += attended
            reports.append(report)
        return self.head(self.norm(x)), reports
