"""DeepSeek-V3.2's layer: latent attention to the tokens that an indexer chooses.

All heads share one cached row for each token: a latent, and then a key with rotary positions. The
matrices that would make each head's key and value of the latent go to its query and its output.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_sparse_attn as jsa
from model import Paging, Pools, Report, Sizes, merge_heads, project, rotate

INDEX_HEADS = 4


class LatentAttention(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        size, latent = sizes.head_dim, sizes.latent_dim
        self.sizes, self.norm = sizes, nnx.RMSNorm(sizes.width, rngs=rngs)
        self.query, self.rotary_query, self.rotary_key, self.index_query, self.index_key = (
            project(sizes, heads, size, rngs)
            for heads in (sizes.heads, sizes.heads, 1, INDEX_HEADS, 1)
        )
        self.latent = project(sizes, 1, latent, rngs)
        self.index_weights = nnx.Linear(sizes.width, INDEX_HEADS, rngs=rngs)
        self.up = nnx.Param(rngs.normal((2, sizes.heads, size, latent)))  # for keys and for values
        self.out = merge_heads(sizes, rngs)
        self.cached_rows = (1, latent + size), (1, size)

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        dense: bool,
        pools: Pools | None,
        paging: Paging | None,
    ) -> tuple[jax.Array, Report]:
        sizes, x = self.sizes, self.norm(x)
        up_key, up_value = (self.up[...] * sizes.latent_dim**-0.5).astype(sizes.dtype)
        absorbed = jnp.einsum("btnh,nhc->btnc", jax.nn.standardize(self.query(x), mean=0.0), up_key)
        query = jnp.concatenate([absorbed, rotate(self.rotary_query(x), positions)], -1)
        latent = jax.nn.standardize(self.latent(x).astype("f4"), mean=0.0).astype(sizes.dtype)
        key_value = jnp.concatenate([latent, rotate(self.rotary_key(x), positions)], -1)
        detached = jax.lax.stop_gradient(x)  # the indexer's loss trains nothing but the indexer
        index_query = rotate(self.index_query(detached), positions)
        index_key = rotate(self.index_key(detached), positions)
        weights = self.index_weights(detached) * INDEX_HEADS**-0.5
        sequences: dict[str, Any] = dict(is_causal=True, implementation=sizes.implementation)
        if pools and paging:
            key_value, index_key = pools = paging.append(pools, (key_value, index_key))
            sequences |= dict(page_table=paging.table, packing=paging.packing)

        index = index_query, index_key, weights
        lists = tokens = jsa.select_tokens(*index, top_k=sizes.top_tokens, **sequences)
        if dense:
            earlier = jnp.where(positions <= positions[:, None], positions, -1)
            lists = jnp.broadcast_to(earlier[:, None], (*tokens.shape[:3], len(earlier)))
        scale = (2 * sizes.head_dim) ** -0.5  # by a head's size before the matrix was absorbed
        options: dict[str, Any] = dict(value_dim=sizes.latent_dim, scale=scale) | sequences
        output, lse = jsa.token_sparse_attention(
            query, key_value, lists, return_residual=True, **options
        )
        index_loss = None
        if not paging:
            listed = None if dense else lists
            index_loss = jsa.token_indexer_loss(
                query, key_value, *index, listed, scale=scale, residual=lse, **sequences
            ).mean()
        values = jnp.einsum("btnc,nhc->btnh", output, up_value)
        return self.out(values), Report(tokens, 1, index_loss, pools)
