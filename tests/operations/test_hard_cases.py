"""Kinds of fault that users have met in other attention kernels."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support.cases import INT_MAX, INT_MIN, make_case, random_on_device
from support.oracle import assert_bit_equal, assert_right
from support.poison import poisoned_results


def assert_no_keys(results, where=...):
    output, lse = (np.asarray(x, np.float32)[where] for x in results)
    assert (output == 0).all()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("queries", [1, 50])
def test_empty_lists(backend, queries):
    assert_no_keys(backend.run(make_case(queries=queries, indices=[-1] * 4)))


def test_tiny_and_zero_key_lengths(backend):
    case = make_case(batch=4, indices=[0, 1], key_value_seq_lengths=[5, 9, 3, 0])
    results = backend.run(case)
    assert_right(results, case)
    assert_no_keys(results, 3)


def test_list_that_starts_with_holes(backend):
    compact = make_case(indices=[5, 1], keys=17000, kv_heads=1)
    padded = np.pad(compact.indices, [(0, 0)] * 3 + [(126, 0)], constant_values=-1)
    assert_right(backend.run(compact.replace(indices=padded)), compact)


def test_empty_tiles_between_live_ones(backend):
    """Runs of one, two and three empty tiles, of any family's size, and more tiles than SMs."""
    case = make_case(queries=2400, kv_heads=1, group=16, keys=400, top_k=2, filler=None)
    for start, tile in ((0, 8), (800, 12), (1600, 16)):
        live = np.resize([1, 0, 1, 0, 0, 1, 0, 0, 0], 800 // tile + 1).repeat(tile)[:800]
        case.indices[0, start + np.flatnonzero(live == 0)] = -1
    case = case.filled(np.nan)
    assert_right(backend.run(case), case)


@pytest.mark.parametrize("zero", ["batch", "queries", "keys", "top_k"])
def test_zero_sizes(backend, zero):
    case = make_case(**{zero: 0}, is_causal=True, filler=None)
    output, lse = backend.run(case)
    assert (output.shape, lse.shape) == (case.query.shape, case.query.shape[:3])
    assert_no_keys((output, lse))


def test_empty_sequence(backend):
    case = make_case(queries=128, keys=128, offsets=([0, 64, 64, 128],) * 2, is_causal=True)
    without = case.replace(offsets=([0, 64, 128],) * 2)
    assert_bit_equal(backend.run(case), backend.run(without))


@pytest.mark.parametrize("filler", [np.nan, np.inf])
@pytest.mark.parametrize(
    "sizes",
    [
        {"keys": 256, "key_value_seq_lengths": [130], "indices": [0, 1]},
        {"keys": 900, "indices": [-1, 3, -1, 1]},
        {"keys": 900, "offsets": ([0, 3, 20, 45], [0, 131, 140, 850]), "is_causal": True},
    ],
    ids=["tail", "padding", "packed"],
)
def test_unused_memory_is_not_multiplied_by_zero(backend, sizes, filler):
    case = make_case(**sizes, filler=0)
    assert_bit_equal(backend.run(case.filled(filler)), backend.run(case))


def test_nan_stays_in_its_sequence(backend):
    case = make_case(offsets=([0, 5, 7, 50], [0, 70, 200, 900]), indices=[0, 1, 4], filler=None)
    clean = backend.run(case)
    case.query[0, 5:7] = case.key[0, 70:200] = case.value[0, 70:200] = np.nan
    output, lse = backend.run(case)
    others = np.r_[0:5, 7:50]
    assert_bit_equal((output[0, others], lse[0, others]), [x[0, others] for x in clean])
    assert np.isnan(np.asarray(output[0, 5:7], np.float32)).all()  # and it is not hidden there


@pytest.mark.parametrize("fill", [0xFF, 0x7F, 0x01])
def test_dirty_memory(kernels, fill):
    """Results and workspace start as NaN, as huge numbers and as plausible ones."""
    case = make_case(queries=150, group=16, keys=3000)
    clean = kernels.run(case)
    with poisoned_results(fill):
        assert_bit_equal(kernels.run(case), clean)


def test_invalid_indices(backend):
    clean = make_case(indices=[1, -1, -1, 4, -1, -1, 6])
    wild = clean.indices.copy()
    wild[..., [1, 2, 4, 5]] = [INT_MIN, 900, INT_MAX, 8]
    assert_right(backend.run(clean.replace(indices=wild)), clean)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("x64", [False, True])
def test_index_types(backend, dtype, x64):
    """An entry beyond int32 names no block, even if its low bits would."""
    clean = make_case(indices=[1, -1, 5])
    indices = clean.indices.astype(dtype)
    indices[..., 1] = min(np.iinfo(dtype).max, 2**32 + 3)
    with jax.enable_x64(x64):
        results = backend.run(clean.replace(indices=jnp.asarray(indices) if x64 else indices))
    assert_right(results, clean)


def test_stale_lengths(backend):
    lengths = {"key_value_seq_lengths": [1900, -3, 2**40], "query_seq_lengths": [1050, 50, 7]}
    case = make_case(batch=3, is_causal=True, **lengths)
    assert_right(backend.run(case), case)


def test_wild_offsets_and_positions(backend):
    offsets = ([-5, 20, 10, 35, 9000], [INT_MIN, 400, 100, 700, INT_MAX])
    positions = np.resize([INT_MAX, INT_MIN, 2**33, -1, 0, 127, 128], (1, 50))
    for layout in ({"offsets": offsets}, {"query_positions": positions}):
        case = make_case(is_causal=True, indices=[0, 1, 2], **layout)
        assert_right(backend.run(case), case)


@pytest.mark.parametrize("group", [8, 16, 32])
def test_neighbours_with_different_lists(backend, group):
    case = make_case(group=group, indices=np.arange(50)[:, None, None] % 7)
    assert_right(backend.run(case), case)


def test_every_tile_is_claimed_among_many_strays(kernels):
    """Such a round is taken in several parts at once, and some tiles are left over."""
    lists = np.random.default_rng(0).integers(0, 150, (250, 1, 12))
    sizes = {"queries": 250, "keys": 9600, "kv_heads": 1, "group": 16, "block_size": 64}
    case = make_case(**sizes, indices=lists)
    with poisoned_results():
        assert_right(kernels.run(case), case)


def test_heads_with_disjoint_lists(backend):
    case = make_case(indices=[[0, 2, 4], [1, 3, 5]])
    assert_right(backend.run(case), case)


def test_packed_sequences_equal_separate_calls(backend):
    offsets = [0, 781, 2048]
    case = make_case(queries=2100, keys=2100, kv_heads=1, offsets=(offsets,) * 2, is_causal=True)
    results = backend.run(case)
    assert_no_keys(results, np.s_[:, 2048:])
    for part in (np.s_[:, :781], np.s_[:, 781:2048]):
        query, key, value, indices = (x[part] for x in case.arrays)
        alone = case.replace(query=query, key=key, value=value, indices=indices, offsets=None)
        assert_right([x[part] for x in results], alone)


def test_decode_is_the_last_row_of_prefill(backend):
    prefill = make_case(queries=300, keys=300, indices=[0, 2], is_causal=True)
    step = prefill.replace(query=prefill.query[:, -1:], indices=prefill.indices[:, -1:])
    assert_right(backend.run(step), step)
    assert_right([x[:, -1:] for x in backend.run(prefill)], step)


def test_lse_is_a_natural_logarithm(backend):
    case = make_case(keys=8, indices=[0])
    _, lse = backend.run(case.replace(query=np.zeros_like(case.query)))
    np.testing.assert_allclose(lse, np.log(8), atol=1e-5)


def test_sinks(backend):
    sinks = np.array([-np.inf, 100, np.inf, 0, 3, -3, 8, 1], np.float32)
    case = make_case(sinks=sinks, filler=None)
    case.indices[0, 7] = -1
    output, lse = backend.run(case)
    assert_right((output, lse), case)
    assert_no_keys((output, lse), (0, 7))
    plain_output, plain_lse = backend.run(case.replace(options={}))
    assert_bit_equal((output[:, :, 0], lse), (plain_output[:, :, 0], plain_lse))
    assert np.abs(np.asarray(output[:, :, 1], np.float32)).max() < 1e-25
    assert (output[:, :, 2] == 0).all()


def test_repeats_are_bit_equal_while_lists_change_in_two_threads(kernels):
    cases = [make_case(queries=500, group=16, keys=4000, top_k=8, seed=seed) for seed in (0, 1)]
    arrays = [jax.device_put(case.arrays) for case in cases]
    first = [kernels.attend(*operands) for operands in arrays]

    def repeat(thread):
        order = [(i + thread) % 2 for i in range(100)]
        for which, results in [(which, kernels.attend(*arrays[which])) for which in order]:
            assert all((a == b).all() for a, b in zip(results, first[which], strict=True))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, range(2)))
    assert_right(first[0], cases[0])


