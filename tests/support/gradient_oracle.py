"""The gradients of attention in NumPy with dense masks, and their accuracy bound."""

import jax.numpy as jnp
import numpy as np

from support import oracle


def check_gradients(backend, case, **config):
    cotangents = make_cotangents(case)
    got = backend.gradients(case, cotangents, **config)
    assert_right_gradients(got, case, cotangents)
    return got


def make_cotangents(case, seed=0):
    """For the output and the lse. Rows without keys get NaN, which must go nowhere."""
    rng, lse = np.random.default_rng(seed), oracle.attention(case)[1]
    d_output, d_lse = rng.standard_normal(case.query.shape), rng.standard_normal(lse.shape)
    d_output[lse == -np.inf] = d_lse[lse == -np.inf] = np.nan
    return d_output.astype(case.query.dtype), d_lse.astype(np.float32)


def gradients(case, cotangents, rounded_to=None, magnitudes=False):
    """In float64; or the baseline, which rounds P, dS and the results to a type.

    The output is such a result, and the baseline takes delta from it, since only it is saved.
    With `magnitudes`, nothing cancels: that gives the scale of each element's rounding errors.
    """
    dtype = np.float32 if rounded_to else np.float64
    size = np.abs if magnitudes else np.positive

    def round_(x):
        return x.astype(rounded_to).astype(dtype) if rounded_to else x

    query, key, value, d_output, d_lse = (x.astype(dtype) for x in (*case.arrays[:3], *cotangents))
    group, scale = query.shape[2] // key.shape[2], case.options.get("scale", query.shape[3] ** -0.5)
    sinks = np.asarray(case.options.get("sinks", np.full(query.shape[2], -np.inf)), dtype)
    d_query, d_key, d_value, d_sinks = map(np.zeros_like, (query, key, value, sinks))
    for b, head, queries, keys, mask in oracle.masks(case):
        rows, used = mask.any(1), mask.any(0)
        tokens, mask = queries.start + np.flatnonzero(rows), mask[rows][:, used]
        at = b, keys.start + np.flatnonzero(used), head
        for n in range(head * group, (head + 1) * group) if rows.any() else ():
            q, d_out = query[b, tokens, n], size(d_output[b, tokens, n])
            logits = np.where(mask, q @ key[at].T * dtype(scale), -np.inf)
            lse = np.logaddexp.reduce(logits, 1, keepdims=True)
            weights, share = np.exp(logits - lse), np.exp(-np.logaddexp(0, sinks[n] - lse))
            d_weights = share * (d_out @ size(value[at]).T)
            output = round_(share * (round_(weights) @ size(value[at])))
            delta = (output * d_out).sum(1, keepdims=True)
            slopes = d_weights + size(-share * delta) + size(d_lse[b, tokens, n, None])
            d_scores = round_(weights * slopes) * size(dtype(scale))
            d_query[b, tokens, n] = d_scores @ size(key[at])
            d_key[at] += d_scores.T @ size(q)
            d_value[at] += round_(weights * share).T @ d_out
            d_sinks[n] += size(-delta * (1 - share)).sum()
    return round_(d_query), round_(d_key), round_(d_value), d_sinks


def assert_gradient(got, want, baseline, magnitude, rounding):
    """The largest error is at most twice the baseline's, plus one rounding of the largest value.

    Each row is also within a few roundings of its magnitude, and exactly zero if that is.
    """
    assert got.shape == want.shape
    error = np.abs(np.asarray(got, np.float64) - want)
    assert not np.isnan(error).any(), f"NaN in rows {np.argwhere(np.isnan(error).any(-1))[:5]}"
    largest = magnitude.max(-1, initial=0)
    wrong = error.max(-1, initial=0) > 3 * rounding * largest + 1e-5 * (largest > 0)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} rows, first {np.argwhere(wrong)[:5]}"
    allowed = 2 * np.abs(baseline - want).max(initial=0) + rounding * np.abs(want).max(initial=0)
    assert error.max(initial=0) <= allowed


def assert_right_gradients(got, case, cotangents):
    dtype = case.query.dtype
    want, baseline = gradients(case, cotangents), gradients(case, cotangents, dtype)
    magnitudes, rounding = gradients(case, cotangents, magnitudes=True), jnp.finfo(dtype).eps / 2
    for i in range(3):
        assert got[i].dtype == dtype
        assert_gradient(got[i], want[i], baseline[i], magnitudes[i], float(rounding))
    if "sinks" in case.options:
        assert (np.abs(np.asarray(got[3]) - want[3]) <= rounding * magnitudes[3] / 8 + 1e-20).all()
