"""Inputs that are hostile by default: holes, repeats, wild entries, and NaN wherever allowed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support import oracle

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


LAYOUTS = {
    "plain": {},
    "causal": {"is_causal": True},
    "more queries than keys": {"is_causal": True, "queries": 700, "keys": 641, "group": 2},
    "padded": {
        "batch": 3,
        "query_seq_lengths": [50, 13, 0],
        "key_value_seq_lengths": [769, 900, 40],
    },
    "padded causal": {
        "batch": 3,
        "is_causal": True,
        "query_seq_lengths": [49, 50, 25],
        "key_value_seq_lengths": [641, 20, 767],
    },
    "positions": {
        "batch": 2,
        "is_causal": True,
        "query_positions": np.random.default_rng(1).integers(-20, 950, (2, 50)),
    },
    "packed": {"offsets": ([0, 7, 7, 30, 47], [0, 513, 600, 601, 1430]), "keys": 1500},
    "packed causal": {
        "batch": 2,
        "is_causal": True,
        "keys": 1500,
        "offsets": ([[2, 25, 26, 50], [0, 13, 37, 44]], [[5, 700, 705, 1500], [0, 0, 777, 1499]]),
    },
}


def random_on_device(seed, shape):
    """A huge array whose rows differ, made without a huge temporary."""
    base = jax.random.normal(jax.random.key(seed), (1021, *shape[1:]), jnp.bfloat16)
    return jax.jit(lambda base: base[jnp.arange(shape[0]) % 1021])(base)


def log_uniform(rng, high):
    return int(np.exp(rng.uniform(0, np.log(high + 1))))


@dataclasses.dataclass(frozen=True)
class Case:
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    indices: np.ndarray | None
    options: dict  # for block_sparse_attention
    offsets: tuple | None = None  # for Packing.from_offsets
    missing: np.ndarray | None = None  # [B, S]: keys on pages that do not exist

    @property
    def arrays(self):
        return self.query, self.key, self.value, self.indices

    @property
    def block_size(self):
        return self.options.get("block_size", 128)

    def api_options(self):
        if self.offsets is None:
            return self.options
        packing = jsa.Packing.from_offsets(*self.offsets, num_queries=self.query.shape[1])
        return self.options | {"packing": packing}

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def filled(self, filler):
        """With `filler` in every query that has no keys, and every block that nobody attends to."""
        batch, _, kv_heads, _ = self.key.shape
        live_queries = np.zeros((batch, self.query.shape[1], kv_heads), bool)
        live_keys = np.zeros(self.key.shape[:3], bool)
        for b, head, queries, keys, mask in oracle.masks(self):
            block = np.arange(mask.shape[1]) // self.block_size
            live_queries[b, queries, head] = mask.any(1)
            live_keys[b, keys, head] = np.isin(block, block[mask.any(0)])
        query, key, value = (x.copy() for x in self.arrays[:3])
        query[~live_queries.repeat(query.shape[2] // kv_heads, 2)] = filler
        key[~live_keys] = value[~live_keys] = filler
        return self.replace(query=query, key=key, value=value)


def hostile_lists(rng, shape, blocks):
    """Some blocks are shared by neighbours and some are not, so that both kernels have work."""
    batch, queries, kv_heads, top_k = shape
    lists = rng.integers(0, max(blocks, 1), shape)
    shared = rng.integers(0, max(blocks, 1), (batch, queries // 29 + 1, kv_heads, top_k))
    sharing = rng.choice([0.0, 0.5, 0.9, 1.0], shared.shape).repeat(29, 1)[:, :queries]
    lists = np.where(rng.random(shape) < sharing, shared.repeat(29, 1)[:, :queries], lists)
    if blocks > 3:
        lists[lists == 2] = 3  # nobody chooses block 2
    wild = rng.choice([-1, -1, -7, blocks, blocks + 1000, 2**24, 2**25, INT_MIN, INT_MAX], shape)
    lists = np.where(rng.random(shape) < 0.1, wild, lists)
    lists[rng.random(shape[:3]) < 0.03] = -1
    return rng.permuted(lists, axis=-1).astype(np.int32)


def make_case(
    *,
    batch=1,
    queries=50,
    keys=900,
    kv_heads=2,
    group=4,
    head_dim=64,
    top_k=4,
    dtype=jnp.bfloat16,
    offsets=None,
    indices=None,
    dense=False,
    filler=np.nan,
    seed=0,
    **options,
):
    """Flat and sharply peaked softmax rows are mixed, since either alone can hide a fault."""
    rng = np.random.default_rng(seed)
    rows = (batch, queries, kv_heads * group)
    query = rng.standard_normal((*rows, head_dim)) * rng.choice([0.1, 1, 6], (*rows, 1))
    key, value = rng.standard_normal((2, batch, keys, kv_heads, head_dim))
    shape = (batch, queries, kv_heads, top_k)
    if indices is None:
        longest = keys if offsets is None else min(keys, np.diff(offsets[1]).max(initial=0))
        indices = hostile_lists(rng, shape, -(-longest // options.get("block_size", 128)))
    else:
        indices = np.broadcast_to(indices, (*shape[:3], np.shape(indices)[-1])).copy()
    floats = (x.astype(dtype) for x in (query, key, value))
    case = Case(*floats, None if dense else indices, options, offsets)
    return case if filler is None else case.filled(filler)
