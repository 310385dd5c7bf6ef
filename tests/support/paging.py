"""Move a case's keys to shuffled pages, with NaN in everything that no sequence uses."""

import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support import oracle
from support.cases import INT_MAX, INT_MIN, make_case

WILD_ENTRIES = (-1, INT_MIN, INT_MAX, 2**20)


PHASES = {
    "prefill": {"queries": 300, "keys": 300, "group": 4, "query_seq_lengths": [300], "top_k": 2},
    "chunk": {"batch": 2, "queries": 40, "key_value_seq_lengths": [897, 700], "group": 16},
    "decode": {"batch": 3, "queries": 1, "key_value_seq_lengths": [897, 129, 0], "group": 16},
    "mix": {
        "offsets": ([0, 1, 1, 2, 60, 63], [0, 777, 800, 1057, 1900, 1950]),
        "queries": 64,
        "keys": 2000,
    },
}


def phase(name, **sizes):
    return make_case(**{"is_causal": True, "head_dim": 128} | PHASES[name] | sizes)


def paginate(case, page_size, holes=0.0, seed=0):
    """Return the pools, the table, and the case without the keys whose entries became wild."""
    rng, spans = np.random.default_rng(seed), [(b, k) for b, _, k, _ in oracle.sequences(case)]
    width = max((-(-(keys.stop - keys.start) // page_size) for _, keys in spans), default=0)
    width += case.offsets is not None or "key_value_seq_lengths" in case.options  # unused entries
    count = len(spans) * width + 2
    pools = np.full((2, count, page_size, *case.key.shape[2:]), np.nan, case.key.dtype)
    table, free = rng.choice([*WILD_ENTRIES, 0], (len(spans), width)), list(rng.permutation(count))
    missing = np.zeros(case.key.shape[:2], bool)
    for entries, (b, keys) in zip(table, spans, strict=True):
        for i, first in enumerate(range(keys.start, keys.stop, page_size)):
            rows = slice(first, min(first + page_size, keys.stop))
            missing[b, rows] = rng.random() < holes
            entries[i] = rng.choice([*WILD_ENTRIES, count]) if missing[b, first] else free.pop()
            if not missing[b, first]:
                pools[:, entries[i], : rows.stop - first] = case.key[b, rows], case.value[b, rows]
    options = case.options
    if case.offsets is None:
        options = {"key_value_seq_lengths": [case.key.shape[1]] * len(spans)} | options
    return pools, table.astype(np.int32), case.replace(missing=missing, options=options)


def quantized(x, format):
    """A cache in "e4m3", "fp8", "nvfp4" or None, and its exact values."""
    if format is None:
        return x, x
    if format == "e4m3":
        return x.astype(jnp.float8_e4m3fn), x.astype(jnp.float8_e4m3fn).astype(np.float32)
    cache = jsa.quantize(x, format)
    return cache, np.asarray(cache.dequantize())


def run_on_cache(backend, case, page_size=None, format=None, holes=0.0):
    """Return the results, and the case that they must be right for."""
    caches, exact = zip(*(quantized(x, format) for x in (case.key, case.value)), strict=True)
    case, extra = case.replace(key=exact[0], value=exact[1]), {}
    if page_size:
        pools, extra["page_table"], case = paginate(case, page_size, holes)
        caches = [like(cache, pool) for cache, pool in zip(caches, pools, strict=True)]
    return backend.attend(case.query, *caches, case.indices, **case.api_options(), **extra), case


def like(cache, pool):
    """A pool of exact values, in a cache's format. Rounding them again changes nothing."""
    if isinstance(cache, jsa.Quantized):
        return jsa.quantize(pool, cache.format, tensor_scale=cache.tensor_scale)
    return pool.astype(cache.dtype)
