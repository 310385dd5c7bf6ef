"""Hopper's token-sparse forward claims its work items from a counter when it has many."""

import jax
import jax.numpy as jnp
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.token_sparse import forward
from support.backends import hopper
from support.lowering import abstract_operands, cuda_text, on_gpu
from support.oracle import assert_bit_equal
from support.poison import poisoned_results
from support.token_caches import Kept, make_cache_case
from support.token_oracle import assert_right_tokens


@pytest.fixture(autouse=True)
def hopper_multiprocessors(monkeypatch):
    monkeypatch.setattr(forward, "multiprocessors", lambda: 132)


def claims(function, *operands):
    return "output_operand_alias<" in cuda_text(function, *operands)


@pytest.mark.parametrize(
    ("sizes", "format", "arch", "expected"),
    [
        ({}, None, "sm_90", True),
        ({"group": 128}, None, "sm_90", True),
        ({}, "fp8_latent", "sm_90", False),
        ({"group": 128}, "fp8_latent", "sm_90", False),
        ({"group": 16}, None, "sm_90", False),
        ({}, None, "sm_100", False),
        ({"queries": 7 * 132}, None, "sm_90", False),
        ({"queries": 8 * 132 + 4, "top_k": 2048}, None, "sm_90", True),  # pieces within lists
        ({"queries": 8 * 132 + 70, "top_k": 2048}, None, "sm_90", False),  # and across them
    ],
)
def test_which_token_calls_claim(sizes, format, arch, expected):
    sizes = {"queries": 4096, "kv_heads": 1, "group": 64, "head_dim": 512} | sizes
    query, key, _, lists = abstract_operands(**sizes)
    attend = on_gpu(jsa.token_sparse_attention, arch)

    def function(query, key, lists):
        return attend(query, jsa.quantize(key, format) if format else key, lists)

    assert claims(function, query, key, lists) == expected


@hopper
@pytest.mark.parametrize(
    ("kept", "heads", "head_dim"),
    [
        (Kept(top_k=20), 24, 512),  # the producer is furthest ahead of the other warps
        (Kept(top_k=640), 17, 576),  # with pieces
        (Kept(None, 16), 72, 576),
    ],
)
def test_claimed_token_lists_are_all_done_in_every_call(backend, kept, heads, head_dim):
    """The calls of a loop share their spans, and each needs a fresh counter behind them."""
    sizes = {"batch": 1, "queries": 8 * 132 + 4, "heads": heads, "head_dim": head_dim}
    case = make_cache_case(kept, layout="positions", lengths=True, **sizes)
    query, key = case.floats

    @jax.jit
    def attend(query):
        return case.attend(query, key, **backend.options())

    assert claims(attend, query)
    with poisoned_results():
        first = attend(query)
        assert_right_tokens(case, first)
        laps = jax.lax.map(lambda x: (attend(x), attend(-x)), jnp.stack([query, -query, query]))
        for call, lap in (0, 0), (1, 1), (0, 2):
            assert_bit_equal([x[lap] for x in laps[call]], first)
