"""Token-sparse attention and its gradients, on every implementation that has them."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.token_sparse.pieces import MAX_FILL, plan_pieces
from jax_sparse_attn._kernels.catalog import matching
from jax_sparse_attn._kernels.token_sparse.params import MAX_PIECES
from jax_sparse_attn._kernels.variant import SM90
from support.backends import BACKENDS, hopper
from support.cases import random_on_device
from support.comparisons import assert_close_gradients
from support.lowering import cuda_text, on_gpu
from support.oracle import assert_bit_equal
from support.poison import poisoned_results
from support.token_oracle import assert_right_tokens, check_tokens, make_cotangents, make_token_case

SINKS = np.resize(np.float32([-np.inf, 100, np.inf, 0, 3, -3, 8, 1]), 64)
# Live entries at these places only: gaps within and past the search's reach, at every alignment.
PLACES = [[], [0], [699], [31, 64], [32, 223, 224, 672], [95, 96, 400], [63, 192, 321], [500, 533]]
SPARSE_LISTS = np.array(
    [[[1 + i % 299 if i in live else (-1, 2**30)[i % 2] for i in range(700)]] for live in PLACES]
)
CASES = {
    **{f"{heads} heads": {"heads": heads} for heads in (1, 16, 17, 100)},
    **{f"{k} key-value heads": {"kv_heads": k, "heads": 64, "sinks": SINKS} for k in (2, 8)},
    "separate values": {"kv_heads": 2, "heads": 64, "head_dim": 128, "sinks": SINKS, "top_k": 300},
    "pieces across lists": {"queries": 70, "heads": 20, "top_k": 900, "lengths": True},
    "few heads in pieces": {"queries": 150, "heads": 3, "top_k": 600, "head_dim": 128},
    **{f"top {top_k}": {"top_k": top_k, "queries": 3, "heads": 20} for top_k in (1, 3, 192, 2600)},
    "lengths": {"lengths": True, "batch": 3, "queries": 7},
    "split lengths": {"lengths": True, "top_k": 600, "queries": 9, "sinks": SINKS},
    "sinks": {"sinks": SINKS, "queries": 12},
    "masked first chunks": {"indices": [-1] * 128 + [5, 7, 5, 299]},
    "dead chunks": {"indices": SPARSE_LISTS, "queries": len(SPARSE_LISTS), "heads": 20},
    "dead chunks, lengths": {
        "indices": SPARSE_LISTS,
        "queries": len(SPARSE_LISTS),
        "lengths": True,
    },
    "dead chunks, no splits": {
        "indices": np.tile(SPARSE_LISTS, (20, 1, 1)),
        "queries": 160,
        "heads": 17,
    },
    "dead chunks, sorted": {"indices": SPARSE_LISTS, "queries": len(SPARSE_LISTS), "keys": 20_000},
    "empty lists": {"indices": [-1] * 300},
    "more work items than CTAs": {"queries": 300, "heads": 20, "top_k": 40, "lengths": True},
    "sorted for dKV": {"keys": 20_000, "top_k": 330, "queries": 14, "heads": 20, "lengths": True},
    "negative scale": {"scale": -0.05},
    "no scale": {"scale": 0.0},
    **{f"no {name}": {name: 0} for name in ("batch", "queries", "keys", "top_k")},
}


@pytest.mark.parametrize("variant", matching("sm_80/token_keys"), ids=lambda v: v.name[26:])
def test_catalog(backend, variant):
    sizes = {"dtype": jnp.dtype(variant.dtype), "head_dim": variant.head_dim}
    check_tokens(backend, make_token_case(heads=128, top_k=225, **sizes))


@pytest.mark.parametrize("name", CASES)
def test_cases(backend, name):
    check_tokens(backend, make_token_case(**CASES[name]))


def test_logits_that_keep_growing(backend):
    case = make_token_case(indices=np.arange(224), filler=0)
    case.query[..., 575] = 24
    case.key_value[0, :224, 0, 575] = np.repeat([-90, -88, -60, -56, 0, 3, 7], 32)
    options = backend.options()
    assert_right_tokens(case, case.attend(*case.floats, **options))


def test_small_and_dirty_workspaces(kernels):
    with poisoned_results():
        check_tokens(
            kernels, make_token_case(queries=11, lengths=True), max_workspace_bytes=110_000
        )


def test_repeats_and_unused_memory_change_no_bit(kernels):
    cases = [make_token_case(queries=200, keys=9000, lengths=True, filler=x) for x in (0, np.nan)]
    first = cases[0].attend(*cases[0].floats, **kernels.options())
    attend = jax.jit(lambda *xs: cases[1].attend(*xs, **kernels.options()))
    floats = jax.device_put(cases[1].floats)
    for _ in range(3 if kernels.schedule else 200):
        assert all((a == b).all() for a, b in zip(attend(*floats), first, strict=True))


@hopper
@pytest.mark.parametrize(
    ("queries", "heads"),
    [(70_000, 8), (70_000, 17), pytest.param(30_000, 128, marks=pytest.mark.large)],
)
def test_large_grids_and_offsets(backend, queries, heads):
    """Only the last queries have a cotangent, so a small call gives the same gradients."""
    small = make_token_case(heads=heads, top_k=40, filler=0)
    query = random_on_device(0, (queries, heads, 576))[None]
    small = dataclasses.replace(small, query=np.asarray(query[:, -5:]))
    large = dataclasses.replace(small, indices=np.tile(small.indices, (1, queries // 5, 1, 1)))
    cotangents = make_cotangents(small)

    @jax.jit
    def last(*floats):
        results, pull_back = jax.vjp(
            lambda *xs: [r[:, -5:] for r in large.attend(*xs, **backend.options())], *floats
        )
        d_query, d_key_value = pull_back([*cotangents, cotangents[1]])
        return results, (d_query[:, -5:], d_key_value)

    assert_right_tokens(small, *last(query, small.key_value))


@pytest.mark.parametrize(
    "backend", [b.as_param() for b in BACKENDS if b.family in (None, SM90)], indirect=True
)
def test_vmap_of_grad_with_shared_keys(backend):
    case = make_token_case(batch=2, heads=8, filler=0)
    options = backend.options() if backend.family else {}

    def total(*floats):
        return jnp.sin(case.attend(*floats, **options)[0].astype("f4")).sum()

    queries, gradient = np.stack([case.query, -case.query]), jax.grad(jax.checkpoint(total), (0, 1))
    with jax.default_device(jax.devices(None if backend.family else "cpu")[0]):
        got = jax.vmap(gradient, (0, None))(queries, case.key_value)
        for i, query in enumerate(queries):
            assert_close_gradients([x[i] for x in got], gradient(query, case.key_value))


@pytest.mark.parametrize("heads", [8, 24])
def test_deterministic_gradients_repeat_whatever_the_workspace(kernels, heads):
    """Few keys, so that many additions meet in each sum."""
    case = make_token_case(batch=2, queries=40, keys=50, heads=2 * heads, kv_heads=2, lengths=True)
    first = check_tokens(kernels, case, deterministic_backward=True)
    with poisoned_results():
        for budget in (2**21, 2**23):
            again = check_tokens(
                kernels, case, deterministic_backward=True, max_workspace_bytes=budget
            )
            assert_bit_equal(again, first)


@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_sort_within_the_workspace(deterministic):
    config = {"max_workspace_bytes": 2**24, "deterministic_backward": deterministic}
    attend = on_gpu(jsa.token_sparse_attention, config=config)
    floats = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((5000, 8, 576), (2**20, 1, 576))]
    lists = jax.ShapeDtypeStruct((5000, 1, 2048), jnp.int32)
    text = cuda_text(jax.grad(lambda *operands: attend(*operands).sum()), *floats, lists)
    sums, workspace = sorted({256 * int(n) for n in re.findall(r"tensor<(\d+)x256xui8>", text)})[
        ::-1
    ]
    assert (sums, workspace <= 2**24, "stablehlo.sort" in text) == (4 * 576 * 2**20, True, False)


@pytest.mark.parametrize(("lanes", "heads"), [(16, 64), (66, 64), (132, 64), (264, 16)])
@pytest.mark.parametrize("chunks", [2, 6, 20, 64, 1000])
def test_pieces_cover_each_list_once_and_share_the_work(lanes, heads, chunks):
    for lists in range(1, 3 * lanes):
        whole, count, used, period, share = plan_pieces(lists, chunks, lanes, heads)[:5]
        rest, time = lists - whole, -(-whole // lanes) * chunks
        if lists % lanes > MAX_FILL[heads] * lanes:
            assert not rest
            continue
        if rest:
            assert used * share >= (rest - 1) * period + 32 * chunks and period >= 32 * chunks
            assert share <= period and used <= lanes
            assert count == 2 * used or (count == used and period % share == 0)
            starts = np.arange(rest) * period
            assert ((starts + period - 1) // share - starts // share).max() < MAX_PIECES
            time += share // 32
        assert time <= max(1.02 * lists * chunks / lanes, chunks / 31) + 0.02 * chunks + 7


@pytest.mark.parametrize("head_dim", [576, 256, 128])
@pytest.mark.parametrize(
    ("lists", "chunks"), [(70, 12), (45, 20), (2, 6), (2, 10), (2, 18), (1, 64)]
)
def test_lists_in_any_number_of_pieces(kernels, lists, chunks, head_dim):
    """That number decides how many channels a thread of the merge takes."""
    sizes = {"queries": lists, "heads": 64, "top_k": 32 * chunks, "head_dim": head_dim}
    case = make_token_case(**sizes, sinks=SINKS)
    assert_right_tokens(case, case.attend(*case.floats, **kernels.options()))


def test_which_results_are_returned(on_cpu):
    query, key_value = np.zeros((3, 4, 8), "f4"), np.ones((9, 2, 8), "f4")
    arrays = query, key_value, np.tile([0, 0, 1, 9], (3, 2, 1))
    assert jsa.token_sparse_attention(*arrays, value_dim=6).shape == (3, 4, 6)
    _, lse = jsa.token_sparse_attention(*arrays, value_dim=6, return_residual=True)
    _, largest = jsa.token_sparse_attention(*arrays, value_dim=6, return_max_logits=True)
    np.testing.assert_allclose(
        [lse, largest], np.log([3, 1])[:, None, None] * np.ones((3, 4)), atol=1e-6
    )
    with pytest.raises(ValueError, match="value_dim must be at most H, which is 8, got 512"):
        jsa.token_sparse_attention(*arrays)
    with pytest.raises(ValueError, match=r"top_k_lengths must have shape \[T=3\]"):
        jsa.token_sparse_attention(*arrays, value_dim=8, top_k_lengths=[1])


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"head_dim": 640}, {}, "head_dim 576 or 512, got 640"),
        ({"heads": 256}, {}, "at most 128 query heads for a key-value head, got 256"),
        ({}, {"value_dim": 256}, "take value_dim 512, or .* got value_dim 256 with head_dim 576"),
        ({}, {"value": np.zeros((1, 300, 1, 512), jnp.bfloat16)}, "separate value of size 512"),
    ],
)
def test_the_kernels_name_what_they_lack(sizes, options, message):
    case, attend = make_token_case(**sizes), on_gpu(jsa.token_sparse_attention, **options)
    with pytest.raises(ValueError, match=message):
        cuda_text(jax.grad(lambda *floats: attend(*floats, case.indices).sum()), *case.floats)
