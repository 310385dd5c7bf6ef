"""Dense attention, windows, long lists and large blocks, against the float64 oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support.cases import INT_MAX, INT_MIN, LAYOUTS, make_case
from support.comparisons import assert_close
from support.gradient_oracle import check_gradients
from support.loss_oracle import check_loss
from support.oracle import assert_right
from support.paging import PHASES, paginate, phase, run_on_cache
from support.select_oracle import check_selection, index_case

PATTERNS = {
    "dense": {"dense": True},
    "dense window": {"dense": True, "local_window_size": (200, 30)},
    "listed window": {"local_window_size": (333, 70)},
    "blocks of 192": {"block_size": 192, "top_k": 3},
    "blocks of 512 in a window": {"block_size": 512, "top_k": 2, "local_window_size": 400},
}
SOME_LAYOUTS = ["plain", "packed causal"]
SOME_LAYOUTS += [
    pytest.param(x, marks=pytest.mark.full) for x in ("padded causal", "more queries than keys")
]


@pytest.mark.parametrize("layout", SOME_LAYOUTS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_forward_and_gradients(backend, pattern, layout):
    case = make_case(**LAYOUTS[layout] | PATTERNS[pattern])
    assert_right(backend.run(case), case)
    check_gradients(backend, case, deterministic_backward=layout == "packed causal")


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_loss(backend, pattern):
    check_loss(backend, make_case(**LAYOUTS["packed causal"] | PATTERNS[pattern]))


@pytest.mark.parametrize("name", PHASES)
@pytest.mark.parametrize(
    ("pattern", "page_size", "format"),
    [
        ("dense", 16, "fp8"),
        ("dense window", 256, None),
        ("listed window", 32, "nvfp4"),
        ("blocks of 192", 128, None),
    ],
)
def test_pages_with_holes(backend, name, pattern, page_size, format):
    case = phase(name, **PATTERNS[pattern], filler=None if format else np.nan)
    assert_right(*run_on_cache(backend, case, page_size, format, holes=0.15))


SHORT_CHUNKS = {
    "flat": (
        None,
        {"batch": 2, "query_seq_lengths": [20, 9], "key_value_seq_lengths": [12999, 70]},
    ),
    "window": (None, {"local_window_size": (12400, 0), "sinks": np.float32([0, 9, -1, 5])}),
    "mix": (64, {"offsets": ([0, 1, 1, 14, 17], [0, 200, 200, 12700, 13000])}),
}


@pytest.mark.parametrize("name", SHORT_CHUNKS)
def test_a_short_dense_chunk_over_many_keys(backend, name):
    page_size, layout = SHORT_CHUNKS[name]
    case = make_case(queries=20, keys=13000, kv_heads=1, dense=True, is_causal=True, **layout)
    assert_right(*run_on_cache(backend, case, page_size, holes=0.1))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize(
    ("window", "group"),
    [(0, 1), ((1, 0), 5), ((127, 0), 16), ((128, 129), 64), ((0, INT_MAX), 3), ((2**40, 2), 2)],
)
def test_window_edges(backend, window, group, queries, dense):
    case = make_case(
        queries=queries, keys=520, kv_heads=1, group=group, top_k=6, dense=dense,
        local_window_size=window, sinks=np.linspace(-1, 2, group, dtype="f4"),
    )  # fmt: skip
    assert_right(backend.run(case), case)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("queries", [8, 50])
def test_windows_around_any_position(backend, dense, queries):
    positions = np.resize([INT_MAX, 950, INT_MIN, -20, -21, 0, 1000, 128, 899, 500], (1, queries))
    options = dict(query_positions=positions, local_window_size=(100, 20), filler=None)
    case = make_case(queries=queries, top_k=8, dense=dense, **options)
    assert_right(backend.run(case), case)
    check_gradients(backend, case)


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_window_is_that_of_jax(backend, is_causal):
    case = make_case(queries=300, keys=300, dense=True, filler=None)
    options = dict(local_window_size=(70, 9), is_causal=is_causal)
    want = jax.nn.dot_product_attention(*(jnp.float32(x) for x in case.arrays[:3]), **options)
    assert_close(backend.attend(*case.arrays, **options)[0], want.astype(jnp.bfloat16), 4e-2)


@pytest.mark.parametrize(("top_k", "queries"), [(180, 40), (4096, 2), (4096, 9)])
def test_long_lists(backend, top_k, queries):
    """With repeats far apart."""
    sizes = dict(keys=64 * 600, block_size=64, kv_heads=1, group=2, is_causal=True)
    case = make_case(top_k=top_k, queries=queries, **sizes)
    assert_right(backend.run(case), case)
    check_gradients(backend, case)


@pytest.mark.parametrize("block_size", [4096, 2**30])
def test_a_block_may_outgrow_the_keys(backend, block_size):
    case = make_case(block_size=block_size, keys=5000, is_causal=True, kv_heads=1)
    assert_right(backend.run(case), case)


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize(("block_size", "top_k"), [(192, 5), (256, 41), (4096, 3), (64, 201)])
@pytest.mark.usefixtures("optimized")
def test_selecting_large_blocks_and_long_lists(backend, block_size, top_k, queries):
    lengths = {"key_value_seq_lengths": [14_001, 3 * block_size - 60], "is_causal": True}
    case = index_case(batch=2, queries=queries, keys=14_100, block_size=block_size, **lengths)
    check_selection(backend, case, top_k=top_k, initial_blocks=1)
    pools, table, case = paginate(case, 64, holes=0.3)
    check_selection(backend, case, pools[0], page_table=table, top_k=top_k)


@pytest.mark.parametrize(
    ("window", "error"), [(-1, ValueError), ((1, 2, 3), ValueError), (1.5, TypeError)]
)
def test_a_bad_window_is_named(window, error):
    with pytest.raises(error, match="local_window_size"):
        jsa.block_sparse_attention(*make_case().arrays, local_window_size=window)
