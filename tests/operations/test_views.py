"""A `View` gives the results of its copy, and the kernels take its pool as it is."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_sparse_attn as jsa
from jax_sparse_attn import View
from support import oracle
from support.cases import make_case
from support.comparisons import assert_alike, assert_close
from support.lowering import collective_sizes, cuda_text, on_gpu, partitioned_cuda_text
from support.meshes import make_mesh
from support.paging import paginate, phase
from support.select_oracle import index_case

# A pool's shape, from that of the keys [P, S, K, H]; and the keys and the values in it.
LAYOUTS = {
    "interleaved": (
        lambda p, s, k, h: (3, p, s, 2 * k, h),
        lambda pool, layer: (pool[layer, :, :, 0::2], pool[layer, :, :, 1::2]),
    ),
    "fused head-major": (
        lambda p, s, k, h: (p, k, s, 2 * h),
        lambda pool, _: (
            pool.swapaxes(1, 2)[..., : pool.shape[3] // 2],
            pool.swapaxes(1, 2)[..., pool.shape[3] // 2 :],
        ),
    ),
    "stacked within pages": (
        lambda p, s, k, h: (p, 4, k, s, h),
        lambda pool, layer: (
            pool[:, layer].transpose(0, 2, 1, 3),
            pool.transpose((0, 1, 3, 2, 4))[:, layer - 2],
        ),
    ),
    "heads first, with spare tokens": (
        lambda p, s, k, h: (2, k, p, s + 3, h),
        lambda pool, _: tuple(pool[i, :, :, 2:-1].transpose(1, 2, 0, 3) for i in range(2)),
    ),
    "odd heads, layers within tokens": (
        lambda p, s, k, h: (p, s, 2, 2 * k + 1, h),
        lambda pool, layer: (
            pool[:, :, layer, 1 : pool.shape[3] // 2 + 1],
            pool[:, :, layer, pool.shape[3] // 2 + 1 :],
        ),
    ),
}
every_layout = pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.full] * (i > 1)) for i, x in enumerate(LAYOUTS)]
)


def make_pool(layout, key, value):
    """NaN wherever the layout has neither; NumPy's own views write them."""
    shape, parts = LAYOUTS[layout]
    pool = np.full(shape(*key.shape), np.nan, key.dtype)
    for part, array in zip(parts(pool, 1), (key, value), strict=True):
        part[...] = array
    return pool


def on_views(layout, function, traced=True):
    """`function` takes the keys and the values."""
    return lambda pool: jax.jit(
        lambda pool, layer: function(*LAYOUTS[layout][1](View(pool), layer if traced else 1))
    )(pool, 1)


@every_layout
@pytest.mark.parametrize(
    ("name", "page_size", "format"),
    [
        ("chunk", None, None),
        ("chunk", 16, "nvfp4"),
        ("mix", 128, None),
        ("decode", None, "fp8"),
        ("decode", 1, None),
        ("decode", 64, "nvfp4"),
    ],
)
def test_block_sparse_attention(backend, layout, name, page_size, format):
    case, options = phase(name, **{"keys": 2000, "queries": 200} if name == "mix" else {}), {}
    arrays = case.key, case.value
    if page_size:
        arrays, options["page_table"], case = paginate(case, page_size, holes=0.1)
    options |= case.api_options()

    def attend(key, value):
        return backend.attend(case.query, key, value, case.indices, **options)

    pool = make_pool(layout, *arrays)
    if format:
        pool, *arrays = (jsa.quantize(x, format, tensor_scale=0.01) for x in (pool, *arrays))
    got = on_views(layout, attend, traced=page_size != 16)(pool)
    if format:
        oracle.assert_bit_equal(got, jax.jit(attend)(*arrays))
    else:
        oracle.assert_right(got, case)


