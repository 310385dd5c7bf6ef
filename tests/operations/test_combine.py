"""`combine` against float64, and against attention over the union of its parts."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._kernels.catalog import matching
from support import oracle
from support.cases import make_case


def merged(outputs, residuals, sinks, dtype):
    outputs, residuals = outputs.astype(dtype), residuals.astype(dtype)
    lse = np.logaddexp.reduce(residuals, axis=0, initial=-np.inf)
    live, safe_lse = residuals > -np.inf, np.where(lse > -np.inf, lse, 0)
    weights = np.exp(residuals - safe_lse - np.logaddexp(0, sinks.astype(dtype) - safe_lse))
    return (weights[..., None] * np.where(live[..., None], outputs, 0)).sum(0), lse


@pytest.mark.parametrize("dtype", [variant.dtype for variant in matching("sm_90a/combine")])
@pytest.mark.parametrize("shape", [(1, 4, 8), (3, 2, 37, 4, 128), (9, 700, 4, 72), (0, 5, 4, 64)])
def test_against_float64(backend, dtype, shape):
    rng, sinks = np.random.default_rng(0), np.array([-np.inf, 2, np.inf, -1], np.float32)
    outputs = rng.standard_normal(shape).astype(jnp.dtype(dtype))
    residuals = (rng.standard_normal(shape[:-1]) * rng.choice([1, 30], shape[:-1])).astype("f4")
    ignored = rng.random(shape[:-1]) < 0.4
    residuals[ignored], outputs[ignored] = -np.inf, np.nan
    output, lse = jsa.combine(outputs, residuals, sinks=sinks, **backend.options())
    want, want_lse = merged(outputs, residuals, sinks, np.float64)
    assert output.dtype == outputs.dtype
    oracle.assert_lse(lse, want_lse)
    baseline = merged(outputs, residuals, sinks, np.float32)[0].astype(outputs.dtype)
    oracle.assert_within_bound(output, want, baseline.astype(np.float64))


def test_parts_add_up_to_the_whole(backend):
    case = make_case(is_causal=True, sinks=np.linspace(-2, 6, 8, dtype=np.float32))
    parts = [
        backend.attend(
            *case.arrays[:3], np.where(case.indices % 3 == i, case.indices, -1), is_causal=True
        )
        for i in range(3)
    ]
    outputs, residuals = map(jnp.stack, zip(*parts, strict=True))
    results = jsa.combine(outputs, residuals, sinks=case.options["sinks"], **backend.options())
    oracle.assert_right(results, case)


def test_nan_in_a_live_part_shows(backend):
    residuals = np.array([[np.nan, np.nan, 0], [-np.inf, 0, 0]], np.float32)
    output, lse = jsa.combine(np.ones((2, 3, 8), np.float32), residuals, **backend.options())
    assert np.isnan(lse).tolist() == np.isnan(output).all(-1).tolist() == [True, True, False]
