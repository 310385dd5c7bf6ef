"""Attention in NumPy with dense masks, sharing nothing with the package, and the accuracy bound."""

from itertools import accumulate, pairwise

import jax.numpy as jnp
import numpy as np


def _clamp(value, high):
    return min(max(int(value), 0), high)


def sequences(case):
    """Yield each sequence's batch row, queries, keys and query positions."""
    (batch, queries), keys, options = case.query.shape[:2], case.key.shape[1], case.options
    for b in range(batch):
        if case.offsets is not None:
            q, k = (np.broadcast_to(x, (batch, np.shape(x)[-1]))[b] for x in case.offsets)
            q = accumulate((_clamp(x, queries) for x in q), max)
            k = accumulate((_clamp(x, keys) for x in k), max)
            spans = list(zip(pairwise(q), pairwise(k), strict=True))
        else:
            q = _clamp(options.get("query_seq_lengths", [queries] * batch)[b], queries)
            k = _clamp(options.get("key_value_seq_lengths", [keys] * batch)[b], keys)
            spans = [((0, q), (0, k))]
        for (q0, q1), (k0, k1) in spans:
            positions = np.arange(q1 - q0) + (k1 - k0) - (q1 - q0)
            if "query_positions" in options:
                positions = np.asarray(options["query_positions"])[b, q0:q1]
            yield b, slice(q0, q1), slice(k0, k1), positions


def masks(case):
    """Yield the batch row, key-value head, queries, keys and mask of each sequence and head."""
    for b, queries, keys, positions in sequences(case):
        key = np.arange(keys.stop - keys.start)
        block = key // case.block_size
        visible = key <= positions[:, None] if case.options.get("is_causal") else True
        if (window := case.options.get("local_window_size")) is not None:
            (left, right), ahead = np.broadcast_to(window, 2), key - np.int64(positions)[:, None]
            visible = visible & (ahead >= -left) & (ahead <= right)
        if case.missing is not None:
            visible = visible & ~case.missing[b, keys]
        for head in range(case.key.shape[2]):
            numbers = np.arange(block.max(initial=0) + 1)
            listed = np.ones((len(positions), len(numbers)), bool)
            if case.indices is not None:
                listed = (case.indices[b, queries, head][:, :, None] == numbers).any(1)
            yield b, head, queries, keys, listed[:, block] & visible


def attention(case, rounded_to=None):
    """In float64; or the baseline: float32, with weights and results rounded to a type."""
    dtype = np.float32 if rounded_to else np.float64

    def round_(x):
        return x.astype(rounded_to).astype(dtype) if rounded_to else x

    query, key, value = (x.astype(dtype) for x in case.arrays[:3])
    group = query.shape[2] // key.shape[2]
    scale = case.options.get("scale", query.shape[-1] ** -0.5)
    sinks = np.asarray(case.options.get("sinks", np.full(query.shape[2], -np.inf)), dtype)
    output, lse = np.zeros_like(query), np.full(query.shape[:3], -np.inf, dtype)
    for b, head, queries, keys, mask in masks(case):
        rows, used = mask.any(1), mask.any(0)
        if not rows.any():
            continue
        tokens, mask = queries.start + np.flatnonzero(rows), mask[rows][:, used]
        k, v = key[b, keys, head][used], value[b, keys, head][used]
        for n in range(head * group, (head + 1) * group):
            logits = np.where(mask, query[b, tokens, n] @ k.T * dtype(scale), -np.inf)
            peak = logits.max(1, keepdims=True)
            weights = np.exp(logits - peak)
            total = weights.sum(1, keepdims=True)
            lse[b, tokens, n] = (peak + np.log(total))[:, 0]
            share = np.exp(-np.logaddexp(0, sinks[n] - lse[b, tokens, n]))[:, None]
            output[b, tokens, n] = round_(round_(weights / total) @ v * share)
    return output, lse


def assert_within_bound(got, want, baseline):
    """The largest error is at most twice the baseline's, plus one rounding of the largest value.

    Rows get a looser bound of their own, so that a small wrong row cannot hide behind large ones.
    """
    assert got.shape == want.shape
    rounding = float(jnp.finfo(got.dtype).eps) / 2
    error, allowed = np.abs(np.asarray(got, np.float64) - want), np.abs(baseline - want)
    assert not np.isnan(error).any(), f"NaN in rows {np.argwhere(np.isnan(error).any(-1))[:5]}"
    largest = np.abs(want).max(-1, initial=0)
    row_bound = 4 * allowed.max(-1, initial=0) + 8 * rounding * largest + 1e-6 * (largest > 0)
    wrong = error.max(-1, initial=0) > row_bound
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} rows, first {np.argwhere(wrong)[:5]}"
    assert error.max(initial=0) <= 2 * allowed.max(initial=0) + rounding * largest.max(initial=0)


def assert_lse(got, want):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=1e-5, equal_nan=False)


def assert_right(results, case):
    output, lse = results
    assert output.dtype == case.query.dtype
    want, want_lse = attention(case)
    assert_lse(lse, want_lse)
    assert_within_bound(output, want, attention(case, case.query.dtype)[0])


def assert_bit_equal(results, others):
    for got, want in zip(results, others, strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (got, want)))
