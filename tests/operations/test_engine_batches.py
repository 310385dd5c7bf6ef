"""Batches as engines make them: mixed, ragged, padded, in roomy tables and with small pages."""

import re

import jax
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.routing import route
from support.cases import make_case
from support.lowering import cuda_text, on_gpu
from support.oracle import assert_bit_equal, assert_right
from support.paging import PHASES, paginate, phase, run_on_cache
from support.select_oracle import check_selection, index_case
from support.token_select_oracle import check_token_selection

# Each sequence's queries and keys. The last has padding after it.
MIX = [(1, 9000), (0, 70), (3, 640), (150, 2500), (1, 1), (8, 130), (9, 9), (4, 0), (2, 1300)]
ALL_DECODE = [(1, 40 + 97 * i) for i in range(19)] + [(1, 20_000)]


def packed(sequences, padding=5):
    offsets = tuple(np.cumsum([0, *sizes]) for sizes in zip(*sequences, strict=True))
    sizes = dict(queries=offsets[0][-1] + padding, keys=offsets[1][-1])
    return dict(offsets=offsets, is_causal=True, **sizes)


def roomy(table, entries):
    return np.pad(table, ((0, 0), (0, entries - table.shape[1])), constant_values=-1)


@pytest.mark.parametrize(
    "pattern", [{}, {"dense": True}, {"dense": True, "local_window_size": 300}], ids=str
)
@pytest.mark.parametrize("sequences", [MIX, ALL_DECODE], ids=["mix", "decode"])
def test_attention(backend, sequences, pattern):
    sinks = np.linspace(-2, 3, 40, dtype="f4")
    case = make_case(**packed(sequences), group=20, top_k=16, sinks=sinks, **pattern)
    assert_right(*run_on_cache(backend, case, 64, holes=0.05))


@pytest.mark.parametrize("format", [None, "e4m3"])
@pytest.mark.parametrize(("heads", "top_k"), [(1, 4), (4, 17), (5, 16), (16, 3), (20, 3)])
@pytest.mark.parametrize("sequences", [MIX, ALL_DECODE], ids=["mix", "decode"])
@pytest.mark.usefixtures("optimized")
def test_block_selection(backend, sequences, heads, top_k, format):
    pools, table, case = paginate(index_case(heads, **packed(sequences)), 32, holes=0.1)
    pool = pools[0].astype(jax.numpy.float8_e4m3fn) if format else pools[0]
    check_selection(backend, case, pool, page_table=table, top_k=top_k, initial_blocks=1)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("sequences", [MIX, ALL_DECODE], ids=["mix", "decode"])
def test_token_selection(backend, sequences, heads):
    pools, table, case = paginate(index_case(heads, **packed(sequences)), 64, holes=0.1)
    check_token_selection(backend, case, key=pools[0], page_table=table, top_k=101)


def test_a_table_far_larger_than_its_keys(kernels):
    """Strays then find their buckets by hashing."""
    case = make_case(**packed(MIX), kv_heads=1, group=16)
    pools, table, case = paginate(case, 128)
    options = case.api_options() | {"page_table": roomy(table, 8192)}
    assert_right(kernels.attend(case.query, *pools, case.indices, **options), case)
    pools, table, case = paginate(index_case(4, **packed(MIX, padding=300)), 128)
    check_selection(kernels, case, pools[0], page_table=roomy(table, 8192), top_k=5)
    check_token_selection(kernels, case, key=pools[0], page_table=roomy(table, 512), top_k=64)


def test_more_short_runs_than_sequences(backend):
    """Queries that see nothing cut a chunk into runs."""
    options = packed([(200, 700), (1, 300)], padding=0)
    options["query_positions"] = np.where(np.arange(201) % 3, np.arange(201) + 90, -1)[None]
    assert_right(*run_on_cache(backend, make_case(**options), 16))
    pools, table, case = paginate(index_case(**options), 16)
    check_selection(backend, case, pools[0], page_table=table, top_k=3)


@pytest.mark.parametrize("budget", [500_000, 2 << 20, 2 << 30])
def test_ragged_dense_decode(backend, budget):
    lengths = [30_000, 0, 1, 64, 5000]
    case = make_case(
        batch=5, queries=2, keys=30_000, kv_heads=1, dense=True, key_value_seq_lengths=lengths
    )
    assert_right(backend.run(case, max_workspace_bytes=budget), case)


@pytest.mark.parametrize("name", PHASES)
@pytest.mark.parametrize(("page_size", "format"), [(1, None), (2, "nvfp4"), (8, "fp8")])
def test_small_pages(backend, name, page_size, format):
    case = phase(name, local_window_size=(600, 0), filler=None if format else np.nan)
    assert_right(*run_on_cache(backend, case, page_size, format, holes=0.3))
    sizes = {key: x for key, x in PHASES[name].items() if key not in ("group", "top_k")}
    pools, table, case = paginate(index_case(is_causal=True, **sizes), page_size, holes=0.9)
    check_selection(backend, case, pools[0], page_table=table, top_k=3)
    check_token_selection(backend, case, key=pools[0], page_table=table, top_k=33)


def test_pieces_whose_pages_are_all_missing(backend):
    assert_right(*run_on_cache(backend, phase("decode", dense=True), 4, holes=0.97))
    assert_right(*run_on_cache(backend, phase("decode"), 4, holes=1))


