"""The calls that the self-check makes: every operation, on each kind of cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._api.block_sparse_attention import block_sparse_attention
from .._api.combine import combine
from .._api.indexer_loss import indexer_loss
from .._api.packing import Packing
from .._api.quantized import quantize
from .._api.select_blocks import select_blocks
from .._api.select_tokens import select_tokens
from .._api.token_indexer_loss import token_indexer_loss
from .._api.token_sparse_attention import token_sparse_attention
from .._api.view import View

BLOCK, HEAD_DIM, LATENT_DIM = 128, 128, 576


class Call(NamedTuple):
    """A function with one result, and its arguments by name."""

    function: Callable[..., jax.Array]
    per_query: dict[str, Any]  # arrays [B, T, ...], like the result
    shared: dict[str, Any]
    floats: tuple[str, ...] = ()  # the arguments whose gradients are wanted too
    deterministic: bool = False


_attend: Callable[..., Any] = functools.partial(block_sparse_attention, is_causal=True)


def _attend_in_parts(block_indices: jax.Array, **arguments: Any) -> jax.Array:
    lists = [jnp.where(block_indices % 2 == i, block_indices, -1) for i in (0, 1)]
    parts = [_attend(block_indices=x, return_residual=True, **arguments) for x in lists]
    outputs, residuals = map(jnp.stack, zip(*parts, strict=True))
    options = {name: arguments.get(name) for name in ("implementation", "config")}
    return combine(outputs, residuals, **options)[0]


def _attend_to_pages(key: Any, value: Any, page_table: jax.Array, **arguments: Any) -> jax.Array:
    """The pools are the flat arrays, reshaped."""

    def pages(x: jax.Array) -> jax.Array:
        return x.reshape(page_table.shape[1], -1, *x.shape[2:]) if x.ndim else x

    key, value = jax.tree.map(pages, (key, value))
    return _attend(key=key, value=value, page_table=page_table, **arguments)


def _mixed_step(pool: jax.Array, index_query: jax.Array, query: jax.Array, **options: Any) -> Any:
    """The pool is head-major: the index keys, the keys and the values."""
    heads, kv_heads = View(pool).swapaxes(1, 2), index_query.shape[2]
    lists = select_blocks(index_query, heads[:, :, :1], top_k=4, is_causal=True, **options)
    return _attend(query, heads[:, :, 1 : 1 + kv_heads], heads[:, :, -kv_heads:], lists, **options)


def _stored(x: np.ndarray, format: Any) -> Any:
    """Small multiples of a half stay exact."""
    return quantize(x, format, tensor_scale=1) if format else x


class Job:
    """MiniMax-M3's shape in bfloat16, or a part of it. Make it before any other array.

    The keys then start a mapping of device memory, where a read before them faults.
    """

    def __init__(self, tokens: int, heads: int, kv_heads: int, top_k: int) -> None:
        self.tokens, self.heads, self.kv_heads, self.top_k = tokens, heads, kv_heads, top_k
        self._rng = np.random.default_rng(0)
        self.key, self.value = (jax.device_put(self._normal(tokens, kv_heads)) for _ in range(2))
        self.query = self._repeated(tokens, heads)
        own = np.arange(tokens)[:, None, None] // BLOCK
        lists = np.broadcast_to(own - np.arange(top_k), (tokens, kv_heads, top_k)).copy()
        lists[..., -1] = 0
        lists[..., -3:-1] = self._rng.integers(0, own + 1, (tokens, kv_heads, 2))
        self.lists = lists[None].astype(np.int32)  # the first, the latest, and two of its own
        self.positions = np.arange(tokens, dtype=np.int32)[None]

    def __str__(self) -> str:
        return (
            f"{self.tokens:,} tokens, {self.heads} / {self.kv_heads} heads of size {HEAD_DIM}, "
            f"top-{self.top_k} blocks of {BLOCK}, causal, bfloat16"
        )

    def _normal(self, tokens: int, heads: int, size: int = HEAD_DIM) -> np.ndarray:
        return self._rng.standard_normal((1, tokens, heads, size), np.float32).astype(jnp.bfloat16)

    def _repeated(self, tokens: int, heads: int, size: int = HEAD_DIM) -> jax.Array:
        """The host is too slow to draw all of it. The period is a prime, so no tile repeats."""
        return jnp.asarray(self._normal(251, heads, size))[:, np.arange(tokens) % 251]

    def _index_arrays(self) -> list[np.ndarray]:
        """Small multiples of a half, so that the scores are exact."""
        shapes = [(1, self.tokens, heads, HEAD_DIM) for heads in (self.kv_heads, 1)]
        return [(self._rng.integers(-3, 4, shape) / 2).astype(jnp.bfloat16) for shape in shapes]

    def _queries(self) -> dict[str, Any]:
        return dict(query=self.query, block_indices=self.lists, query_positions=self.positions)

    def attention(self, format: Any = None, page_size: int = 0, decode_batch: int = 0) -> Call:
        """The sequences of a decode batch share the pool."""
        per_query, shared = self._queries(), {"key": self.key, "value": self.value}
        if format:
            shared = {name: quantize(x, format) for name, x in shared.items()}
        if decode_batch:
            per_query = {name: x[0, -decode_batch:, None] for name, x in per_query.items()}
        if not page_size:
            return Call(_attend, per_query, shared)
        pages = np.arange(self.tokens // page_size, dtype=np.int32)
        table = self._rng.permuted(np.tile(pages, (decode_batch or 1, 1)), axis=1)
        return Call(_attend_to_pages, per_query, shared | {"page_table": table})

    def narrow_attention(self) -> Call:
        call = self.attention("fp8")
        return call._replace(per_query=call.per_query | {"query": quantize(self.query, "fp8")})

    def small_cache(self) -> Call:
        """Of less than 128 KiB, for which Blackwell needs other tensor maps."""
        per_query = {name: x[:, :200] for name, x in self._queries().items()}
        per_query["query"] = per_query["query"][:, :, : self.heads // self.kv_heads]
        per_query["block_indices"] = per_query["block_indices"][:, :, :1]
        return Call(_attend, per_query, {name: self._normal(200, 1) for name in ("key", "value")})

    def merged_parts(self) -> Call:
        return self.attention()._replace(function=_attend_in_parts)

    def backward(self, deterministic: bool = False) -> Call:
        floats = ("query", "key", "value")
        return self.attention()._replace(floats=floats, deterministic=deterministic)

    def dense_window(self) -> Call:
        call = self.backward()
        del call.per_query["block_indices"]
        window = (self.tokens // 8, 0)
        return call._replace(
            function=functools.partial(_attend, block_indices=None, local_window_size=window)
        )

    def mixed_batch(self) -> Call:
        """Three sequences decode, and one takes a chunk."""
        queries, (index_query, index_key) = self.tokens // 4, self._index_arrays()
        pool = jnp.concatenate([index_key, self.key, self.value], 2)
        pool = pool.reshape(-1, 64, *pool.shape[2:]).swapaxes(1, 2)
        keys = np.cumsum([0, 70, self.tokens, self.tokens // 2, self.tokens - 1])
        packing = Packing.from_offsets(np.array([0, 1, 2, 5, queries]), keys, num_queries=queries)
        per_query: dict[str, Any] = dict(query=self.query, index_query=index_query)
        per_query = {name: x[:, :queries] for name, x in per_query.items()}
        per_query["packing"] = jax.tree.map(lambda x: x[None], packing)
        table = self._rng.permuted(np.tile(np.arange(len(pool), dtype=np.int32), (4, 1)), axis=1)
        return Call(_mixed_step, per_query, {"pool": pool, "page_table": table})

    def selection(self, format: Any = None) -> Call:
        select = functools.partial(select_blocks, top_k=self.top_k, is_causal=True)
        query, key = (_stored(x, format) for x in self._index_arrays())
        return Call(
            select, dict(index_query=query, query_positions=self.positions), {"index_key": key}
        )

    def loss(self, deterministic: bool = False) -> Call:
        query, key = self._index_arrays()
        per_query, shared = self._queries() | {"index_query": query}, {"key": self.key}
        loss = functools.partial(indexer_loss, is_causal=True)
        floats = ("index_query", "index_key")
        return Call(loss, per_query, shared | {"index_key": key}, floats, deterministic)

    def token_attention(self) -> Call:
        queries = self.tokens // 16
        lists = self._rng.integers(0, self.tokens, (1, queries, 1, self.tokens // 8), np.int32)
        per_query = dict(query=self._repeated(queries, self.heads, LATENT_DIM), token_indices=lists)
        shared = {"key_value": self._normal(self.tokens, 1, LATENT_DIM)}
        return Call(token_sparse_attention, per_query, shared)

    def token_backward(self, deterministic: bool = False) -> Call:
        floats = ("query", "key_value")
        return self.token_attention()._replace(floats=floats, deterministic=deterministic)

    def token_backward_with_values(self) -> Call:
        lists = self.token_attention().per_query["token_indices"]
        per_query = dict(query=self.query[:, : lists.shape[1]], token_indices=lists)
        shared = {"key_value": self.key, "value": self.value}
        return Call(token_sparse_attention, per_query, shared, ("query", *shared))

    def token_decode(self) -> Call:
        """From pages of fp8 and a second cache of NVFP4, with two groups of heads."""
        rows, query = self._normal(self.tokens, 1, LATENT_DIM), self._normal(3, 128, LATENT_DIM)
        lists = self._rng.integers(0, self.tokens, (2, 1, 3, 1, self.tokens // 16), np.int32)
        per_query = dict(query=query, token_indices=lists[0], extra_token_indices=lists[1])
        shared = {
            "key_value": quantize(rows.reshape(-1, 64, 1, LATENT_DIM), "fp8_latent"),
            "page_table": self._rng.permutation(self.tokens // 64).astype(np.int32)[None],
            "extra_key_value": quantize(rows, "nvfp4"),
        }
        return Call(token_sparse_attention, per_query, shared)

    def _token_index(self, queries: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each query's arrays, and the keys. Small multiples of a half make the scores exact."""
        shapes = (1, queries, self.heads, HEAD_DIM), (1, self.tokens, 1, HEAD_DIM)
        query, key = (
            (self._rng.integers(-3, 4, x, np.int8) / 2).astype(jnp.bfloat16) for x in shapes
        )
        weights = self._rng.integers(-2, 3, query.shape[:3]).astype(np.float32) / 8
        positions = self.positions[:, -queries:]
        per_query = dict(index_query=query, index_weights=weights, query_positions=positions)
        return per_query, {"index_key": key}

    def token_selection(self, format: Any = None) -> Call:
        """In fp8 it is a step of decode."""
        per_query, shared = self._token_index(2 if format == "fp8" else self.tokens // 16)
        per_query["index_query"] = _stored(per_query["index_query"], format)
        shared["index_key"] = _stored(shared["index_key"], format)
        select = functools.partial(select_tokens, top_k=self.tokens // 8, is_causal=True)
        return Call(select, per_query, shared)

    def token_loss(self) -> Call:
        _, queries, keys, *_ = self.token_attention()
        per_query, shared = self._token_index(self.tokens // 16)
        loss = functools.partial(token_indexer_loss, is_causal=True)
        floats = ("index_query", "index_key", "index_weights")
        return Call(loss, queries | per_query, keys | shared, floats)


CALLS: dict[str, Callable[[Job], Call]] = {
    "attention": Job.attention,
    "combine": Job.merged_parts,
    "small-cache": Job.small_cache,
    "backward": Job.backward,
    "deterministic-backward": lambda job: job.backward(deterministic=True),
    "paged-prefill": lambda job: job.attention(page_size=16),
    "fp8-prefill": lambda job: job.attention("fp8"),
    "all-fp8-prefill": Job.narrow_attention,
    "paged-nvfp4-prefill": lambda job: job.attention("nvfp4", 128),
    "paged-decode": lambda job: job.attention(None, 128, decode_batch=64),
    "fp8-decode": lambda job: job.attention("fp8", decode_batch=1),
    "paged-nvfp4-decode": lambda job: job.attention("nvfp4", 64, decode_batch=64),
    "dense-window-backward": Job.dense_window,
    "mixed-batch": Job.mixed_batch,
    "selection": Job.selection,
    "fp8-selection": lambda job: job.selection("fp8"),
    "nvfp4-selection": lambda job: job.selection("nvfp4"),
    "indexer-loss": Job.loss,
    "deterministic-indexer-loss": lambda job: job.loss(deterministic=True),
    "token-attention": Job.token_attention,
    "token-backward": Job.token_backward,
    "deterministic-token-backward": lambda job: job.token_backward(deterministic=True),
    "token-backward-with-values": Job.token_backward_with_values,
    "two-cache-token-decode": Job.token_decode,
    "token-selection": Job.token_selection,
    "fp8-token-selection": lambda job: job.token_selection("fp8"),
    "nvfp4-token-selection": lambda job: job.token_selection("nvfp4"),
    "token-indexer-loss": Job.token_loss,
}
