"""Hostile token-sparse inputs, and their results and gradients in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from support import oracle
from support.cases import INT_MAX, INT_MIN
from support.gradient_oracle import assert_gradient


@dataclasses.dataclass(frozen=True)
class TokenCase:
    query: np.ndarray
    key_value: np.ndarray
    indices: np.ndarray
    options: dict

    def lists(self):
        """Yield each query's place, and the tokens that count."""
        for at in np.ndindex(self.query.shape[:2]):
            length = self.options["top_k_lengths"][at] if "top_k_lengths" in self.options else None
            tokens = self.indices[at][0, : None if length is None else max(length, 0)]
            yield at, tokens[(tokens >= 0) & (tokens < self.key_value.shape[1])]

    def attend(self, query, key_value, sinks=None, **options):
        flags = {"return_residual": True, "return_max_logits": True, "sinks": sinks}
        return jsa.token_sparse_attention(
            query, key_value, self.indices, **self.options | flags | options
        )

    @property
    def floats(self):
        return (
            self.query,
            self.key_value,
            *[self.options[n] for n in ("sinks",) if n in self.options],
        )


def make_token_case(
    *, batch=1, queries=5, keys=300, heads=64, head_dim=576, top_k=70, dtype=jnp.bfloat16,
    lengths=False, indices=None, filler=np.nan, seed=0, **options,
):  # fmt: skip
    """`filler` goes in every token that nobody lists, and every query with no tokens."""
    rng, rows = np.random.default_rng(seed), (batch, queries, heads)
    query = rng.standard_normal((*rows, head_dim), "f4") * rng.choice([0.1, 1, 6], (*rows, 1))
    key_value = rng.standard_normal((batch, keys, 1, head_dim), "f4")
    shape = (batch, queries, 1, top_k)
    if indices is None:
        wild = rng.choice([-1, -1, keys, INT_MIN, INT_MAX], shape)
        indices = np.where(rng.random(shape) < 0.1, wild, rng.integers(1, max(keys, 2), shape))
        indices[rng.random(shape[:2]) < 0.1] = -1
    indices = np.broadcast_to(indices, (*shape[:3], np.shape(indices)[-1])).astype(np.int32)
    if lengths:
        options["top_k_lengths"] = rng.choice(
            [-3, 0, 1, 32, 33, top_k // 2, top_k + 1000], shape[:2]
        )
        past = np.arange(indices.shape[-1]) >= options["top_k_lengths"][..., None, None]
        indices = np.where(past, 0, indices)  # which nobody else lists
    case = TokenCase(query.astype(dtype), key_value.astype(dtype), indices, options)
    unused = np.ones((batch, keys), bool)
    for at, tokens in case.lists():
        unused[at[0], tokens] = False
        if not len(tokens):
            case.query[at] = filler
    case.key_value[unused] = filler
    return case


def compute(case, cotangents, rounded_to=None, magnitudes=False):
    """The three results and the three gradients; options as in `gradient_oracle.gradients`."""
    size = np.abs if magnitudes else np.positive

    def round_(x):
        return x.astype(rounded_to).astype(np.float64) if rounded_to else x

    query, key_value, d_output, d_lse = (
        x.astype(np.float64) for x in (*case.floats[:2], *cotangents)
    )
    scale = case.options.get("scale", query.shape[-1] ** -0.5)
    sinks = np.float64(case.options.get("sinks", np.full(query.shape[2], -np.inf)))
    output, d_query, d_key_value, d_sinks = map(np.zeros_like, (d_output, query, key_value, sinks))
    lse, largest = np.full((2, *query.shape[:3]), -np.inf)
    for at, tokens in case.lists():
        if len(tokens):
            keys, d_out = key_value[at[0], tokens, 0], size(d_output[at])
            logits = query[at] @ keys.T * scale
            lse[at], largest[at] = np.logaddexp.reduce(logits, 1), logits.max(1)
            weights, values = np.exp(logits - lse[at][:, None]), size(keys[:, :512])
            share = np.exp(-np.logaddexp(0, sinks - lse[at]))[:, None]
            output[at] = round_(share * (round_(weights) @ values))
            delta = (output[at] * d_out).sum(1, keepdims=True)
            slopes = share * (d_out @ values.T) + size(-share * delta) + size(d_lse[at][:, None])
            d_scores = round_(weights * slopes) * size(scale)
            d_query[at], added = d_scores @ size(keys), d_scores.T @ size(query[at])
            added[:, :512] += round_(weights * share).T @ d_out
            np.add.at(d_key_value[at[0], :, 0], tokens, added)
            d_sinks += size(-delta * (1 - share))[:, 0]
    return output, lse, largest, round_(d_query), round_(d_key_value), d_sinks


def make_cotangents(case):
    rng, rows = np.random.default_rng(1), case.query.shape[:3]
    d_output, d_lse = rng.standard_normal((*rows, 512), "f4"), rng.standard_normal(rows, "f4")
    for at, tokens in case.lists():
        if not len(tokens):
            d_output[at] = d_lse[at] = np.nan
    return d_output.astype(case.query.dtype), d_lse


def assert_right_tokens(case, results, gradients=None):
    cotangents, dtype = make_cotangents(case), case.query.dtype
    want, baseline = compute(case, cotangents), compute(case, cotangents, dtype)
    oracle.assert_lse(results[1], want[1])
    oracle.assert_lse(results[2], want[2])
    oracle.assert_within_bound(results[0], want[0], baseline[0])
    if gradients:
        sizes = compute(case, cotangents, magnitudes=True)
        rounding = float(jnp.finfo(dtype).eps) / 2
        for got, i in zip(gradients, (3, 4), strict=False):
            assert_gradient(got, want[i], baseline[i], sizes[i], rounding)
        for got in gradients[2:]:
            assert (np.abs(np.asarray(got) - want[5]) <= rounding * sizes[5] / 8 + 1e-20).all()


def check_tokens(backend, case, **config):
    options = backend.options(**config)

    @jax.jit
    def run(floats, cotangents):
        results, pull_back = jax.vjp(lambda *floats: case.attend(*floats, **options), *floats)
        return results, pull_back((*cotangents, cotangents[1]))

    assert_right_tokens(case, *run(case.floats, make_cotangents(case)))