def test_runs():
    key_start = np.array([[0, 5, 5, 5, 9, 9, 9, 9], [20, 20, 30, 30, 30, 40, 40, 50]])
    visible = np.array([[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 0, 1]])
    decodes, lengths = route({"key_start": key_start, "visible": visible}, longest=2, most=5)
    np.testing.assert_array_equal(lengths, [[1, 0, 0, 0, 2, 0, 0, 0], [2, 0, 1, 0, 1, 0, 0, 0]])
    np.testing.assert_array_equal(decodes, [[1, 0, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 0, 0]])


def lower_step(tokens, rows, budget=2 << 30):
    """Selection, and attention with and without its lists, in a table of long rows."""

    def step(query, index_query, pool, index_pool, table, offsets):
        packing = jsa.Packing.from_offsets(offsets, offsets, num_queries=tokens)
        options = dict(page_table=table, packing=packing, is_causal=True)
        options["config"] = {"max_workspace_bytes": budget}
        lists = on_gpu(jsa.select_blocks, top_k=16, **options)(index_query, index_pool)
        attend = on_gpu(jsa.block_sparse_attention, **options)
        return [attend(query, pool, pool, x) for x in (lists, None)]

    floats = (tokens, 64, 128), (tokens, 4, 128), (999, 128, 4, 128), (999, 128, 1, 128)
    shapes = [jax.ShapeDtypeStruct(x, "bfloat16") for x in floats]
    shapes += [jax.ShapeDtypeStruct(x, "int32") for x in ((rows, 8192), (rows + 1,))]
    return cuda_text(step, *shapes)


def test_empty_table_rows_do_not_send_a_chunk_to_decode():
    used = set(re.findall(r"sm_90a/(\w+)", lower_step(2048, 256)))
    assert {"score_blocks", "score_decode", "attend_tiles", "attend_decode"} <= used


@pytest.mark.parametrize("budget", [300_000, 1_400_000, 50 << 20])
@pytest.mark.parametrize(("tokens", "rows"), [(2, 1), (60, 60), (700, 256)])
def test_the_workspace_stays_within_its_limit(tokens, rows, budget):
    sizes = re.findall(r"tensor<(\d+)x256xui8>", lower_step(tokens, rows, budget))
    assert 0 < 256 * max(map(int, sizes)) <= budget


@pytest.mark.parametrize("pattern", [{}, {"dense": True, "local_window_size": (900, 0)}], ids=str)
@pytest.mark.parametrize("format", [None, "fp8"])
def test_batch_invariant_rows_have_equal_bits(kernels, pattern, format):
    """In prefill, in decode, alone and packed; whatever the workspace and a list's order."""
    sizes = dict(queries=200, keys=3000, group=16, head_dim=128, top_k=8, filler=None)
    case = make_case(is_causal=True, **sizes, **pattern)
    (pools, table, case), rng = paginate(case, 64), np.random.default_rng(0)
    pools = [jsa.quantize(x, format, tensor_scale=0.01) if format else x for x in pools]
    options = {name: x for name, x in case.options.items() if "lengths" not in name}

    def attend(tokens, shape, budget=2 << 30, **extra):
        query = case.query[0, tokens].reshape(*shape, *case.query.shape[2:])
        lists = None if pattern else rng.permuted(case.indices[0, tokens], axis=-1)
        extra |= {"page_table": table.repeat(len(tokens) if extra else shape[0], 0)}
        results = kernels.attend(
            query, *pools, None if pattern else lists.reshape(*shape, 2, 8),
            query_positions=(2800 + tokens).reshape(shape),
            config={"batch_invariant": True, "max_workspace_bytes": budget}, **options | extra,
        )  # fmt: skip
        return [x.reshape(len(tokens), -1) for x in results]

    every, some = np.arange(200), rng.permutation(200)[:32]
    prefill = attend(every, (1, 200))
    packing = jsa.Packing.from_offsets(every[:33], 3000 * every[:33], num_queries=32)
    for tokens, shape, extra in [
        (some, (32, 1), {}),
        (some[:1], (1, 1), {}),
        (every[7:90], (1, 83), {"budget": 20_000}),
        (some, (1, 32), {"packing": packing}),
    ]:
        assert_bit_equal(attend(tokens, shape, **extra), [x[tokens] for x in prefill])
    if not format:
        output, lse = prefill
        assert_right((output.reshape(case.query.shape), lse.reshape(case.query.shape[:3])), case)


@pytest.mark.parametrize("operation", ["blocks", "tokens", "attention"])
def test_the_other_operations_are_batch_invariant(kernels, operation):
    case = make_case(queries=140, keys=5000, kv_heads=1, group=32, head_dim=512, filler=None)
    options = kernels.options(batch_invariant=True)
    lists = np.random.default_rng(0).integers(0, 5000, (1, 140, 1, 1024), "i4")
    query, key = case.query, case.key

    def run(tokens):
        if operation == "attention":
            arrays = query[:, tokens], key, lists[:, tokens]
            return jsa.token_sparse_attention(*arrays, return_residual=True, **options)
        arrays = [query[:, tokens, :4, :128], key[..., :128]]
        if operation == "blocks":
            return jsa.select_blocks(
                *arrays, top_k=9, local_blocks=0, return_scores=True, **options
            )
        weights = query[:, tokens, :4, -1]
        return jsa.select_tokens(*arrays, weights, top_k=99, return_scores=True, **options)

    together = run(slice(None))
    for tokens in (slice(139, 140), slice(5, 45)):
        assert_bit_equal(run(tokens), [x[:, tokens] for x in together])