def assert_last_rows_right(results, query, key, value, indices, count=13):
    small = make_case(filler=None).replace(
        query=np.asarray(query[-1:, -count:]),
        key=np.asarray(key[-1:]),
        value=np.asarray(value[-1:]),
        indices=np.asarray(indices[-1:, -count:]),
    )
    assert_right([x[-1:, -count:] for x in results], small)


@pytest.mark.parametrize(("batch", "queries"), [(70_000, 1), (1, 70_000)])
def test_grid_limits(kernels, batch, queries):
    query = random_on_device(0, (batch * queries, 2, 64)).reshape(batch, queries, 2, 64)
    key, value = (random_on_device(seed, (batch, 260, 1, 64)) for seed in (1, 2))
    indices = jax.random.randint(jax.random.key(0), (batch, queries, 1, 2), 0, 3)
    results = kernels.attend(query, key, value, indices)
    assert_last_rows_right(results, query, key, value, indices)
    merge = functools.partial(jsa.combine, **kernels.options())
    assert_bit_equal(merge(*(x[None] for x in results))[:1], results[:1])


@pytest.mark.large
def test_queries_past_32_bit_offsets(kernels):
    query = random_on_device(0, (270_000, 64, 128))[None]
    key, value = (random_on_device(seed, (3000, 4, 128))[None] for seed in (1, 2))
    indices = jax.random.randint(jax.random.key(0), (1, 270_000, 4, 4), 0, 24)
    results = kernels.attend(query, key, value, indices, config={"max_workspace_bytes": 6 << 30})
    assert_last_rows_right(results, query, key, value, indices)
    merged = jsa.combine(*(x[None] for x in results), **kernels.options())
    assert_last_rows_right(merged, query, key, value, indices)


@pytest.mark.large
def test_keys_past_4_gib(kernels):
    keys, far = 2**22 + 2**18, 2**15 + 2**11 - 20
    key, value = (random_on_device(seed, (keys, 4, 128))[None] for seed in (1, 2))
    small = make_case(kv_heads=4, group=16, head_dim=128, keys=20 * 128, filler=None)
    small = small.replace(
        key=np.asarray(key[:, far * 128 :]), value=np.asarray(value[:, far * 128 :])
    )
    indices = np.where((small.indices >= 0) & (small.indices < 20), small.indices + far, -1)
    assert_right(kernels.attend(small.query, key, value, indices), small)
