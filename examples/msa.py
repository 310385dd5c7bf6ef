"""MiniMax's layer: grouped-query attention to the blocks that an indexer chooses."""

from typing import Any

import jax
from flax import nnx

import jax_sparse_attn as jsa
from model import Paging, Pools, Report, Sizes, merge_heads, project, rotate


class BlockAttention(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.sizes, self.norm = sizes, nnx.RMSNorm(sizes.width, rngs=rngs)
        self.query, self.key, self.value, self.index_query, self.index_key = (
            project(sizes, heads, sizes.head_dim, rngs)
            for heads in (sizes.heads, *[sizes.kv_heads] * 3, 1)
        )
        self.out = merge_heads(sizes, rngs)
        self.cached_rows = tuple((n, sizes.head_dim) for n in (sizes.kv_heads, sizes.kv_heads, 1))

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        dense: bool,
        pools: Pools | None,
        paging: Paging | None,
    ) -> tuple[jax.Array, Report]:
        sizes, x = self.sizes, self.norm(x)
        options: dict[str, Any] = dict(block_size=sizes.block_size, is_causal=True)
        options["implementation"] = sizes.implementation
        query, key = rotate(self.query(x), positions), rotate(self.key(x), positions)
        value = self.value(x)
        detached = jax.lax.stop_gradient(x)  # the indexer's loss trains nothing but the indexer
        index_query = rotate(self.index_query(detached), positions)
        index_key = rotate(self.index_key(detached), positions)
        if pools and paging:
            key, value, index_key = pools = paging.append(pools, (key, value, index_key))
            options |= dict(page_table=paging.table, packing=paging.packing)

        blocks = jsa.select_blocks(index_query, index_key, top_k=sizes.top_k, **options)
        lists = None if dense else blocks
        output, lse = jsa.block_sparse_attention(
            query, key, value, lists, return_residual=True, **options
        )
        index_loss = None
        if not paging:
            index = index_query, index_key, lists
            options |= dict(residual=lse, loss_weights=1 / blocks[..., 0].size)  # the mean
            index_loss = jsa.indexer_loss(query, key, *index, **options)
        return self.out(output), Report(blocks, sizes.block_size, index_loss, pools)
