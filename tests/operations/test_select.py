"""Block selection against a plain sort. Small integers make scores exact and ties common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._kernels.catalog import matching
from support.backends import every_native
from support.cases import INT_MAX, INT_MIN, LAYOUTS
from support.lowering import cuda_text, on_gpu
from support.paging import paginate, quantized
from support.select_oracle import check_selection, expected, index_case


@pytest.mark.parametrize(
    "variant", matching("score_blocks.sm90.b?float16(?!.*nvfp4)"), ids=lambda v: v.name[25:]
)
@pytest.mark.parametrize("queries", [129, 5])
def test_catalog(backend, variant, queries):
    size = 64 if variant.dtype == "float16" else 128
    case = index_case(
        dtype=jnp.dtype(variant.dtype), head_dim=variant.head_dim, block_size=size,
        queries=queries, keys=40 * size + 1, is_causal=True,
    )  # fmt: skip
    check_selection(backend, case, quantized(case.key, variant.cache and "e4m3")[0], top_k=16)


@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, block_size):
    case = index_case(block_size=block_size, **LAYOUTS[layout])
    check_selection(backend, case, top_k=4, local_blocks=2, initial_blocks=1)


@pytest.mark.parametrize(("top_k", "heads"), [(1, 1), (17, 200), (32, 4), (33, 5), (128, 2)])
@pytest.mark.parametrize("budget", [160_000, 200_000, 2 << 30])
@pytest.mark.parametrize("queries", [3, 17])
@pytest.mark.usefixtures("optimized")
def test_list_lengths_with_and_without_splits(backend, top_k, heads, budget, queries):
    case = index_case(
        heads,
        batch=2,
        queries=min(queries, 600 // heads),
        keys=64 * 150 + 7,
        block_size=64,
        is_causal=True,
    )
    check_selection(
        backend, case, top_k=top_k, local_blocks=top_k // 3, config={"max_workspace_bytes": budget}
    )


@pytest.mark.parametrize("batch", [1, 50])
def test_fillers_nan_and_extremes(backend, batch):
    """Scores below -65504, blocks of NaN, and positions far outside the sequence."""
    positions = np.resize(
        [INT_MAX, INT_MIN, -1, 0, 127, 128, 300, 899, 900, 1100], (batch, 50 // batch)
    )
    for causal in (False, True):
        case = index_case(
            batch=batch,
            queries=50 // batch,
            is_causal=causal,
            query_positions=positions,
            dtype=jnp.float16,
        )
        case.query[..., 0], case.key[..., 0] = 512, -512
        case.key[:, 128:256] = case.key[:, 300] = case.query[divmod(17, 50 // batch)] = np.nan
        case.key[:, 384:512, 0, 0], case.key[:, 700, 0, 0] = -np.inf, np.inf
        for top_k in (7, 16):
            check_selection(backend, case, top_k=top_k, local_blocks=0)
        check_selection(backend, case, top_k=3, local_blocks=2)


@pytest.mark.parametrize("zero", ["batch", "queries", "keys"])
def test_zero_sizes(backend, zero):
    check_selection(backend, index_case(**{zero: 0}), top_k=2)


@pytest.mark.parametrize(
    ("layout", "page_size", "block_size", "format"),
    [
        ("padded causal", 16, 128, None),
        ("packed causal", 32, 64, "e4m3"),
        ("packed", 64, 128, None),
        ("positions", 128, 64, None),
        ("padded", 256, 128, "e4m3"),
    ],
)
def test_pages(backend, layout, page_size, block_size, format):
    case = index_case(block_size=block_size, **LAYOUTS[layout])
    pools, table, case = paginate(case, page_size, holes=0.4)
    check_selection(backend, case, quantized(pools[0], format)[0], page_table=table, top_k=4)


@pytest.mark.parametrize("scale", [0.5, -2.0, 0.0])
def test_tensor_scales(backend, scale):
    case = index_case()
    key = jsa.Quantized(jnp.asarray(case.key, jnp.float8_e4m3fn), None, jnp.float32(scale))
    check_selection(backend, case.replace(key=np.asarray(key.dequantize())), key, top_k=3)


@every_native
@pytest.mark.parametrize(("batch", "queries"), [(70_000, 1), (1, 70_000)])
@pytest.mark.usefixtures("optimized")
def test_grid_limits(backend, batch, queries):
    small = index_case(1, queries=1, keys=129, block_size=64)
    query = jnp.tile(small.query, (batch, queries, 1, 1))
    key = jnp.tile(small.key, (batch, 1, 1, 1))
    got = jsa.select_blocks(query, key, top_k=2, local_blocks=0, block_size=64, **backend.options())
    assert (got == expected(small, 2, 0)[0]).all()


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_and_grad(options, axes):
    cases = [index_case(seed=seed, batch=2) for seed in range(3)]
    rows = [
        cases[0].replace(
            **{n: getattr(c, n) for n, a in zip(("query", "key"), axes, strict=True) if a == 0}
        )
        for c in cases
    ]
    given = [
        np.stack([c.arrays[i] for c in rows]) if axes[i] == 0 else rows[0].arrays[i] for i in (0, 1)
    ]
    select = jax.vmap(lambda query, key: jsa.select_blocks(query, key, top_k=3, **options), axes)
    np.testing.assert_array_equal(select(*given), [expected(case, 3)[0] for case in rows])
    assert (jax.grad(lambda query: select(query, given[1]).sum() * 1.0)(given[0]) == 0).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"local_blocks": 3, "initial_blocks": 2}, r"at most top_k, which is 4, got 3 \+ 2"),
        ({"top_k": -1}, "top_k must be at least 0"),
        ({"top_k": 2**70}, "top_k must be at most 2147483647"),
        (
            {"index_key": jsa.Quantized(np.ones((1, 9, 1, 8), jnp.float8_e4m3fn), None, None)},
            "index_key.tensor_scale must be an array of real numbers",
        ),
        ({"index_key": np.ones((1, 9, 2, 8), "f4")}, "index_key must have one head"),
        ({"index_key": np.ones((1, 9, 1, 8), "f2")}, "index_key must have index_query's type"),
        ({"index_query": np.ones(8)}, "index_query must have shape"),
    ],
)
def test_bad_arguments(changes, message):
    good = {"index_query": np.ones((1, 9, 2, 8), "f4"), "index_key": np.ones((1, 9, 1, 8), "f4")}
    with pytest.raises((TypeError, ValueError), match=message):
        jsa.select_blocks(**good | {"top_k": 4} | changes)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_a_workspace_too_small_for_tuned_tiles_takes_portable_ones(arch):
    query, key = (jax.ShapeDtypeStruct((1, 999, heads, 128), "bfloat16") for heads in (4, 1))
    select = on_gpu(jsa.select_blocks, arch, top_k=16, config={"max_workspace_bytes": 14_000})
    assert "score_blocks.portable" in cuda_text(select, query, key)


def test_no_buffer_of_queries_by_blocks():
    query, key = (jax.ShapeDtypeStruct((1, 2**22, heads, 128), "bfloat16") for heads in (4, 1))
    select = on_gpu(jsa.select_blocks, top_k=16, config={"max_workspace_bytes": 200 << 20})
    text = cuda_text(select, query, key)
    assert "x32768x" not in text
    assert int(text.split("x256xui8")[0].rsplit("<")[-1]) * 256 <= 200 << 20
