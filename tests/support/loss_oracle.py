"""The indexer's loss and its gradients in NumPy with dense masks."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support import oracle
from support.gradient_oracle import assert_gradient


def index_arrays(case, index_dim=64):
    """With NaN where the query, or all heads' keys, have it."""
    rng, (batch, keys, kv_heads, _) = np.random.default_rng(1), case.key.shape
    query = rng.standard_normal((*case.query.shape[:2], kv_heads, index_dim)) * 2
    key = rng.standard_normal((batch, keys, 1, index_dim))
    query[np.isnan(case.query[:, :, :: case.query.shape[2] // kv_heads, 0].astype("f4"))] = np.nan
    key[np.isnan(case.key[..., 0].astype("f4")).all(-1)] = np.nan
    return query.astype(case.query.dtype), key.astype(case.query.dtype)


def expected(case, index, d_loss, temperature=1.0, rounded_to=None, magnitudes=False):
    """The loss and its two gradients; the options are those of `gradient_oracle.gradients`."""
    size = np.abs if magnitudes else np.positive

    def round_(x):
        return x.astype(rounded_to).astype(np.float64) if rounded_to else x

    def log_softmax(q, k, mask):
        logits = np.where(mask, q @ k.T * q.shape[-1] ** -0.5 / temperature, -np.inf)
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)

    query, key, index_query, index_key = (x.astype(np.float64) for x in (*case.arrays[:2], *index))
    loss, d_query, d_key = np.zeros(d_loss.shape), *map(np.zeros_like, (index_query, index_key))
    group, scale = query.shape[2] // key.shape[2], index_key.shape[-1] ** -0.5 / temperature
    for b, head, queries, keys, mask in oracle.masks(case):
        rows, used = mask.any(1), mask.any(0)
        t = queries.start + np.flatnonzero(rows)
        j = keys.start + np.flatnonzero(used)
        mask = mask[rows][:, used]
        if not rows.any():
            continue
        heads = query[b, t, head * group : (head + 1) * group].swapaxes(0, 1)
        p = np.exp(log_softmax(heads, key[b, j, head], mask)).mean(0)
        log_q = np.where(mask, log_softmax(index_query[b, t, head], index_key[b, j, 0], mask), 0)
        loss[b, t, head] = (p * (np.log(np.maximum(p, 1e-300)) - log_q)).sum(1)
        slopes = round_((np.exp(log_q) * mask + size(-p)) * size(d_loss[b, t, head, None])) * scale
        d_query[b, t, head] = slopes @ size(index_key[b, j, 0])
        d_key[b, j, 0] += slopes.T @ size(index_query[b, t, head])
    return loss, round_(d_query), round_(d_key)


def check_loss(
    backend, case, index_dim=64, dense=False, config=None, temperature=1.0, weighted=False, **extra
):
    """If `weighted`, the loss comes as the gradient of its weights."""
    index, dtype = index_arrays(case, index_dim), case.query.dtype
    d_loss = np.random.default_rng(2).standard_normal(index[0].shape[:3], np.float32)
    extra |= case.api_options() | backend.options(**config or {}) | {"temperature": temperature}

    @jax.jit
    def run(query, key, indices, *index):
        def loss(index, weights=None):
            return jsa.indexer_loss(query, key, *index, indices, loss_weights=weights, **extra)

        if weighted:
            total, pull_back = jax.vjp(loss, index, d_loss / 4)
            gradients, d_weights = pull_back(np.float32(4))
            return d_weights / 4, *gradients, 4 * total, loss(index, d_loss)
        losses, pull_back = jax.vjp(loss, index)
        return losses, *pull_back(d_loss)[0]

    got = run(case.query, case.key, None if dense else case.indices, *index)
    want, baseline, magnitudes = (
        expected(case, index, d_loss, temperature, **how)
        for how in ({}, {"rounded_to": dtype}, {"magnitudes": True})
    )
    assert got[0].dtype == np.float32
    np.testing.assert_allclose(got[0], want[0], rtol=2e-4, atol=2e-4, equal_nan=False)
    for total in got[3:]:
        assert abs(total - (got[0] * d_loss).sum()) <= 1e-5 * abs(got[0] * d_loss).sum()
    for i in (1, 2):
        assert_gradient(
            got[i], want[i], baseline[i], magnitudes[i], float(jnp.finfo(dtype).eps) / 2
        )
    return got
