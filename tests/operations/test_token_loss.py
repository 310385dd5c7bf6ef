"""`token_indexer_loss` and its gradients against NumPy in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support.backends import BACKENDS
from support.cases import LAYOUTS
from support.comparisons import assert_close, assert_close_gradients
from support.lowering import cuda_text, on_gpu
from support.token_loss_oracle import check_token_loss, make_loss_case, teacher_lse


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("head_dim", "index_dim"), [(576, 128), (512, 64)])
def test_catalog(backend, dtype, head_dim, index_dim):
    sizes = {"head_dim": head_dim, "index_dim": index_dim, "heads": 128, "index_heads": 64}
    check_token_loss(backend, make_loss_case(dtype=dtype, queries=40, top_k=300, keys=700, **sizes))


@pytest.mark.parametrize(("heads", "index_heads"), [(1, 1), (64, 4), (65, 33), (100, 17)])
def test_head_counts_and_list_lengths(backend, heads, index_heads):
    case = make_loss_case(heads=heads, index_heads=index_heads, batch=2, queries=150, lengths=True)
    check_token_loss(backend, case)


@pytest.mark.parametrize("layout", ["padded causal", "positions", "packed causal"])
def test_layouts(backend, layout):
    check_token_loss(backend, make_loss_case(**{"queries": 50, "keys": 900} | LAYOUTS[layout]))


@pytest.mark.parametrize(("scale", "index_scale"), [(0.1352, 0.05), (-0.01, -0.3), (0, 0.1)])
def test_scales(backend, scale, index_scale):
    check_token_loss(backend, make_loss_case().with_options(scale=scale, index_scale=index_scale))


@pytest.mark.parametrize("kind", ["lse", "larger"])
def test_residuals(backend, kind):
    """A larger one, as from a window and a sink in the same softmax, weighs the heads unequally."""
    case = make_loss_case(heads=70, queries=12)
    residual = teacher_lse(case)
    if kind == "larger":
        residual += np.random.default_rng(0).uniform(0, 5, residual.shape).astype("f4")
        residual[0, :, 3], residual[0, :, 4], residual[0, 5] = np.inf, -np.inf, np.inf
    check_token_loss(backend, case.with_options(residual=residual))


@pytest.mark.parametrize("size", [2048, 200])
def test_dense_warm_up(backend, monkeypatch, size):
    monkeypatch.setattr("jax_sparse_attn._api.token_indexer_loss.DENSE_RANGE", size)
    jax.clear_caches()
    sizes = {"queries": 50, "keys": 900, "heads": 4} | LAYOUTS["padded causal"]
    check_token_loss(backend, make_loss_case(top_k=None, **sizes))


def test_small_float16_cotangents_do_not_vanish(backend):
    """The keys are large, so that the queries' gradients fit float16 though the scores' do not."""
    case = make_loss_case(dtype=jnp.float16, filler=0)
    query, key, weights = case.index
    index = query * np.float16(1024), key * np.float16(1024), weights * np.float32(2.0**-20)
    check_token_loss(backend, dataclasses.replace(case, index=index), cotangent=64)


@pytest.mark.parametrize("zero", ["queries", "keys", "top_k"])
def test_zero_sizes(backend, zero):
    check_token_loss(backend, make_loss_case(**{zero: 0}))


def test_the_reference_takes_several_key_value_heads():
    check_token_loss(BACKENDS[0], make_loss_case(kv_heads=2, head_dim=40, index_dim=12))


def test_only_the_indexer_gets_gradients_under_vmap_and_checkpoint(options):
    case = make_loss_case(filler=0)

    def total(*floats):
        return jsa.token_indexer_loss(*floats, case.lists, **options).sum()

    query, *rest = case.index
    queries, gradient = np.stack([query, -query]), jax.jit(jax.grad(total, range(5)))
    mapped = jax.vmap(jax.grad(jax.checkpoint(total), range(5)), (None, None, 0, None, None))
    got = jax.jit(mapped)(*case.teacher.arrays[:2], queries, *rest)
    assert not any(x.any() for x in got[:2])
    for i, query in enumerate(queries):
        want = gradient(*case.teacher.arrays[:2], query, *rest)
        assert_close_gradients([x[i] for x in got[2:]], want[2:])


def test_traced_scales(options):
    case = make_loss_case()

    def total(scale, index_scale):
        arrays = *case.teacher.arrays[:2], *case.index, case.lists
        return jsa.token_indexer_loss(
            *arrays, scale=scale, index_scale=index_scale, **options
        ).sum()

    value, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(-0.03, 0.1)
    np.testing.assert_allclose(value, total(-0.03, 0.1), 1e-5)
    assert slopes[0] == 0
    np.testing.assert_allclose(slopes[1], (total(-0.03, 0.101) - total(-0.03, 0.099)) / 2e-3, 1e-2)


def test_the_reference_has_second_derivatives():
    case = make_loss_case(dtype=np.float32, head_dim=16, filler=0)

    def total(weights):
        arrays = *case.teacher.arrays[:2], *case.index[:2], weights, case.lists
        return jsa.token_indexer_loss(*arrays, implementation="reference").sum()

    gradient, weights = jax.jit(jax.grad(total)), case.index[2]
    up, down = (gradient(weights + step * np.cos(weights)) for step in (1e-2, -1e-2))
    assert_close(jax.jvp(gradient, (weights,), (np.cos(weights),))[1], (up - down) / 2e-2, 2e-3)


def dense_step(tokens, **options):
    shapes = [(2, 512), (1, 512), (4, 64), (1, 64), (4,)]
    loss = on_gpu(jsa.token_indexer_loss, token_indices=None, is_causal=True, **options)
    step = jax.value_and_grad(lambda *floats: loss(*floats).sum(), (2, 3, 4))
    return step, [jax.ShapeDtypeStruct((1, tokens, *shape), "bfloat16") for shape in shapes]


def test_dense_memory_grows_linearly():
    def scratch_bytes(tokens):
        step, operands = dense_step(tokens, implementation=None)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*operands).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**20) <= 4.1 * scratch_bytes(2**18)


def test_deterministic_gradients_are_refused():
    step, operands = dense_step(300, config={"deterministic_backward": True})
    with pytest.raises(ValueError, match=r"of token_indexer_loss .* honour deterministic_backward"):
        cuda_text(step, *operands)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": np.ones((1, 9, 2))}, "residual must have shape"),
        ({"index_query": np.ones((1, 8, 2, 8))}, "index_query must have shape .*T=9"),
        ({"index_key": np.ones((1, 9, 2, 8))}, "index_key must have shape .*K=1"),
        ({"index_key": np.ones((1, 9, 1, 8), jnp.float8_e4m3fn)}, "at least 16 bits"),
        ({"index_weights": np.ones((1, 9))}, "index_weights must have shape"),
        ({"token_indices": np.ones((1, 9, 2, 3), int)}, "token_indices must have shape .*K=1"),
        ({"top_k_lengths": np.ones((1, 9), int)}, "top_k_lengths needs token_indices"),
    ],
)
def test_bad_arguments(changes, message):
    heads = {"query": 4, "key_value": 1, "index_query": 2, "index_key": 1}
    good = {name: np.ones((1, 9, count, 8)) for name, count in heads.items()}
    good |= {"index_weights": np.ones((1, 9, 2)), "token_indices": None}
    with pytest.raises((TypeError, ValueError), match=message):
        jsa.token_indexer_loss(**good | changes)
