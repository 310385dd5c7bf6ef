"""Token selection against a plain sort. Small integers make scores exact and ties common."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda import choose
from jax_sparse_attn._kernels.catalog import FP8, matching
from support.backends import every_native, kernels_only
from support.cases import INT_MAX, INT_MIN, LAYOUTS, make_case
from support.hostile_scores import HOSTILE, arrays_that_score
from support.lowering import cuda_text, on_gpu
from support.paging import paginate
from support.select_oracle import index_case
from support.token_select_oracle import (
    best_tokens,
    check_token_selection,
    expected,
    index_weights,
    stored,
    token_scores,
)


@pytest.fixture(params=["few rows", "many rows"])
def either_chooser(request, monkeypatch):
    """Few rows are shared by clusters, on GPUs that have those."""
    monkeypatch.setattr(choose, "MOST_CLUSTERS", 64 * (request.param == "few rows"))
    jax.clear_caches()
    yield
    jax.clear_caches()


def check_formats(backend, case, query_format, key_format, **options):
    (query, exact_query), (key, exact_key) = (
        stored(case.query, query_format, 1),
        stored(case.key, key_format),
    )
    exact = case.replace(query=exact_query, key=exact_key)
    check_token_selection(backend, exact, query=query, key=key, **options)


@pytest.mark.parametrize(
    "variant", matching("score_tokens.sm90(?!.*nvfp4)"), ids=lambda v: v.name[25:]
)
def test_catalog(backend, variant):
    narrow = variant.dtype == FP8
    dtype = jnp.dtype("bfloat16" if narrow else variant.dtype)
    case = index_case(
        64, dtype=dtype, head_dim=variant.head_dim, queries=23, keys=4001, is_causal=True
    )
    formats = "fp8_rows" if narrow else None, variant.cache and "fp8_rows"
    check_formats(backend, case, *formats, top_k=256)


@pytest.mark.parametrize(
    ("heads", "queries"),
    [(1, 50), (4, 130), (5, 1), (8, 50), (16, 3), (24, 50), (32, 8), (64, 1), (64, 4)],
)
def test_head_counts(backend, heads, queries):
    check_token_selection(
        backend, index_case(heads, batch=3, queries=queries, is_causal=True), top_k=33
    )


@pytest.mark.parametrize("heads", [4, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, heads):
    case = index_case(heads, **LAYOUTS[layout])
    check_token_selection(backend, case, top_k=40, local_tokens=5, initial_tokens=2)


def test_pooled_keys_take_positions_beside_a_packing(backend):
    """An entry stands for four tokens, and is visible once they all are."""
    positions = (np.r_[np.arange(30), np.arange(20)][None] + 1) // 4 - 1
    layout = {"offsets": ([0, 30, 50], [0, 7, 12]), "query_positions": positions}
    case = index_case(4, keys=12, is_causal=True, **layout)
    check_token_selection(backend, case, top_k=4)
    counts = (expected(case, index_weights(case), 4)[0] >= 0).sum((0, 2, 3))
    assert counts[30:].tolist() == [0] * 3 + [1] * 4 + [2] * 4 + [3] * 4 + [4] * 5


@pytest.mark.parametrize(
    ("top_k", "keys"), [(1, 12_000), (2048, 2047), (2048, 11_264), (2047, 70_001), (8192, 40_000)]
)
def test_list_lengths(kernels, either_chooser, top_k, keys):
    case = index_case(4, queries=3, keys=keys, is_causal=True)
    check_token_selection(
        kernels, case, top_k=top_k, local_tokens=top_k // 3, initial_tokens=top_k // 9
    )


def test_short_and_empty_rows_with_holes_in_a_long_cache(backend, either_chooser):
    lengths = [0, 1, 299, 300, 301, 1025, 8193, 19_999]
    case = index_case(4, batch=8, queries=1, keys=20_000, key_value_seq_lengths=lengths)
    (pool, _), table, case = paginate(case, 16, holes=0.3)
    check_token_selection(backend, case, key=pool, page_table=table, top_k=300, local_tokens=20)


@kernels_only
def test_many_clusters_end_safely(kernels):
    """A CTA that ends while another still reads its shared memory faults, now and then."""
    scores = np.random.default_rng(0).standard_normal((32, 20_000), np.float32)
    arrays, options = jax.device_put(arrays_that_score(scores)), kernels.options()
    results = [jsa.select_tokens(*arrays, top_k=40, **options) for _ in range(500)]
    assert (np.stack(results)[:, :, 0, 0] == np.sort(scores.argsort()[:, -40:])).all()


@pytest.mark.parametrize("budget", [4096, 30_000])
def test_small_workspaces(backend, budget):
    case = index_case(32, **LAYOUTS["padded causal"] | {"queries": 50})
    check_token_selection(backend, case, top_k=20, config={"max_workspace_bytes": budget})


@pytest.mark.parametrize(("keys", "top_k"), [(9000, 2048), (70_000, 2048), (33_000, 8192)])
def test_hostile_scores(backend, either_chooser, keys, top_k):
    """A batch row for each kind."""
    scores = np.stack([make(np.random.default_rng(0), keys) for make in HOSTILE.values()])
    lists, listed = jsa.select_tokens(
        *arrays_that_score(scores), top_k=top_k, return_scores=True, **backend.options()
    )
    for i, name in enumerate(HOSTILE):
        want = best_tokens(scores[i], np.arange(keys), top_k)
        np.testing.assert_array_equal(lists[i, 0, 0], want, name)
        np.testing.assert_array_equal(listed[i, 0, 0], scores[i, want], name)


def test_both_zeros_tie(backend, either_chooser):
    """A scale of 0 leaves each score its sign."""
    case = index_case(4, queries=2, keys=20_000)
    key = jsa.Quantized(
        jnp.asarray(case.key, FP8), np.zeros((1, 20_000, 1, 1), "f4"), np.float32(1)
    )
    lists = jsa.select_tokens(case.query, key, index_weights(case), top_k=300, **backend.options())
    assert (lists == np.arange(300)).all()


def test_nan_and_positions_far_outside(backend):
    positions = np.resize([INT_MAX, INT_MIN, -1, 0, 127, 128, 300, 899, 900, 1100], (1, 50))
    for causal in (False, True):
        case = index_case(4, is_causal=causal, query_positions=positions, dtype=jnp.float16)
        case.key[0, 3:256] = case.key[0, 300, 0, 9] = case.query[0, 17, 1] = np.nan
        check_token_selection(backend, case, top_k=800, local_tokens=3, initial_tokens=4)


@pytest.mark.parametrize(
    ("layout", "page_size", "formats"),
    [
        ("padded causal", 16, (None, None)),
        ("packed causal", 32, ("e4m3", "e4m3")),
        ("packed", 64, ("fp8_rows", "fp8_rows")),
        ("positions", 128, (None, "fp8_rows")),
        ("padded", 256, ("fp8", None)),
    ],
)
@pytest.mark.parametrize("queries", [None, 2])
def test_pages(backend, layout, page_size, formats, queries):
    sizes = LAYOUTS[layout] | ({"queries": queries} if queries else {})
    if "query_positions" in sizes:
        sizes["query_positions"] = sizes["query_positions"][:, :queries]
    case = index_case(32, **sizes)
    (query, exact_query), exact_key = (
        stored(case.query, formats[0]),
        stored(case.key, formats[1])[1],
    )
    case = case.replace(query=exact_query, key=exact_key, value=exact_key)
    (pool, _), table, case = paginate(case, page_size, holes=0.4)
    key = pool.astype(jnp.bfloat16) if formats[1] is None else pool.astype(FP8)
    if formats[1] == "fp8_rows":
        scales = np.float32(np.random.default_rng(0).choice([0.5, 2], (*pool.shape[:-1], 1)))
        scales[np.isnan(pool[..., :1])] = np.nan
        key = jsa.Quantized(jnp.asarray(pool / scales, FP8), scales, np.float32(1))
    check_token_selection(backend, case, query=query, key=key, page_table=table, top_k=100)


@pytest.mark.parametrize("scales", [(0.5, -2.0), (-1.0, -0.25), (-2.0, 1.0), (1.0, 0.0)])
def test_tensor_scales(backend, scales):
    case = index_case(8)
    pairs = list(zip((case.query, case.key), scales, strict=True))
    query, key = (jsa.Quantized(jnp.asarray(x, FP8), None, np.float32(s)) for x, s in pairs)
    exact = case.replace(
        query=np.float64(case.query) * scales[0], key=np.float64(case.key) * scales[1]
    )
    check_token_selection(backend, exact, query=query, key=key, top_k=9)


@pytest.mark.parametrize("format", [None, "fp8_rows"])
def test_real_numbers_are_chosen_by_their_float32_scores_and_repeat(backend, format):
    """Hopper sums fp8 products with fewer bits than float32 has."""
    case = make_case(queries=5, keys=30_000, kv_heads=1, group=64, head_dim=128, filler=None)
    weights = np.random.default_rng(0).standard_normal((1, 5, 64), np.float32)
    given = [jsa.quantize(x, format) if format else x for x in (case.query, case.key)]
    query, key = (np.asarray(x.dequantize()) if format else x for x in given)
    select = jax.jit(
        lambda *x: jsa.select_tokens(*x, top_k=2048, return_scores=True, **backend.options())
    )
    (lists, scores), again = (jax.device_get(select(*given, weights)) for _ in range(2))
    np.testing.assert_array_equal(lists, again[0])
    np.testing.assert_array_equal(scores, again[1])
    for t, chosen in enumerate(lists[0, :, 0]):
        want = token_scores(query[0, t], key[0, :, 0], weights[0, t])
        error = (2e-3 if format else 1e-5) * np.abs(want).max()
        np.testing.assert_allclose(scores[0, t, 0], want[chosen], rtol=0, atol=error)
        assert (np.diff(chosen) > 0).all()
        assert want[chosen].min() >= np.delete(want, chosen).max() - 2 * error


def test_lists_from_parts_of_a_cache_merge(options):
    case, top_k = index_case(4, is_causal=True), 50
    weights, positions = index_weights(case), np.arange(850, 900)[None]
    parts = [
        jsa.select_tokens(
            case.query, case.key[:, first : first + 300], weights, top_k=top_k, is_causal=True,
            query_positions=positions - first, return_scores=True, **options,
        )
        for first in (0, 300, 600)
    ]  # fmt: skip
    lists = jnp.concatenate(
        [jnp.where(x < 0, -1, x + 300 * i) for i, (x, _) in enumerate(parts)], -1
    )
    best = jax.lax.top_k(jnp.concatenate([scores for _, scores in parts], -1), top_k)[1]
    merged = np.sort(jnp.take_along_axis(lists, best, -1))
    np.testing.assert_array_equal(merged, expected(case, weights, top_k)[0])


@pytest.mark.parametrize("zero", ["batch", "queries", "keys"])
def test_zero_sizes(backend, zero):
    check_token_selection(backend, index_case(**{zero: 0}), top_k=2)


@every_native
def test_without_a_batch_axis(backend):
    case = index_case(4)
    query, weights = jsa.quantize(case.query[0], "fp8", tensor_scale=1), index_weights(case)
    got = jsa.select_tokens(query, case.key[0], weights[0], top_k=7, **backend.options())
    np.testing.assert_array_equal(got, expected(case, weights, 7)[0][0])


@pytest.mark.full
@kernels_only
def test_a_million_keys(kernels, either_chooser):
    case = index_case(4, queries=9, keys=2**20 + 3, is_causal=True)
    check_token_selection(kernels, case, top_k=2048, config={"max_workspace_bytes": 20 << 20})


def abstract(queries=300, keys=5000, heads=64, size=128, dtype="bfloat16"):
    shapes = (1, queries, heads, size), (1, keys, 1, size), (1, queries, heads)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize("budget", [2 << 30, 200 << 20])
def test_the_workspace_stays_within_its_limit_at_a_million_tokens(budget):
    select = on_gpu(jsa.select_tokens, top_k=2048, config={"max_workspace_bytes": budget})
    text = cuda_text(select, *abstract(2**20, 2**20))
    [rows] = re.findall(r"custom_call.*<(\d+)x256xui8", text)
    assert 256 * int(rows) <= budget
    assert "1048576x1048576" not in text


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"heads": 65}, {}, "at most 64 index heads, got 65"),
        ({"size": 96}, {}, "head_dim 64 or 128, got 96"),
        ({"dtype": "float32"}, {}, "dtype bfloat16 or float16, got float32"),
        ({}, {"top_k": 8193}, "at most 8192 entries in a list, got 8193"),
        ({}, {"config": {"max_workspace_bytes": 999}}, "of at least 20480, got 999"),
    ],
)
def test_kernels_refuse_by_name(sizes, options, reason):
    with pytest.raises(ValueError, match=f"^select_tokens with .*{reason}"):
        cuda_text(on_gpu(jsa.select_tokens, **{"top_k": 4} | options), *abstract(**sizes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"local_tokens": 3, "initial_tokens": 2}, r"at most top_k, which is 4, got 3 \+ 2"),
        ({"index_weights": np.ones((1, 9, 3))}, r"index_weights must have shape .*J=2"),
        ({"index_weights": np.ones((1, 9, 2), int)}, "index_weights must be an array of floats"),
        ({"index_query": np.ones((1, 9, 0, 8), "f4")}, "index_query must have a head"),
        ({"index_key": np.ones((1, 9, 2, 8), "f4")}, "index_key must have one head"),
        ({"index_key": np.ones((1, 9, 1, 8), "f2")}, "index_key must have index_query's type"),
        (
            {"index_query": jsa.Quantized(np.ones((1, 9, 2, 8), FP8), np.ones((1, 9, 2), "f4"), 1)},
            r"index_query.block_scales must be \[..., 1\] like index_query in fp8_rows",
        ),
        ({"return_scores": 1}, "return_scores must be True or False"),
    ],
)
def test_bad_arguments(changes, message):
    good = dict(
        zip(("index_query", "index_key", "index_weights"), abstract(9, 9, 2, 8), strict=True)
    )
    good = {name: np.ones(x.shape, "f4") for name, x in good.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        jsa.select_tokens(**good | {"top_k": 4} | changes)