@every_layout
@pytest.mark.parametrize(("queries", "page_size"), [(2, 32), (60, 32), (60, None)])
def test_both_selectors(options, layout, queries, page_size):
    case = index_case(4, batch=2, queries=queries, is_causal=True)
    key = case.key
    if page_size:
        (key, _), options["page_table"], case = paginate(case, page_size, holes=0.1)
    options |= case.api_options() | {"top_k": 5, "return_scores": True}

    def select(_, key):
        tokens = jsa.select_tokens(case.query, key, case.query[..., 0], **options)
        return *tokens, *jsa.select_blocks(case.query, key, **options)

    pool = make_pool(layout, np.full_like(key, np.nan), key)
    oracle.assert_bit_equal(on_views(layout, select)(pool), select(None, key))


@every_layout
@pytest.mark.parametrize(
    ("head_dim", "page_size", "format"), [(512, None, None), (512, 5, "mxfp8"), (128, 16, None)]
)
def test_token_sparse_attention(backend, layout, head_dim, page_size, format):
    """With separate values, or else a second cache."""
    case = make_case(batch=2, queries=3, keys=80, group=20, head_dim=head_dim, filler=None)
    arrays, options = (case.key, case.value), backend.options() | {"return_residual": True}
    lists = np.random.default_rng(0).integers(-3, 85, (2, 3, 2, 70), "i4")
    if page_size:
        arrays, options["page_table"], _ = paginate(case, page_size, holes=0.1)

    def attend(key, value):
        extra = dict(extra_key_value=value, extra_token_indices=lists[..., :9])
        extra = extra | {"extra_page_table": options.get("page_table")}
        extra = extra if head_dim == 512 else {"value": value}
        return jsa.token_sparse_attention(case.query, key, lists, **options, **extra)

    pool = make_pool(layout, *arrays)
    if format:
        pool, *arrays = (jsa.quantize(x, format) for x in (pool, *arrays))
    oracle.assert_bit_equal(on_views(layout, attend)(pool), jax.jit(attend)(*arrays))


@pytest.mark.parametrize("layout", ["interleaved", "stacked within pages"])
@pytest.mark.parametrize(("head_dim", "group", "page_size"), [(512, 20, None), (576, 70, 5)])
def test_a_lone_latent_cache(backend, layout, head_dim, group, page_size):
    """Kernels have other code for it, and on Hopper yet other for two groups of heads."""
    case = make_case(batch=2, queries=3, keys=80, group=group, head_dim=head_dim, filler=None)
    arrays, options = (case.key, case.value), backend.options() | {"return_residual": True}
    lists = np.random.default_rng(0).integers(-3, 85, (2, 3, 2, 70), "i4")
    if page_size:
        arrays, options["page_table"], _ = paginate(case, page_size, holes=0.1)

    def attend(_, cache):
        return jsa.token_sparse_attention(case.query, cache, lists, **options)

    pool, *arrays = (jsa.quantize(x, "fp8_latent") for x in (make_pool(layout, *arrays), *arrays))
    oracle.assert_bit_equal(on_views(layout, attend)(pool), jax.jit(attend)(*arrays))


@pytest.mark.parametrize("layout", ["interleaved", "heads first, with spare tokens"])
def test_gradients_reach_the_pool_and_vmap_maps_it(options, layout):
    case = make_case(batch=2, keys=300, filler=None)
    pool = make_pool(layout, case.key, case.value)

    def attend(wrap, query, pool):
        keys = LAYOUTS[layout][1](wrap(jnp.asarray(pool)), 1)
        return jsa.block_sparse_attention(query, *keys, case.indices, **options)

    def results(wrap):
        def loss(*floats):
            return jnp.sin(attend(wrap, *floats)).astype("f4").sum()

        mapped = jax.vmap(lambda pool: attend(wrap, case.query, pool))(np.stack([pool, -pool]))
        shared = jax.vmap(lambda query: attend(wrap, query, pool))(np.stack([case.query] * 2))
        return jax.grad(loss, (0, 1))(case.query, pool), mapped, shared

    assert_alike(jax.jit(lambda: results(View))(), jax.jit(lambda: results(lambda x: x))())


