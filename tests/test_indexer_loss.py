"""The indexer's loss and its gradients against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
import oracle
from backends import every_native
from cases import make_case
from gradient_oracle import assert_gradient
from jax_sparse_attn import _indexer_loss
from jax_sparse_attn._kernels.catalog import matching
from lowering import abstract_operands, cuda_text, on_gpu
from test_conformance import LAYOUTS
from test_transformations import assert_close, assert_close_gradients, options  # noqa: F401


def index_arrays(case, index_dim=64):
    """With NaN where the query, or all heads' keys, have it."""
    rng, (batch, keys, kv_heads, _) = np.random.default_rng(1), case.key.shape
    query = rng.standard_normal((*case.indices.shape[:3], index_dim)) * 2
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


def check(backend, case, index_dim=64, dense=False, config=None, temperature=1.0, **extra):
    index, dtype = index_arrays(case, index_dim), case.query.dtype
    d_loss = np.random.default_rng(2).standard_normal(case.indices.shape[:3], np.float32)
    extra |= case.api_options() | backend.options(**config or {}) | {"temperature": temperature}

    @jax.jit
    def run(query, key, indices, *index):
        loss, pull_back = jax.vjp(
            lambda *index: jsa.indexer_loss(query, key, *index, indices, **extra), *index
        )
        return loss, *pull_back(d_loss)

    got = run(case.query, case.key, None if dense else case.indices, *index)
    want, baseline, magnitudes = (
        expected(case, index, d_loss, temperature, **how)
        for how in ({}, {"rounded_to": dtype}, {"magnitudes": True})
    )
    assert got[0].dtype == np.float32
    np.testing.assert_allclose(got[0], want[0], rtol=2e-4, atol=2e-4, equal_nan=False)
    for i in (1, 2):
        assert_gradient(
            got[i], want[i], baseline[i], magnitudes[i], float(jnp.finfo(dtype).eps) / 2
        )


@every_native
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(
            v,
            id=v.name[23:],
            marks=[pytest.mark.full] * (i.bit_count() % 2 == 1 or i in (3, 5, 10)),
        )
        for i, v in enumerate(matching("index_loss.sm90"))
    ],
)
def test_catalog(backend, variant):
    sizes = {"head_dim": variant.head_dim, "block_size": variant.block_size, "queries": 129}
    case = make_case(dtype=jnp.dtype(variant.dtype), keys=641, group=16, is_causal=True, **sizes)
    check(backend, case, variant.index_dim)


@every_native
@pytest.mark.parametrize(
    "layout", ["padded causal", "positions", "packed", "more queries than keys"]
)
def test_layouts(backend, layout):
    check(backend, make_case(**LAYOUTS[layout]))


@every_native
@pytest.mark.parametrize(("group", "temperature"), [(1, 0.5), (7, 3.0)])
def test_groups_temperatures_and_small_workspaces(backend, group, temperature):
    case = make_case(group=group, batch=2, head_dim=128)
    check(backend, case, 128, temperature=temperature, config={"max_workspace_bytes": 60_000})


@every_native
def test_a_residual_replaces_the_teachers_pass(backend):
    case = make_case(is_causal=True)
    check(backend, case, residual=np.float32(oracle.attention(case)[1]))


@every_native
@pytest.mark.parametrize("blocks", [64, 4])
def test_dense_warm_up(backend, monkeypatch, blocks):
    monkeypatch.setattr(_indexer_loss, "DENSE_RANGE", blocks)
    jax.clear_caches()
    check(
        backend,
        make_case(indices=np.arange(15), block_size=64, **LAYOUTS["padded causal"]),
        dense=True,
    )


@every_native
@pytest.mark.parametrize("zero", ["queries", "keys", "top_k"])
def test_zero_sizes(backend, zero):
    check(backend, make_case(**{zero: 0}, filler=None))


def test_only_the_indexer_gets_gradients_under_vmap_and_checkpoint(options):  # noqa: F811
    case = make_case(filler=None)
    index_query, index_key = index_arrays(case)

    def total(*floats):
        return jsa.indexer_loss(*floats, case.indices, **options).sum()

    queries, gradient = np.stack([index_query, -index_query]), jax.jit(jax.grad(total, range(4)))
    mapped = jax.vmap(jax.grad(jax.checkpoint(total), range(4)), (None, None, 0, None))
    got = jax.jit(mapped)(case.query, case.key, queries, index_key)
    assert not any(x.any() for x in got[:2])
    for i, query in enumerate(queries):
        assert_close_gradients(
            [x[i] for x in got[2:]], gradient(case.query, case.key, query, index_key)[2:]
        )


def test_the_reference_has_second_derivatives():
    case = make_case(dtype=np.float32, filler=None)
    query, key = index_arrays(case)

    def total(query):
        return jsa.indexer_loss(
            *case.arrays[:2], query, key, case.indices, implementation="reference"
        ).sum()

    gradient, direction = jax.jit(jax.grad(total)), np.cos(query)
    up, down = (gradient(query + step * direction) for step in (1e-2, -1e-2))
    assert_close(jax.jvp(gradient, (query,), (direction,))[1], (up - down) / 2e-2, 2e-3)


def dense_step(tokens, **options):  # noqa: F811
    query, key, *_ = abstract_operands(queries=tokens, keys=tokens, group=2, head_dim=64)
    index = key, key.update(shape=(1, tokens, 1, 64))
    loss = on_gpu(jsa.indexer_loss, block_indices=None, is_causal=True, **options)
    return jax.value_and_grad(lambda *floats: loss(*floats).sum(), (2, 3)), (query, key, *index)


def test_dense_memory_grows_linearly():
    def scratch_bytes(tokens):
        step, operands = dense_step(tokens, implementation=None)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*operands).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**20) <= 4.1 * scratch_bytes(2**18)


def test_deterministic_gradients_are_refused():
    step, operands = dense_step(300, config={"deterministic_backward": True})
    with pytest.raises(ValueError, match="cannot honour deterministic_backward"):
        cuda_text(step, *operands)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": 2, "residual": np.ones((1, 9, 4))}, "residual needs a temperature of 1"),
        ({"residual": np.ones((1, 9, 2))}, "residual must have shape"),
        ({"index_query": np.ones((1, 9, 4, 8))}, "index_query must have shape .*K=2"),
        ({"index_key": np.ones((1, 9, 2, 8))}, "index_key must have shape .*K=1"),
    ],
)
def test_bad_arguments(changes, message):
    heads = {"query": 4, "key": 2, "index_query": 2, "index_key": 1}
    good = {name: np.ones((1, 9, count, 8)) for name, count in heads.items()}
    with pytest.raises(ValueError, match=message):
        jsa.indexer_loss(**good | changes, block_indices=None)
