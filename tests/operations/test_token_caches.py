"""Token-sparse attention over sequences, pages, quantized caches and two caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._kernels.catalog import matching
from support.comparisons import assert_alike
from support.lowering import cuda_text, on_gpu
from support.oracle import assert_bit_equal
from support.poison import poisoned_results
from support.token_caches import Kept, make_cache_case
from support.token_oracle import assert_right_tokens, check_tokens

FORMATS = ["e4m3", "fp8", "fp8_rows", "fp8_latent", "mxfp8", "nvfp4"]
SEPARATE = {"heads": 24, "kv_heads": 2, "head_dim": 256}
V4 = {"head_dim": 512, "heads": 24, "sinks": np.linspace(-2, 6, 24, dtype="f4")}


def check_forward(backend, case, **config):
    attend = jax.jit(lambda *floats: case.attend(*floats, **backend.options(**config)))
    assert_right_tokens(case, attend(*case.floats))


def rarely(*values):
    """One case of a kind is enough at the quick level."""
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("layout", ["causal", rarely("positions"), "packed"])
def test_sequences(backend, layout):
    check_tokens(backend, make_cache_case(Kept(), layout=layout, heads=24, lengths=True))


@pytest.mark.parametrize(
    ("page_size", "layout"),
    [
        (1, "packed"),
        (3, "causal"),
        rarely(64, "positions"),
        rarely(100, "packed"),
        rarely(512, "causal"),
    ],
)
def test_pages(backend, page_size, layout):
    check_forward(backend, make_cache_case(Kept(None, page_size), layout=layout, heads=24))


@pytest.mark.parametrize("format", FORMATS)
def test_formats(backend, format):
    check_forward(backend, make_cache_case(Kept(format, 16, 200), layout="causal", heads=24))


@pytest.mark.parametrize("variant", matching("sm_80/attend_tokens"), ids=lambda v: v.name[29:])
def test_a_quantized_cache_gives_the_bits_of_its_values(kernels, variant):
    sizes = {"dtype": jnp.dtype(variant.dtype), "head_dim": variant.head_dim, "heads": 40}
    for format in FORMATS:
        if format != "fp8_latent" or variant.head_dim >= 512:
            case = make_cache_case(Kept(format, top_k=130), kv_heads=2, **sizes)
            plain = make_cache_case(Kept(top_k=130), kv_heads=2, **sizes)
            assert_bit_equal(*(x.attend(*case.floats, **kernels.options()) for x in (case, plain)))


@pytest.mark.parametrize(
    "formats", [("fp8_latent",), ("fp8_latent", "nvfp4"), (None, "mxfp8"), ("fp8", None)]
)
@pytest.mark.parametrize("head_dim", [576, 512])
def test_two_groups_of_heads_get_the_same_rows(kernels, formats, head_dim):
    """Hopper's share the dequantizing. There are whole lists, pieces and dead chunks."""
    sizes = {"heads": 100, "head_dim": head_dim, "queries": 50, "layout": "packed", "lengths": True}
    case, plain = (
        make_cache_case(*map(Kept, both, (16, 2), (500, 200)), **sizes)
        for both in (formats, [None] * len(formats))
    )
    want = plain.attend(*case.floats, **kernels.options())
    for _ in range(1 if kernels.schedule else 5):
        assert_bit_equal(case.attend(*case.floats, **kernels.options()), want)


@pytest.mark.parametrize("format", ["fp8", "fp8_latent", "mxfp8", "nvfp4"])
def test_nan_in_a_listed_token_reaches_its_queries_alone(kernels, format):
    query, rows = np.ones((2, 24, 512), jnp.bfloat16), np.ones((5, 1, 512), "f4")
    rows[3, 0, 77] = np.nan
    lists, cache = np.array([[[0, 3]], [[0, 4]]]), jsa.quantize(rows, format)
    output = np.float32(jsa.token_sparse_attention(query, cache, lists, **kernels.options()))
    assert np.isnan(output[0]).all()
    np.testing.assert_allclose(output[1], 1, atol=0.04)


@pytest.mark.parametrize(
    ("main", "extra", "layout"),
    [
        (Kept(top_k=128), Kept(top_k=33), "packed"),
        rarely(Kept(top_k=1), Kept(top_k=700), "causal"),
        rarely(Kept(top_k=0), Kept(), "plain"),
        rarely(Kept(), Kept(top_k=0), "plain"),
    ],
)
def test_two_caches(backend, main, extra, layout):
    case = make_cache_case(main, extra, layout, lengths=True, **V4)
    with poisoned_results():
        check_tokens(backend, case, max_workspace_bytes=1 << 20)