def test_the_losses_take_views(on_cpu):
    case = make_case(kv_heads=1, keys=200, head_dim=16, dtype="f4", filler=None)
    pool, query = np.stack([case.key, case.value]), case.query
    for loss, extra in ((jsa.indexer_loss, ()), (jsa.token_indexer_loss, (query[:, :, :1, 0],))):
        got, want = (
            loss(query, x[0], query[:, :, :1], x[1], *extra, None) for x in (View(pool), pool)
        )
        assert_close(got, want, 1e-6)


def paged_call(layout, wrap=lambda function: function):
    def call(query, pool, lists, table, layer):
        keys = LAYOUTS[layout][1](View(pool), layer)
        return wrap(jsa.block_sparse_attention)(query, *keys, lists, page_table=table)

    return call


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 300])
def test_nothing_touches_the_pool_but_the_kernel(layout, queries):
    floats = (2, queries, 8, 128), LAYOUTS[layout][0](1013, 64, 2, 128)
    shapes = [jax.ShapeDtypeStruct(x, "bfloat16") for x in floats]
    shapes += [jax.ShapeDtypeStruct(x, "int32") for x in ((2, queries, 2, 4), (2, 9), ())]
    text = partitioned_cuda_text(paged_call(layout, on_gpu), *shapes)
    makers = set(re.findall(r"= bf16\[[\d,]*1013[\d,]*\]\S* ([\w-]+)\(", text))
    assert "parameter" in makers and makers <= {"parameter", "bitcast"}


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("layout", "spec"),
    [
        ("interleaved", P(None, None, None, "z")),
        ("fused head-major", P(None, "z")),
        ("odd heads, layers within tokens", P()),
    ],
)
def test_a_mesh_splits_the_heads_in_place(on_cpu, kind, layout, spec):
    case = phase(
        "decode", batch=2, keys=896, key_value_seq_lengths=[896] * 2, kv_heads=4, filler=None
    )
    arrays, table, case = paginate(case.replace(options={}), 64)
    operands = case.query, make_pool(layout, *arrays), case.indices, table, 1
    mesh, heads = make_mesh(kind), P("x", None, "z")
    specs = [jax.NamedSharding(mesh, x) for x in (heads, spec, heads, P("x"), P())]
    want = paged_call(layout)(*operands)
    with jax.set_mesh(mesh):
        operands = jax.device_put(operands, tuple(specs))
        assert_close(jax.jit(paged_call(layout))(*operands), want)
        sizes = collective_sizes(partitioned_cuda_text(paged_call(layout, on_gpu), *operands))
    assert max(sizes, default=0) <= (0 if spec else case.query.size)


POOL = np.arange(4 * 5 * 6 * 32, dtype="f4").reshape(4, 5, 6, 32)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x,
        lambda x: x[-1, ::-2, 1:5:3],
        lambda x: x[..., 2, 16:][1:, np.int8(3)],
        lambda x: x.swapaxes(0, -2)[::2][1].transpose(1, 0, -1)[3:1],
        lambda x: x[::-1][jnp.int32(-1), :, jnp.uint8(4)],
    ],
)
def test_indexing_is_that_of_an_array(take):
    view = pickle.loads(pickle.dumps(take(View(POOL))))
    assert (view.shape, view.dtype) == (take(POOL).shape, POOL.dtype)
    np.testing.assert_array_equal(jax.jit(View.copy)(view), take(POOL))
    cache = jsa.quantize(POOL, "nvfp4")
    np.testing.assert_array_equal(take(View(cache)).copy().dequantize(), take(cache.dequantize()))


