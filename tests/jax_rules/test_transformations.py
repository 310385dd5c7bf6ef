"""jit, scan, vmap and grad, through the primitives: on the kernels where there is a GPU."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support import oracle
from support.cases import make_case
from support.comparisons import assert_close, assert_close_gradients, stacked
from support.lowering import abstract_operands


def attend(query, key, value, indices, sinks=None, lengths=None, **options):
    return jsa.block_sparse_attention(
        query, key, value, indices,
        sinks=sinks, key_value_seq_lengths=lengths, is_causal=True, block_size=64,
        return_residual=True, **options,
    )  # fmt: skip


def examples(count, **sizes):
    """Each argument of `attend`, stacked."""
    sizes = {"batch": 2, "queries": 21, "keys": 400, "block_size": 64, "filler": None} | sizes
    rows = []
    for seed in range(count):
        rng = np.random.default_rng(seed)
        extras = rng.standard_normal(8, np.float32), rng.integers(100, 400, 2, np.int32)
        rows.append((*make_case(seed=seed, **sizes).arrays, *extras))
    return [np.stack(column) for column in zip(*rows, strict=True)]


def test_is_one_primitive_with_abstract_evaluation():
    operands = abstract_operands()
    jaxpr = jax.make_jaxpr(attend)(*operands)
    assert str(jaxpr).count("block_sparse_attention[") == 1
    assert [(x.shape, x.dtype.name) for x in jaxpr.out_avals] == [
        (operands[0].shape, "bfloat16"),
        (operands[0].shape[:3], "float32"),
    ]


def test_eager_jit_and_scan_agree(options):
    arguments, function = examples(3), functools.partial(attend, **options)
    eager = stacked([function(*row) for row in zip(*arguments, strict=True)])
    scanned = jax.jit(lambda *xs: jax.lax.map(lambda row: function(*row), xs))(*arguments)
    assert_close(scanned, eager, 1e-6)
    with jax.disable_jit():
        assert_close(function(*(x[0] for x in arguments)), [x[0] for x in eager], 1e-6)


@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (3,), (4,), (5,), (0, 3), (1, 2), range(6)])
def test_vmap_equals_a_loop(options, mapped):
    arguments, function = examples(3), functools.partial(attend, **options)
    rows = [[x[i if a in mapped else 0] for a, x in enumerate(arguments)] for i in range(3)]
    axes = [1 if a in mapped else None for a in range(6)]
    given = [np.moveaxis(x, 0, 1) if a in mapped else x[0] for a, x in enumerate(arguments)]
    assert_close(jax.vmap(function, axes)(*given), stacked([function(*row) for row in rows]))


@pytest.mark.parametrize("keys_outside", [False, True])
def test_nested_vmap(options, keys_outside):
    query, key, value, indices, *_ = examples(3)
    function = functools.partial(attend, indices=indices[0], **options)
    over_queries, over_keys = (0, None, None), (None, 0, 0)
    outer, inner = (over_keys, over_queries) if keys_outside else (over_queries, over_keys)
    got = jax.vmap(jax.vmap(function, inner), outer)(query, key, value)
    for i, j in itertools.product(range(3), repeat=2):
        q, k = (j, i) if keys_outside else (i, j)
        assert_close([x[i, j] for x in got], function(query[q], key[k], value[k]))


def test_vmap_of_combine(options):
    rng = np.random.default_rng(0)
    shapes = (3, 5, 2, 4, 8), (3, 5, 4), (2, 4)
    outputs, residuals, sinks = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def merge(outputs, sinks):
        return jsa.combine(outputs, residuals, sinks=sinks, **options)

    want = stacked([merge(outputs[:, :, i], sinks[i]) for i in range(2)])
    assert_close(jax.vmap(merge, (2, 0))(outputs, sinks), want, 1e-6)


def loss(*arguments, **options):
    output, lse = attend(*arguments, **options)
    return jnp.sin(output.astype(jnp.float32)).sum() + jnp.where(lse > -jnp.inf, lse, 0).sum()


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_gradients_match_the_oracle_despite_nan(on_cpu, implementation):
    """Against central differences in float64, with empty rows and infinite sinks."""
    sinks = np.array([-np.inf, 100, np.inf, 0, 3, -3, 8, 1])
    lengths = {"key_value_seq_lengths": [333]}
    case = make_case(dtype=np.float32, block_size=64, is_causal=True, sinks=sinks, **lengths)
    gradients = jax.grad(loss, (0, 1, 2, 4))(
        *case.arrays, sinks, np.array([333]), implementation=implementation
    )

    def exact(query, key, value, sinks):
        options = case.options | {"sinks": sinks}
        output, lse = oracle.attention(
            case.replace(query=query, key=key, value=value, options=options)
        )
        return np.sin(output).sum() + lse[lse > -np.inf].sum()

    point = [x.astype(np.float64) for x in (*case.arrays[:3], sinks)]
    for i, gradient in enumerate(gradients):
        assert (np.asarray(gradient)[np.isnan(point[i])] == 0).all()
        step = 1e-5 * np.random.default_rng(i).standard_normal(gradient.shape)
        up, down = (exact(*point[:i], point[i] + s, *point[i + 1 :]) for s in (step, -step))
        np.testing.assert_allclose((np.asarray(gradient) * step).sum(), (up - down) / 2, rtol=2e-3)


@pytest.mark.parametrize("mapped", [(0,), (1,), (3,), (4,), (1, 2, 5)])
def test_vmap_of_grad_gives_each_example_its_own_gradients(options, mapped):
    floats, function = (0, 1, 2, 4), functools.partial(loss, **options)
    arguments, axes = examples(3), [0 if a in mapped else None for a in range(6)]
    rows = [[x[i if a in mapped else 0] for a, x in enumerate(arguments)] for i in range(3)]
    given = [x if a in mapped else x[0] for a, x in enumerate(arguments)]
    gradient = jax.jit(jax.grad(function, floats))
    want = stacked([gradient(*row) for row in rows])
    assert_close_gradients(jax.jit(jax.vmap(gradient, axes))(*given), want)
    outside = jax.jit(jax.grad(lambda *xs: jax.vmap(function, axes)(*xs).sum(), floats))(*given)
    summed = [x if a in mapped else np.float32(x).sum(0) for a, x in zip(floats, want, strict=True)]
    assert_close_gradients(outside, summed)


def test_gradients_of_a_checkpointed_scan_over_layers(options):
    (query, *_), *rest = examples(3)
    config = dataclasses.replace(options.get("config", jsa.Config()), residual_name="attention")
    policy = jax.checkpoint_policies.save_only_these_names("attention")

    def layer(x, arguments, **options):
        return x + attend(x, *arguments, **options)[0], None

    def total(layer, query, key):
        return jnp.float32(jax.lax.scan(layer, query, (key, *rest[1:]))[0]).sum()

    saving = jax.checkpoint(functools.partial(layer, **options | {"config": config}), policy=policy)
    got, want = (
        jax.grad(total, (1, 2))(function, query / 4, rest[0])
        for function in (saving, functools.partial(layer, implementation="reference"))
    )
    assert_close_gradients(got, want)


def test_gradients_flow_through_combine(options):
    query, key, value, indices, sinks, _ = (x[0] for x in examples(1))

    def split(query, key, value, sinks):
        lists = [np.where(indices % 2 == i, indices, -1) for i in (0, 1)]
        parts = [attend(query, key, value, some, **options) for some in lists]
        return jsa.combine(*map(jnp.stack, zip(*parts, strict=True)), sinks=sinks, **options)[0]

    def whole(query, key, value, sinks):
        return attend(query, key, value, indices, sinks, implementation="reference")[0]

    got, want = (jax.vjp(f, query, key, value, sinks)[1](jnp.cos(query)) for f in (split, whole))
    assert_close_gradients(got, want)


def test_the_reference_has_forward_mode_and_second_derivatives():
    query, *rest = (x[0] for x in examples(1, dtype=np.float32))
    gradient = jax.jit(jax.grad(lambda q: loss(q, *rest, implementation="reference")))
    direction = np.random.default_rng(0).standard_normal(query.shape, np.float32)
    _, curvature = jax.jvp(gradient, (query,), (direction,))
    up, down = (gradient(query + step * direction) for step in (1e-2, -1e-2))
    assert_close(curvature, (up - down) / 2e-2, 1e-2)


@pytest.mark.parametrize("function", [attend, jax.grad(loss, (0, 1, 2))], ids=["forward", "grad"])
def test_the_memory_of_the_reference_grows_linearly(on_cpu, function):
    def scratch_bytes(tokens):
        operands = abstract_operands(queries=tokens, keys=tokens)
        compiled = jax.jit(functools.partial(function, implementation="reference")).lower(*operands)
        return compiled.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**18) <= 4.1 * scratch_bytes(2**16)
