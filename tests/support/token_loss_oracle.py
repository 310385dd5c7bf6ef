"""Hostile inputs for `token_indexer_loss`, and its value and gradients in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support.cases import INT_MAX, INT_MIN, Case, make_case
from support.gradient_oracle import assert_gradient
from support.token_select_oracle import visible_tokens


@dataclasses.dataclass(frozen=True)
class LossCase:
    teacher: Case  # its key is `key_value`, and its options describe the sequences
    index: tuple  # the query, the key and the weights
    lists: np.ndarray | None
    options: dict

    def attended(self):
        """Yield the place of each query that has tokens, and those as keys of its batch row."""
        for at, keys, seen, _ in visible_tokens(self.teacher):
            tokens = np.flatnonzero(seen)
            if self.lists is not None:
                lengths = self.options.get("top_k_lengths")
                listed = self.lists[at][0, : None if lengths is None else max(lengths[at], 0)]
                tokens = listed[np.isin(listed, tokens)]
            if len(tokens):
                yield at, keys.start + tokens

    def api_options(self):
        return self.teacher.api_options() | self.options

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)


def make_loss_case(
    *, heads=16, head_dim=576, index_heads=8, index_dim=64, top_k=70, queries=7, keys=300,
    kv_heads=1, lengths=False, filler=np.nan, seed=0, **layout,
):  # fmt: skip
    """A `top_k` of None is dense. `filler` goes in all that must not matter."""
    teacher = make_case(
        kv_heads=kv_heads, group=heads // kv_heads, head_dim=head_dim, queries=queries, keys=keys,
        filler=None, seed=seed, **layout,
    )  # fmt: skip
    rng, rows, dtype = np.random.default_rng(seed + 1), teacher.query.shape[:2], teacher.query.dtype
    index = (
        rng.standard_normal((*rows, index_heads, index_dim)).astype(dtype),
        rng.standard_normal((*teacher.key.shape[:2], 1, index_dim)).astype(dtype),
        rng.standard_normal((*rows, index_heads), np.float32) * 2 * index_heads**-0.5,
    )
    lists, options, shape = None, {}, (*rows, 1, top_k)
    if top_k is not None:
        wild = rng.choice([-1, -1, keys, INT_MIN, INT_MAX], shape)
        drawn = rng.integers(0, 1 + keys * rng.choice([0.1, 1], (*rows, 1, 1)), shape)
        lists = np.int32(np.where(rng.random(shape) < 0.1, wild, drawn))
        lists[rng.random(rows) < 0.1] = -1
    if lengths:
        options["top_k_lengths"] = rng.choice([-3, 1, 33, top_k // 2, top_k + 1000], rows)
    case = LossCase(teacher, index, lists, options)
    idle, unused = np.ones(rows, bool), np.ones(teacher.key.shape[:2], bool)
    for at, tokens in case.attended():
        idle[at] = unused[at[0], tokens] = False
    teacher.query[idle] = index[0][idle] = index[2][idle] = filler
    teacher.key[unused] = index[1][unused] = filler
    return case


def teacher_logits(case, at, tokens):
    query, key = np.float64(case.teacher.query[at]), np.float64(case.teacher.key[at[0], tokens])
    logits = query.reshape(key.shape[1], -1, key.shape[2]) @ key.transpose(1, 2, 0)
    return logits.reshape(len(query), -1) * case.options.get("scale", key.shape[2] ** -0.5)


def teacher_lse(case):
    lse = np.full(case.teacher.query.shape[:3], -np.inf, np.float32)
    for at, tokens in case.attended():
        lse[at] = np.logaddexp.reduce(teacher_logits(case, at, tokens), 1)
    return lse


def expected(case, d_loss, rounded_to=None, magnitudes=False):
    """The loss and its three gradients; the options are those of `gradient_oracle.gradients`."""
    size = np.abs if magnitudes else np.positive

    def round_(x):
        """To a type's precision, at any size."""
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.float64(fraction.astype(rounded_to)), exponent) if rounded_to else x

    query, key, weights = map(np.float64, case.index)
    loss, (d_query, d_key, d_weights) = (
        np.zeros(d_loss.shape),
        map(np.zeros_like, (query, key, weights)),
    )
    scale = case.options.get("index_scale", key.shape[-1] ** -0.5)
    for at, tokens in case.attended():
        logits, keys = teacher_logits(case, at, tokens), key[at[0], tokens, 0]
        given = case.options.get("residual")
        lse = np.logaddexp.reduce(logits, 1) if given is None else np.float64(given[at])
        p = np.exp(logits - lse[:, None])[lse != -np.inf].sum(0)
        if p.sum() == 0:
            continue
        p, products = p / p.sum(), keys @ query[at].T
        log_q = scale * np.maximum(products, 0) @ weights[at]
        log_q -= np.logaddexp.reduce(log_q)
        loss[at] = (p * (np.log(np.maximum(p, 1e-300)) - log_q)).sum()
        d_scores = (np.exp(log_q) + size(-p)) * size(d_loss[at] * scale)
        d_products = round_(d_scores[:, None] * size(weights[at]) * (products > 0))
        d_query[at], d_weights[at] = d_products.T @ size(keys), d_scores @ np.maximum(products, 0)
        np.add.at(d_key[at[0], :, 0], tokens, d_products @ size(query[at]))
    return loss, round_(d_query), round_(d_key), d_weights


def check_token_loss(backend, case, cotangent=1.0, **config):
    shape, dtype = (*case.index[2].shape[:2], 1), case.index[0].dtype
    d_loss = np.random.default_rng(2).standard_normal(shape, np.float32) * np.float32(cotangent)
    options = case.api_options() | backend.options(**config)

    @jax.jit
    def run(teacher, index, lists):
        def function(*index):
            return jsa.token_indexer_loss(*teacher, *index, lists, **options)

        loss, pull_back = jax.vjp(function, *index)
        return loss, *pull_back(d_loss)

    got = run(case.teacher.arrays[:2], case.index, case.lists)
    want, baseline, sizes = (
        expected(case, d_loss, **how) for how in ({}, {"rounded_to": dtype}, {"magnitudes": True})
    )
    assert [x.dtype for x in got] == [np.float32, *(x.dtype for x in case.index)]
    np.testing.assert_allclose(got[0], want[0], rtol=2e-4, atol=2e-4, equal_nan=False)
    for i in (1, 2):
        rounding = max(float(jnp.finfo(dtype).eps) / 2, 2.0**-14)  # the teacher's logits err too
        assert_gradient(got[i], want[i], baseline[i], sizes[i], rounding)
    assert (np.abs(np.asarray(got[3]) - want[3]) <= 1e-4 * sizes[3].max(-1, keepdims=True)).all()