@pytest.mark.parametrize(("index", "place"), [(-9, 1), (-1, 3), (2, 3), (2**31 - 1, 3)])
def test_a_traced_index_stays_within_the_view(index, place):
    got = jax.jit(lambda i: View(POOL)[1::2][i].copy())(index)
    np.testing.assert_array_equal(got, POOL[place])


def test_a_view_can_be_exported():
    view = View(jnp.asarray(POOL))[1, ::2]
    exported = jax.export.export(jax.jit(View.copy))(view)
    np.testing.assert_array_equal(
        jax.export.deserialize(exported.serialize()).call(view), POOL[1, ::2]
    )


@pytest.mark.parametrize(
    ("take", "error", "message"),
    [
        (lambda: View(POOL)[..., ::2], IndexError, "last and contiguous"),
        (lambda: View(POOL)[..., 0], IndexError, "last and contiguous"),
        (lambda: View(POOL).swapaxes(2, 3), IndexError, "last and contiguous"),
        (lambda: View(POOL)[4], IndexError, "index 4 is out of range"),
        (lambda: View(POOL)[0, 0, 0, 0, 0], IndexError, "too many"),
        (lambda: View(POOL)[[0, 1]], IndexError, "takes integers"),
        (lambda: View(POOL)[None], IndexError, "takes integers"),
        (lambda: View(POOL)[True], IndexError, "takes integers"),
        (lambda: jax.jit(lambda i: View(POOL)[i:])(1), IndexError, "must be static"),
        (lambda: View(POOL).transpose(0, 0, 1, 3), ValueError, "permutation"),
        (lambda: jsa.quantize(View(POOL), "fp8"), TypeError, "only for keys"),
        (lambda: jsa.quantize(View(jnp.asarray(POOL)), "fp8"), TypeError, "only for keys"),
        (lambda: View([1.0]).shape, TypeError, "an array or a Quantized"),
        (lambda: View(jsa.quantize(POOL, "fp8_rows"))[..., :16], IndexError, "channels whole"),
        (lambda: View(jsa.quantize(POOL, "nvfp4"))[..., 8:24], IndexError, "multiples of 16"),
    ],
)
def test_a_bad_view_is_named(take, error, message):
    with pytest.raises(error, match=message):
        take()


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (lambda x: (x[0, :, ::2],) * 2, "a step along its tokens; pass its copy"),
        (lambda x: (x[0, :, :, ::-1],) * 2, "a negative step"),
        (lambda x: (x[:, :, 0].swapaxes(0, 1),) * 2, "tokens before B"),
        (lambda x: (x[0], x[1].copy()[:, :, None].swapaxes(2, 3)[:, :, :, 0]), None),
        (lambda x: (x[0, :, :, :1], x[1, :, :, :1].copy()), "the same strides"),
    ],
)
def test_layouts_that_no_kernel_reads(on_cpu, take, message):
    case = make_case(batch=2, keys=256, filler=None)
    pool = np.stack([case.key, case.value])
    keys = take(View(pool))
    copies = [x.copy() for x in keys]
    assert_close(*(jsa.block_sparse_attention(case.query, *x, None) for x in (keys, copies)))
    attend = on_gpu(jsa.block_sparse_attention, block_indices=None)
    if message is None:
        assert "attend_tiles" in cuda_text(attend, case.query, *keys)
    else:
        with pytest.raises(ValueError, match=message):
            cuda_text(attend, case.query, *keys)


@pytest.mark.parametrize(
    ("index", "message"), [(np.s_[:2, ..., :64], "some of B"), (np.s_[..., 8:72], "no even share")]
)
def test_a_copy_is_never_silent(on_cpu, index, message):
    pool = make_case(batch=3, keys=100, head_dim=128, filler=None).key
    query, view = pool[index][:, :5], View(pool)[index]
    with pytest.warns(jsa.FallbackWarning, match=message):
        got = jsa.block_sparse_attention(query, view, view, None)
    assert_close(got, jsa.block_sparse_attention(query, pool[index], pool[index], None))
