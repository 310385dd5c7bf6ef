"""Token selection by a plain sort, in float64."""

import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support import oracle


def index_weights(case):
    """Halves of either sign, which keep the scores of `index_case` exact."""
    return np.float32(np.random.default_rng(3).integers(-3, 5, case.query.shape[:3]) / 2)


def visible_tokens(case):
    """Yield each query's place, its sequence's keys, which of those it sees, and its position."""
    for b, queries, keys, positions in oracle.sequences(case):
        key = np.arange(keys.stop - keys.start)
        exists = np.ones(len(key), bool) if case.missing is None else ~case.missing[b, keys]
        for t, position in zip(range(queries.start, queries.stop), positions.tolist(), strict=True):
            last = position if case.options.get("is_causal") else len(key)
            yield (b, t), keys, exists & (key <= last), position


def token_scores(query, keys, weights):
    with np.errstate(invalid="ignore"):
        return (np.maximum(np.float64(keys) @ np.float64(query).T, 0) * weights).sum(1)


def best_tokens(scores, tokens, top_k):
    """NumPy sorts NaN last, and both zeros as one."""
    return np.sort(tokens[np.argsort(-scores[tokens], kind="stable")[:top_k]])


def expected(case, weights, top_k, local_tokens=0, initial_tokens=0):
    shape = (*case.query.shape[:2], 1, top_k)
    lists, listed = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    for at, keys, seen, position in visible_tokens(case):
        scores = token_scores(case.query[at], case.key[at[0], keys, 0], weights[at])
        tokens = np.flatnonzero(seen)
        forced = (tokens < initial_tokens) | (tokens <= position) & (
            tokens > position - local_tokens
        )
        others = best_tokens(scores, tokens[~forced], top_k - forced.sum())
        chosen, scores[tokens[forced]] = np.union1d(tokens[forced], others), np.inf
        lists[at][0, : len(chosen)], listed[at][0, : len(chosen)] = chosen, scores[chosen]
    return lists, listed


def _block_scaled(x, format, rng):
    """From -3 to 3. A NaN goes into its block's scale."""
    size = 16 if format == "nvfp4" else 32
    scales = rng.choice([0.5, 1, 2, -1 if size == 16 else 4], (*x.shape[:-1], x.shape[-1] // size))
    scales[np.isnan(x.reshape(*scales.shape, size)).any(-1)] = np.nan
    exact, x = 0.5 * x * scales.repeat(size, -1), np.nan_to_num(x)
    if format == "mxfp8":
        leaves = x.astype(jnp.float8_e4m3fn), scales.astype(jnp.float8_e8m0fnu)
    else:
        codes = np.uint8(np.array([0, 2, 4, 5])[np.int32(abs(x))] + 8 * (x < 0))
        leaves = codes[..., ::2] | codes[..., 1::2] << 4, scales.astype(jnp.float8_e4m3fn)
    return jsa.Quantized(*map(jnp.asarray, leaves), np.float32(0.5)), exact


def stored(x, format, seed=0):
    """Small integers in a format, with scales that are powers of two; and their exact values."""
    if format is None:
        return x, x
    data, rng = jnp.asarray(x, jnp.float8_e4m3fn), np.random.default_rng(seed)
    if format == "e4m3":
        return data, x
    if format in ("nvfp4", "mxfp8"):
        return _block_scaled(np.float64(x), format, rng)
    scales = np.float32(rng.choice([0.5, 1, 2, -1], (*x.shape[:-1], 1)))
    narrow = jsa.Quantized(data, scales if format == "fp8_rows" else None, np.float32(0.5))
    return narrow, np.float64(x) * 0.5 * (np.abs(scales) if format == "fp8_rows" else 1)


def check_token_selection(
    backend, case, weights=None, query=None, key=None, config=None, page_table=None, **counts
):
    """`query` and `key` stand for the case's."""
    weights = index_weights(case) if weights is None else weights
    options = {name: x for name, x in case.api_options().items() if name != "block_size"}
    lists, scores = jsa.select_tokens(
        case.query if query is None else query,
        case.key if key is None else key,
        weights,
        page_table=page_table,
        return_scores=True,
        **counts | options | backend.options(**config or {}),
    )
    want = expected(case, weights, **counts)
    assert (lists.dtype, scores.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(lists, want[0])
    np.testing.assert_array_equal(scores, want[1])
