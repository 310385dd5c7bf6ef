"""A small model of MSA layers alone, in Flax NNX. One code path trains it and serves it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_sparse_attn as jsa


@dataclasses.dataclass(frozen=True)
class Sizes:
    vocabulary: int
    width: int = 64
    layers: int = 2
    heads: int = 2
    kv_heads: int = 1
    head_dim: int = 64
    block_size: int = 64
    top_k: int = 2
    dtype: Any = jnp.bfloat16
    implementation: Any = None


class Pools(NamedTuple):
    """One layer's cache. Each pool is [pages, page_size, heads, head_dim]."""

    key: jax.Array
    value: jax.Array
    index_key: jax.Array


class Paging(NamedTuple):
    table: jax.Array  # [B, pages_per_sequence]
    lengths: jax.Array  # [B], with the new tokens


class Report(NamedTuple):
    """What a layer says besides its output."""

    blocks: jax.Array  # [B, T, K, top_k], as the indexer chose them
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


class Attention(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        def project(heads: int) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(
                sizes.width, (heads, sizes.head_dim), dtype=sizes.dtype, rngs=rngs
            )

        self.sizes, self.norm = sizes, nnx.RMSNorm(sizes.width, rngs=rngs)
        self.query = project(sizes.heads)
        self.key, self.value = project(sizes.kv_heads), project(sizes.kv_heads)
        self.index_query, self.index_key = project(sizes.kv_heads), project(1)
        shape = (sizes.heads, sizes.head_dim)
        self.out = nnx.LinearGeneral(
            shape, sizes.width, axis=(-2, -1), dtype=sizes.dtype, rngs=rngs
        )

    def __call__(
        self, x: jax.Array, dense: bool, pools: Pools | None, paging: Paging | None
    ) -> tuple[jax.Array, Report]:
        sizes, tokens, x = self.sizes, x.shape[1], self.norm(x)
        options: dict[str, Any] = dict(block_size=sizes.block_size, is_causal=True)
        options["implementation"] = sizes.implementation
        positions = jnp.arange(tokens) + (paging.lengths[:, None] - tokens if paging else 0)
        query, key = rotate(self.query(x), positions), rotate(self.key(x), positions)
        value = self.value(x)
        detached = jax.lax.stop_gradient(x)  # the indexer's loss trains nothing but the indexer
        index_query = rotate(self.index_query(detached), positions)
        index_key = rotate(self.index_key(detached), positions)
        if pools and paging:
            page, place = jnp.divmod(positions, pools.key.shape[1])
            at = jnp.take_along_axis(paging.table, page, axis=1), place
            new = zip(pools, (key, value, index_key), strict=True)
            key, value, index_key = pools = Pools(*(pool.at[at].set(rows) for pool, rows in new))
            options |= dict(page_table=paging.table, key_value_seq_lengths=paging.lengths)

        lists = blocks = jsa.select_blocks(index_query, index_key, top_k=sizes.top_k, **options)
        if dense:
            every = jnp.arange(-(-tokens // sizes.block_size))
            lists = jnp.broadcast_to(every, (*blocks.shape[:3], len(every)))
        output, lse = jsa.block_sparse_attention(
            query, key, value, lists, return_residual=True, **options
        )
        index_loss = None
        if not paging:
            index = index_query, index_key, None if dense else lists
            index_loss = jsa.indexer_loss(query, key, *index, residual=lse, **options).mean()
        return self.out(output), Report(blocks, index_loss, pools)


class Model(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.sizes, self.norm = sizes, nnx.RMSNorm(sizes.width, rngs=rngs)
        self.embed = nnx.Embed(
            sizes.vocabulary, sizes.width, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.layers = nnx.List(Attention(sizes, rngs) for _ in range(sizes.layers))
        self.head = nnx.Linear(sizes.width, sizes.vocabulary, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        dense: bool = False,
        cache: list[Pools] | None = None,
        paging: Paging | None = None,
    ) -> tuple[jax.Array, list[Report]]:
        """Return the logits. With `dense`, every block is attended: the indexer's warm-up."""
        x, reports = self.embed(tokens), []
        for i, layer in enumerate(self.layers):
            attended, report = layer(x, dense, cache[i] if cache else None, paging)
            x += attended
            reports.append(report)
        return self.head(self.norm(x)), reports