@pytest.mark.parametrize(
    ("main", "extra", "layout"),
    [
        (Kept("fp8_latent", 64, 128), Kept("nvfp4", 2, 300), "packed"),
        rarely(Kept("mxfp8", 16), Kept(None, None), "causal"),
        rarely(Kept(None, None, 200), Kept("fp8_latent", 7), "plain"),
        rarely(Kept(None, 5), Kept(None, 2), "positions"),
    ],
)
@pytest.mark.parametrize("queries", [6, rarely(80)])
def test_two_caches_that_are_kept_differently(backend, main, extra, layout, queries):
    check_forward(
        backend, make_cache_case(main, extra, layout, queries=queries, lengths=True, **V4)
    )


def test_two_caches_are_rounded_once(backend):
    """Rounded, the first cache's mean is 1 and the second's -1, which would leave nothing."""
    rows = np.zeros((2, 256, 1, 512), jnp.bfloat16)
    rows[0], rows[1] = 1, -1
    rows[0, ::4] = 1 + 2**-7
    query, lists = np.zeros((1, 24, 512), jnp.bfloat16), np.arange(256)[None, None]
    extra = {"extra_key_value": rows[1], "extra_token_indices": lists}
    output = jsa.token_sparse_attention(query, rows[0], lists, **extra, **backend.options())
    np.testing.assert_array_equal(np.float32(output), 2**-10)


def test_separate_values(backend):
    check_tokens(backend, make_cache_case(Kept(), layout="packed", **SEPARATE))
    check_forward(backend, make_cache_case(Kept("fp8", 16), layout="causal", **SEPARATE))


def test_selected_lists_go_in_as_they_are(options):
    """One list serves both key-value heads, and pages change no bit."""
    rng = np.random.default_rng(0)
    query, key, value = (
        rng.standard_normal((2, n, k, 128)).astype(jnp.bfloat16)
        for n, k in ((3, 8), (64, 2), (64, 2))
    )
    table = rng.permutation(8).reshape(2, 4)
    pools = [x.reshape(8, 16, 2, 128)[table.ravel().argsort()] for x in (key, value)]
    sequences = {"is_causal": True, "key_value_seq_lengths": np.array([64, 9])} | options
    paged = sequences | {"page_table": table}
    lists = jsa.select_tokens(
        query, pools[0][:, :, :1], np.ones((2, 3, 8), "f4"), top_k=20, **paged
    )
    got = jsa.token_sparse_attention(query, pools[0], lists, value=pools[1], **paged)
    want = jsa.token_sparse_attention(
        query, key, jnp.tile(lists, (1, 1, 2, 1)), value=value, **options
    )
    assert np.abs(np.float32(want)).min(-1).max() > 0
    assert_bit_equal([got], [want])


def test_a_mapped_cache_does_not_copy_the_other(options):
    case = make_cache_case(Kept(None, 16), Kept(), "causal", heads=8, filler=0)
    arguments = case.disguise(case.key_value) | options

    def attend(extra):
        return jsa.token_sparse_attention(case.query, **arguments | {"extra_key_value": extra})

    extras = jnp.stack([arguments["extra_key_value"] * x for x in (1, -1, 2)])
    assert_alike(jax.vmap(attend)(extras), jnp.stack([attend(x) for x in extras]))
    arguments |= on_gpu(attend).keywords
    pages = len(arguments["key_value"])
    assert f"tensor<3x{16 * pages}x" not in cuda_text(jax.vmap(attend), extras)


ROWS, LISTS = np.zeros((1, 9, 2, 8), "f4"), np.zeros((1, 3, 2, 5), "i4")
EXTRA = {"extra_key_value": ROWS, "extra_token_indices": LISTS}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_key_value": ROWS}, "needs both extra_key_value and extra_token_indices"),
        ({"extra_page_table": [[0]]}, "needs both"),
        (EXTRA | {"value": ROWS}, "value cannot be given with extra_key_value"),
        (EXTRA | {"extra_key_value": ROWS[..., :4]}, r"extra_key_value must have shape .*H=8"),
        (
            EXTRA | {"extra_key_value": ROWS[:, :, :1], "extra_token_indices": LISTS[:, :, :1]},
            "key_value's 2 heads",
        ),
        (EXTRA | {"extra_token_indices": LISTS[:, :2]}, "extra_token_indices must have shape"),
        (
            EXTRA | {"extra_page_table": [[0], [0]]},
            r"extra_page_table must have shape \[sequences=1",
        ),
        ({"value": ROWS[:, :4]}, r"value must have shape \[B=1, S=9, K=2, Hv\]"),
        ({"value": ROWS[..., :0]}, "value's head size must be at least 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jsa.token_sparse_attention(
            np.zeros((1, 3, 4, 8), "f4"), ROWS, LISTS, value_dim=8, **options
        )


@pytest.mark.parametrize("kept", [Kept("fp8_latent"), Kept(None, 16)])
def test_gradient_kernels_name_the_caches_that_they_lack(kept):
    case = make_cache_case(kept, heads=8)
    attend = on_gpu(case.attend)
    with pytest.raises(ValueError, match="gradient kernels take flat 16-bit caches"):
        cuda_text(jax.grad(lambda query: attend(query, case.key_value)[1].sum()), case.query)
