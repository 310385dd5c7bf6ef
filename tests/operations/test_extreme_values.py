"""Logits so large that their rounding errors exceed 1, and cotangents too small for float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support import gradient_oracle, loss_oracle, oracle, token_oracle
from support.cases import make_case
from support.oracle import assert_bit_equal


def normal(seed, *shape, times=1.0, dtype=jnp.bfloat16):
    return (times * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(
    ("dtype", "value"), [("bfloat16", 1e5), ("bfloat16", -3e15), ("float16", 6e4)]
)
def test_huge_equal_inputs_give_the_value(backend, tokens, dtype, value):
    x = np.full((tokens, 1, 64), value, jnp.dtype(dtype))
    for sign in (1, -1):
        output, lse = backend.attend(
            (sign * x).astype(x.dtype), x, x, np.zeros((tokens, 1, 1), int)
        )
        assert_bit_equal([output], [x])
        np.testing.assert_allclose(lse, sign * 8 * float(x[0, 0, 0]) ** 2, rtol=1e-5)


def lone_keys(size, dtype, queries, keys=1024, head_dim=128):
    """Each query is one of the keys, and so gives that one all its weight."""
    key, value = (
        normal(0, keys, 1, head_dim, times=size, dtype=dtype),
        normal(1, keys, 1, head_dim, dtype=dtype),
    )
    chosen = np.random.default_rng(2).permutation(keys)[:queries]
    return key[chosen], key, value, chosen


LONE = pytest.mark.parametrize(
    ("size", "dtype"), [(8, "float16"), (100, "bfloat16"), (3000, "float16"), (1e6, "bfloat16")]
)


def lists_around(chosen, shared):
    """With the chosen key's block: as steps, or else mostly as strays."""
    return (np.arange(8) if shared else chosen[:, None, None] // 128 ^ np.arange(2)) + np.zeros(
        (len(chosen), 1, 1), int
    )


@LONE
@pytest.mark.parametrize(("queries", "shared"), [(2, True), (128, True), (128, False)])
def test_a_lone_key_gives_its_value_exactly(backend, size, dtype, queries, shared):
    query, key, value, chosen = lone_keys(size, jnp.dtype(dtype), queries)
    output, _ = backend.attend(query, key, value, lists_around(chosen, shared))
    np.testing.assert_allclose(np.float32(output), np.float32(value[chosen]), atol=1e-7, rtol=0)


@LONE
@pytest.mark.parametrize(("queries", "shared"), [(2, True), (128, True), (128, False)])
def test_a_lone_key_takes_the_whole_gradient(backend, size, dtype, queries, shared):
    *floats, chosen = lone_keys(size, jnp.dtype(dtype), queries)
    lists, cotangent = (
        lists_around(chosen, shared),
        normal(3, queries, 1, 128, dtype=jnp.dtype(dtype)),
    )
    pull_back = jax.vjp(lambda *floats: backend.attend(*floats, lists)[0], *floats)[1]
    d_query, d_key, d_value = map(np.float32, pull_back(cotangent))
    assert np.abs(np.stack([d_query, d_key[chosen]])).max() < 1e-5 * size
    np.testing.assert_allclose(d_value[chosen], np.float32(cotangent), atol=1e-7, rtol=0)


def test_large_rows_leave_their_neighbours_bits_alone(kernels):
    case = make_case(queries=200, group=4, keys=3000, filler=None)
    clean = kernels.run(case)
    case.query[:, :, 1::4] *= 4096
    results = kernels.run(case)
    assert np.isfinite(np.float32(results[0])).all()
    assert_bit_equal([x[:, :, 2::4] for x in results], [x[:, :, 2::4] for x in clean])


@pytest.mark.parametrize("group", [3, 16])
def test_rows_without_a_positive_logit_among_others(kernels, group):
    case = make_case(queries=200, group=group, keys=3000, filler=None)
    case.query[..., 0], case.key[..., 0] = 0, 8
    clean = kernels.run(case)
    case.query[:, :, 1::2, 0] = -64
    results = kernels.run(case)
    oracle.assert_right(results, case)
    assert_bit_equal([x[:, :, ::2] for x in results], [x[:, :, ::2] for x in clean])


