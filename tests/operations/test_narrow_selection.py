"""Both selectors with index queries and keys of 8 or 4 bits, on values whose scores are exact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support.cases import LAYOUTS
from support.lowering import abstract_operands, cuda_text, on_gpu
from support.paging import PHASES, paginate
from support.select_oracle import check_selection, index_case
from support.token_select_oracle import check_token_selection, stored

both_selectors = pytest.mark.parametrize("tokens", [False, True], ids=["blocks", "tokens"])


def check(backend, tokens, case, formats, signs=(1, 1), page_size=None, top_k=3, **options):
    """A pool's rows are the flat ones, gathered. Those that no sequence has are NaN."""
    (query, exact_query), (key, exact_key) = map(stored, case.arrays[:2], formats, (1, 2))
    query, key = (
        x if sign == 1 else dataclasses.replace(x, tensor_scale=x.tensor_scale * sign)
        for x, sign in zip((query, key), signs, strict=True)
    )
    case = case.replace(query=exact_query * signs[0], key=exact_key * signs[1])
    if page_size:
        numbers = np.arange(case.key[..., 0].size, dtype="f8").reshape(*case.key.shape[:3], 1)
        pools, options["page_table"], paged = paginate(
            case.replace(key=numbers, value=numbers), page_size, holes=0.1
        )
        rows = np.int32(np.nan_to_num(pools[0, ..., 0], nan=-1))
        key, case = jax.tree.map(lambda x: _gathered(x, rows), key), paged.replace(key=case.key)
    if tokens:
        check_token_selection(backend, case, query=query, key=key, top_k=20 * top_k, **options)
    else:
        check_selection(backend, case, query=query, key=key, top_k=top_k, **options)


def _gathered(leaf, rows):
    if not np.ndim(leaf):
        return leaf
    flat = np.asarray(leaf).reshape(-1, leaf.shape[-1])
    filler = np.full_like(flat[:1], 0xFF if flat.dtype == np.uint8 else np.nan)
    return jnp.asarray(np.concatenate([flat, filler])[rows])


@both_selectors
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("name", "page_size"), [("prefill", None), ("chunk", 16), ("decode", 1), ("mix", 128)]
)
def test_phases(backend, tokens, format, name, page_size):
    case = index_case(head_dim=128, is_causal=True, **PHASES[name])
    check(backend, tokens, case, (format, format), page_size=page_size)


@both_selectors
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("signs", [(-1, 1), (1, -4), (-1, -1), (0, 1), (1, 0)])
def test_tensor_scales_of_any_sign(backend, tokens, format, signs):
    case = index_case(head_dim=128, is_causal=True, **PHASES["mix"])
    check(backend, tokens, case, (format, format), signs, page_size=64)


@both_selectors
@pytest.mark.parametrize("queries", [2, 50])
@pytest.mark.parametrize(
    ("formats", "dtype"),
    [
        ((None, "nvfp4"), "bfloat16"),
        ((None, "nvfp4"), "float16"),
        (("nvfp4", None), "float16"),
        (("e4m3", "nvfp4"), "bfloat16"),
        (("fp8_rows", "e4m3"), "bfloat16"),
        (("mxfp8", "fp8"), "bfloat16"),
    ],
    ids=str,
)
def test_mixed_formats(backend, tokens, queries, formats, dtype):
    check(
        backend, tokens, index_case(head_dim=128, queries=queries, dtype=jnp.dtype(dtype)), formats
    )


@both_selectors
@pytest.mark.parametrize(("format", "head_dim"), [("e4m3", 64), ("e4m3", 128), ("nvfp4", 128)])
def test_many_tiles_and_steps_with_nan(backend, tokens, format, head_dim):
    """More steps than any pipeline has stages."""
    case = index_case(5, head_dim=head_dim, queries=130, keys=3000, block_size=64, is_causal=True)
    case.key[0, 64:128] = case.key[0, ::7] = case.query[0, 3, 1] = np.nan
    check(backend, tokens, case, (format, format), top_k=35)


def test_blocks_whose_scores_are_all_negative(backend):
    case = index_case(head_dim=128, **LAYOUTS["packed causal"])
    case = case.replace(query=abs(case.query), key=-abs(case.key))
    check(backend, False, case, ("e4m3", "e4m3"))
    check(backend, False, case, (None, None))


def test_with_little_workspace(backend):
    case = index_case(head_dim=128)
    check(backend, False, case, ("fp8", "fp8"), (1, -1), config={"max_workspace_bytes": 12_000})


@both_selectors
@pytest.mark.parametrize(
    ("arch", "format", "variant"),
    [
        ("sm_90", "fp8", "sm90.float8_e4m3fn.h128.fp8"),
        ("sm_90", "nvfp4", "sm90.float16.h128.nvfp4"),
        ("sm_100", "fp8", "sm100.float8_e4m3fn.h128.fp8"),
        ("sm_100", "nvfp4", "sm100.float4_e2m1fn.h128.nvfp4"),
        ("sm_80", "fp8", "portable.float16.h128.fp8"),
    ],
)
def test_the_narrowest_products_are_used(tokens, arch, format, variant):
    select = on_gpu(jsa.select_tokens if tokens else jsa.select_blocks, arch, top_k=4)

    def call(query, key):
        weights = [query[..., 0]] * tokens
        return select(jsa.quantize(query, format), jsa.quantize(key, format), *weights)

    assert variant in cuda_text(call, *abstract_operands(kv_heads=1)[:2])
