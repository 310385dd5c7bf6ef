"""The emulator translates every SM100 kernel, ignores timing, and catches planted faults."""

import os
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

from jax_sparse_attn._kernels.catalog import CATALOG
from jax_sparse_attn._kernels.variant import PORTABLE, SM100
from support import built, emulator
from support.backends import EMULATED, Backend
from support.cases import LAYOUTS, make_case
from support.emulator import Schedule
from support.emulator.planted import FAULTS
from support.emulator.rewrite import Unsupported, rewrite
from support.gradient_oracle import check_gradients
from support.oracle import assert_bit_equal, assert_right
from support.paging import run_on_cache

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


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_schedules_give_the_same_bits(layout):
    case, results = make_case(**{"group": 16, "head_dim": 128} | LAYOUTS[layout]), []
    for backend in EMULATED:
        with backend.activate():
            results.append(backend.run(case))
    assert_right(results[0], case)
    for other in results[1:]:
        assert_bit_equal(other, results[0])


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "none"])
def test_planted_faults_change_the_ptx(name):
    ptx = built.ptx(TCGEN05[0])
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