def with_jumps(dtype, jump, top_k, **sizes):
    """Every other head finds one key in each block far above the rest, and later ones higher."""
    case = make_case(
        queries=200, group=4, keys=3000, top_k=top_k, dtype=dtype, filler=None, **sizes
    )
    case.query[..., 0], case.key[..., 0] = 0, 0
    case.key[:, 77::128, :, 0] = jump * np.arange(1, 24)[:, None] / 4
    calm = case.query.copy()
    case.query[:, :, 1::2, 0] = 4 * case.query.shape[-1] ** 0.5
    return case, calm


@pytest.mark.parametrize("top_k", [4, 24], ids=["strays", "steps"])
@pytest.mark.parametrize(
    ("dtype", "jump"), [("float16", 3), ("float16", 9), ("bfloat16", 11), ("bfloat16", 200)]
)
def test_logits_that_jump(kernels, dtype, jump, top_k):
    """By less than a row's max may lag, by more, and past the range of float32."""
    case, calm = with_jumps(dtype, jump, top_k)
    oracle.assert_right(results := kernels.run(case), case)
    case.query[:] = calm
    assert_bit_equal([x[:, :, ::2] for x in results], [x[:, :, ::2] for x in kernels.run(case)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("head_dim", "block_size"), [(128, 128), (64, 64)])
def test_neighbours_that_jump_by_different_amounts(kernels, dtype, head_dim, block_size):
    """Before their max moves, the heads' weights would be 2 ** 0, 12, 100 and past float32."""
    top_k = -(-3000 // block_size)
    case, calm = with_jumps(dtype, 8, top_k, head_dim=head_dim, block_size=block_size)
    jumps = np.resize([0, 1, 8.66, 12], calm.shape[2])
    case.query[..., 0] = 4 * head_dim**0.5 * jumps
    oracle.assert_right(results := kernels.run(case), case)
    wild = case.query.copy()
    for head in range(4):
        case.query[:] = calm
        case.query[:, :, head::4] = wild[:, :, head::4]
        alone = kernels.run(case)
        assert_bit_equal(*([x[:, :, head::4] for x in both] for both in (results, alone)))


@pytest.mark.parametrize("queries", [2, 50])
@pytest.mark.parametrize("offset", [700, -720, 2000])
def test_ordinary_weights_on_top_of_a_large_offset(backend, queries, offset):
    """Around the size at which the kernels change their way, and beyond it."""
    case = make_case(queries=queries, group=16, filler=None)
    case.query[..., 0], case.key[..., 0] = 8, offset
    oracle.assert_right(backend.run(case), case)


@LONE
@pytest.mark.parametrize("top_k", [64, 1024], ids=["whole", "split"])
def test_a_lone_token(backend, size, dtype, top_k):
    query, key, _, chosen = lone_keys(size / 2, jnp.dtype(dtype), 24, top_k, 576)
    query, lists = query.reshape(1, 24, 576), np.arange(top_k)[None, None]

    def attend(*floats):
        return jsa.token_sparse_attention(*floats, lists, **backend.options()).reshape(24, 1, 512)

    np.testing.assert_array_equal(np.float32(attend(query, key)), np.float32(key[chosen, :, :512]))
    cotangent = normal(3, 24, 1, 512, times=1 / 64, dtype=query.dtype)
    d_query, d_key = map(np.float32, jax.vjp(attend, query, key)[1](cotangent))
    noise = 2e-7 * size**2  # of the scores' gradients, which are differences of large numbers
    assert np.abs(d_query).max() <= noise
    np.testing.assert_allclose(d_key[chosen, :, :512], np.float32(cotangent), atol=noise, rtol=0.01)


@pytest.mark.parametrize("size", [100, 1e6])
def test_the_loss_of_a_student_that_agrees_on_a_lone_key(backend, size):
    query, key, _, chosen = lone_keys(size, jnp.bfloat16, 128)

    def total(*index):
        return jsa.indexer_loss(
            query, key, *index, lists_around(chosen, False), **backend.options()
        ).sum()

    loss, gradients = jax.value_and_grad(total, (0, 1))(query, key)
    assert abs(loss) < 1e-4
    assert all(np.abs(np.float32(x)).max() < 1e-5 * size for x in gradients)


def assert_near_rounding(got, want, baseline):
    """Its errors are those of large cotangents, apart from the last rounding to float16."""
    error = np.abs(np.float64(got) - want)
    assert np.abs(want).max() > 2.0**-22, "too small for the test to tell"
    assert (
        error.max() <= 2 * np.abs(baseline - want).max() + 2.0**-11 * np.abs(want).max() + 2.0**-25
    )


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("factor", [2.0**-17, 2.0**-20])
@pytest.mark.usefixtures("optimized")
def test_the_mean_of_the_loss_in_float16(backend, monkeypatch, dense, factor):
    """The first factor is that of 32,768 tokens and four heads."""
    monkeypatch.setattr("jax_sparse_attn._api.indexer_loss.DENSE_RANGE", 1)
    jax.clear_caches()
    sizes = dict(queries=600, keys=1024, kv_heads=4, group=2, indices=np.arange(8))
    case = make_case(dtype=jnp.float16, filler=None, **sizes)
    index, ones = loss_oracle.index_arrays(case), np.ones((1, 600, 4))

    def total(*index):
        lists = None if dense else case.indices
        return jsa.indexer_loss(*case.arrays[:2], *index, lists, **backend.options()).sum() * factor

    got = jax.jit(jax.grad(total, (0, 1)))(*index)
    want, baseline = (
        loss_oracle.expected(case, index, ones, rounded_to=x) for x in (None, jnp.float16)
    )
    assert_near_rounding(got[1], factor * want[2], factor * baseline[2])
    np.testing.assert_allclose(np.float64(got[0]), factor * want[1], atol=2.0**-24, rtol=0.01)


@pytest.mark.parametrize(
    ("through", "sinks"), [("output", False), ("output", True), ("lse", False)]
)
def test_small_cotangents_of_attention_in_float16(backend, through, sinks):
    """Only the second batch row's are small, and rows without keys have NaN."""
    options = {"sinks": np.linspace(0, 6, 32, dtype=np.float32)} if sinks else {}
    case = make_case(batch=2, queries=300, group=16, kv_heads=2, dtype=jnp.float16, **options)
    d_output, d_lse = gradient_oracle.make_cotangents(case)
    large = np.round(4 * d_output) * (through == "output"), np.abs(d_lse) * (through == "lse")
    small = [x.copy() for x in large]
    for x in small:
        x[1] *= 2.0**-22
    got = backend.gradients(case, tuple(small))
    want, baseline = (gradient_oracle.gradients(case, large, x) for x in (None, jnp.float16))
    for row, factor in enumerate((1, 2.0**-22)):
        for i in (1, 2) if through == "output" else (1,):
            assert_near_rounding(got[i][row], factor * want[i][row], factor * baseline[i][row])


@pytest.mark.parametrize(("heads", "head_dim"), [(64, 576), (100, 512)])
def test_small_cotangents_of_token_attention_in_float16(backend, heads, head_dim):
    sizes = dict(queries=40, top_k=200, heads=heads, head_dim=head_dim)
    case = token_oracle.make_token_case(dtype=jnp.float16, **sizes)
    d_output, d_lse = token_oracle.make_cotangents(case)
    large, factor = (np.round(4 * d_output), d_lse), 2.0**-21
    pull_back = jax.vjp(lambda *x: case.attend(*x, **backend.options())[:2], *case.floats)[1]
    got = pull_back(tuple((x * factor).astype(x.dtype) for x in large))
    want, baseline = (token_oracle.compute(case, large, x) for x in (None, jnp.float16))
    for i in (0, 1):
        assert_near_rounding(got[i], factor * want[3 + i], factor * baseline[3 + i])


def test_scaled_cotangents_do_not_overflow_on_huge_values(backend):
    case = make_case(dtype=jnp.float16, filler=None, keys=4, indices=[0])
    case = case.replace(value=np.sign(case.value) * np.float16(6e4), query=case.query / 16)
    d_output, d_lse = gradient_oracle.make_cotangents(case)
    cotangents = (d_output * 2.0**-10).astype(np.float16), 0 * d_lse
    gradient_oracle.assert_right_gradients(backend.gradients(case, cotangents), case, cotangents)
