"""Scales that are computed inside `jit`, and their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support import oracle
from support.cases import make_case
from support.comparisons import assert_alike, stacked
from support.lowering import cuda_text
from support.operations import OPERATIONS, every_operation

with_scale = every_operation(having=["query"])


@with_scale
@pytest.mark.parametrize("scale", [0.0625, pytest.param(-0.25, marks=pytest.mark.full)])
def test_a_traced_scale_equals_a_number(backend, operation, scale):
    step, arrays = operation.step(backend), operation.arrays()
    scales = {"scale": scale}
    if "index_query" in arrays:
        scales["index_scale"] = 2 * scale
    traced = jax.jit(lambda arrays, scales: step(arrays | scales))(arrays, scales)
    assert_alike(traced, jax.jit(lambda arrays: step(arrays | scales))(arrays))


@with_scale
def test_a_traced_scale_lowers_to_the_kernels(operation):
    step = operation.step(implementation="cuda", config=jsa.Config(arch="sm_90"))
    text = cuda_text(lambda arrays: step(arrays | {"scale": 1 / jnp.sqrt(64)}), operation.arrays())
    assert "custom_call @jax_sparse_attn" in text


@pytest.mark.parametrize("queries", [2, 50])
@pytest.mark.parametrize("scale", [0.11, -0.07, 0.0])
def test_the_gradient_of_a_scale(options, queries, scale):
    """Against central differences in float64. Queries without keys hold NaN."""
    case = make_case(queries=queries, dtype=jnp.float16, query_seq_lengths=[queries - 1])
    weights = np.cos(np.arange(case.query.size)).reshape(case.query.shape)

    def total(output, lse, numpy):
        return (output * weights).sum() + numpy.where(lse > -np.inf, lse, 0).sum()

    def ours(scale):
        arguments = case.options | options | {"scale": scale, "return_residual": True}
        results = jsa.block_sparse_attention(*case.arrays, **arguments)
        return total(*results, jnp), results

    got, results = jax.jit(jax.grad(ours, has_aux=True))(scale)
    at = [case.replace(options=case.options | {"scale": scale + x}) for x in (0, 1e-6, -1e-6)]
    oracle.assert_right(results, at[0])
    up, down = (total(*oracle.attention(x), np) for x in at[1:])
    np.testing.assert_allclose(got, (up - down) / 2e-6, rtol=5e-3)


def test_a_mapped_scale(options):
    case, scales = make_case(), np.float32([0.1, -0.2, 0.3])

    def attend(scale):
        return jsa.block_sparse_attention(*case.arrays, scale=scale, **options)

    assert_alike(jax.vmap(attend)(scales), stacked([attend(float(x)) for x in scales]))


def test_second_derivatives_of_a_scale():
    case = make_case(dtype=np.float32, filler=None)
    attend = functools.partial(jsa.block_sparse_attention, *case.arrays, implementation="reference")
    slope = jax.jit(jax.grad(lambda scale: jnp.square(attend(scale=scale)).sum()))
    difference = (slope(0.101) - slope(0.099)) / 0.002
    np.testing.assert_allclose(jax.grad(slope)(0.1), difference, rtol=1e-2)


@pytest.mark.parametrize(
    "operation",
    [x for x in OPERATIONS if x.name in ("loss", "dense packed loss")],
    ids=lambda x: x.name,
)
def test_a_traced_temperature(operation):
    step, arrays = operation.step(), operation.arrays()
    got = jax.jit(lambda x: step(arrays | {"temperature": x}))(2.0)
    assert_alike(got, step(arrays | {"temperature": 2.0}))


@pytest.mark.parametrize(("scale", "error"), [(np.ones(2), ValueError), (1j, TypeError)])
def test_a_traced_scale_is_one_real_number(scale, error):
    with pytest.raises(error, match=r"scale must be a (scalar|real number)"):
        jax.jit(lambda x: jsa.block_sparse_attention(*make_case().arrays, scale=x))(scale)
