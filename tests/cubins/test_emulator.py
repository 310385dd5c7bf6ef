"""The emulator translates every SM100 kernel, ignores timing, and catches planted faults."""

import dataclasses
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.runtime.installed import KERNELS
from jax_sparse_attn._kernels.catalog import CATALOG, matching
from jax_sparse_attn._kernels.variant import PORTABLE, SM100
from support import built, emulator, token_oracle
from support.backends import EMULATED, Backend
from support.cases import LAYOUTS, make_case
from support.emulator import Schedule
from support.emulator.planted import FAULTS
from support.emulator.rewrite import Unsupported, rewrite
from support.gradient_oracle import assert_right_gradients, check_gradients, make_cotangents
from support.loss_oracle import check_loss, index_arrays
from support.oracle import assert_bit_equal, assert_right
from support.paging import quantized, run_on_cache
from support.select_oracle import check_selection, index_case
from support.token_caches import Kept, make_cache_case

TCGEN05 = [variant for variant in CATALOG if variant.source_family == SM100]


@pytest.mark.parametrize("variant", TCGEN05, ids=lambda variant: variant.name)
def test_every_instruction_is_modelled(variant):
    assert "tcgen05" not in rewrite(built.ptx(variant), "")


def test_what_is_not_modelled_is_refused():
    with pytest.raises(Unsupported, match="cta_group::2"):
        rewrite(built.ptx(TCGEN05[0]).replace("mma.cta_group::1", "mma.cta_group::2"), "")


@pytest.mark.skipif(not (built.tool("nvcc") and built.tool("ptxas")), reason="needs nvcc and ptxas")
def test_translations_assemble():
    small = [v for v in CATALOG if v.arch in SM100.archs and v.head_dim is None]
    for variant in (TCGEN05[0], *small):
        assert emulator.assemble(built.ptx(variant)).startswith(b"\x7fELF")


def assert_schedules_agree(run):
    """Return the results, which are the same under every schedule."""
    results = []
    for backend in EMULATED:
        with backend.activate():
            results.append(jax.block_until_ready(run(backend)))
    for other in results[1:]:
        assert_bit_equal(other, results[0])
    return results[0]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_schedules_give_the_same_bits(layout):
    case = make_case(**{"group": 16, "head_dim": 128} | LAYOUTS[layout])
    assert_right(assert_schedules_agree(lambda backend: backend.run(case)), case)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_schedules_agree_on_quantized_caches(format):
    case = make_case(queries=200, group=16, head_dim=128, keys=2000, is_causal=True)
    assert_schedules_agree(lambda backend: run_on_cache(backend, case, 32, format)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_schedules_agree_on_deterministic_gradients(size):
    """Each CTA takes several work items, of several gathered tiles."""
    case = make_case(queries=700, group=16, head_dim=size, block_size=size, is_causal=True)
    cotangents = make_cotangents(case)
    gradients = assert_schedules_agree(
        lambda backend: backend.gradients(case, cotangents, deterministic_backward=True)
    )
    assert_right_gradients(gradients, case, cotangents)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "e4m3"])
def test_schedules_agree_on_selection(format):
    """One split, so that the stages of keys are used more than once."""
    case = index_case(queries=90, keys=2500, head_dim=128, is_causal=True)
    key, config = quantized(case.key, format)[0], {"max_workspace_bytes": 60_000}
    for backend in EMULATED:
        with backend.activate():
            check_selection(backend, case, key, top_k=8, config=config)


@pytest.mark.gpu
def test_schedules_agree_on_the_loss():
    """Its gradients are added in any order, so they are only checked."""
    case = make_case(queries=600, keys=2500, group=5, head_dim=128, is_causal=True)
    operands = *case.arrays[:2], *index_arrays(case), case.indices

    def run(backend):
        check_loss(backend, case)
        return [jsa.indexer_loss(*operands, is_causal=True, **backend.options())]

    assert_schedules_agree(run)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [512, 576])
def test_schedules_agree_on_token_attention(head_dim):
    sizes = dict(queries=40, heads=100, head_dim=head_dim, top_k=300, lengths=True)
    case = token_oracle.make_token_case(**sizes)
    cotangents = token_oracle.make_cotangents(case)

    def run(backend):
        attend = functools.partial(case.attend, **backend.options())
        results, pull_back = jax.vjp(attend, *case.floats)
        gradients = pull_back((*cotangents, cotangents[1]))
        token_oracle.assert_right_tokens(case, results, gradients)
        return *results, gradients[0]

    assert_schedules_agree(run)


@pytest.mark.gpu
def test_schedules_agree_on_quantized_token_caches():
    caches = Kept("fp8_latent", 16, 300), Kept("nvfp4", 2, 100)
    case = make_cache_case(*caches, "packed", queries=40, heads=100, lengths=True)
    results = assert_schedules_agree(lambda x: case.attend(*case.floats, **x.options()))
    token_oracle.assert_right_tokens(case, results)


@pytest.mark.parametrize("variant", matching("sm_103a"), ids=lambda variant: variant.name)
def test_a_b300_runs_the_ptx_that_is_emulated(variant):
    def code(variant):
        symbol = KERNELS[variant].manifest["symbol"]
        return re.sub(r"\.target .*", "", built.ptx(variant).replace(symbol, ""))

    assert code(variant) == code(dataclasses.replace(variant, arch="sm_100f"))


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "none"])
def test_planted_faults_change_the_ptx(name):
    ptx = built.ptx(*matching("100f/attend_tiles.sm100.bfloat16.h64.b128"))
    assert FAULTS[name][0](ptx) != ptx


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught(name):
    EMULATED[0].activate()  # skips if it must
    child = subprocess.run(
        [sys.executable, "-m", "support.emulator.planted", name],
        cwd=built.ROOT / "tests",
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )
    assert re.search(FAULTS[name][2], child.stdout), child.stdout[-3000:]
    assert (child.returncode == 0) == (FAULTS[name][2] == "right")


@pytest.mark.gpu
def test_the_code_that_only_sm_80_runs():
    """It has no fp8 conversion and no vector additions, so its PTX has other ways to do both."""
    backend = Backend("sm_80", PORTABLE, Schedule(), arch="sm_80")
    with backend.activate():
        check_gradients(backend, make_case())
        for queries, format, dtype in ((1, "fp8", "bfloat16"), (20, "nvfp4", "float16")):
            case = make_case(queries=queries, head_dim=128, dtype=jnp.dtype(dtype))
            assert_right(*run_on_cache(backend, case, format=format))
        token_oracle.check_tokens(backend, token_oracle.make_token_case(heads=20, top_k=300))
        for format in ("fp8_rows", "fp8_latent", "mxfp8", "nvfp4"):
            case = make_cache_case(Kept(format, 16, 300), layout="causal", heads=20)
            token_oracle.assert_right_tokens(case, case.attend(*case.floats, **backend.options()))
