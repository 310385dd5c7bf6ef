"""The built cubins, the build's cache keys, and what happens to a damaged installation."""

import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from jax_sparse_attn._cuda.runtime import installed
from jax_sparse_attn._kernels import build
from jax_sparse_attn._kernels.catalog import CATALOG, FP4, FP8, OLDEST_DRIVERS, matching
from jax_sparse_attn._kernels.variant import PORTABLE, SM90, SM100
from support import built
from support.lowering import attention_text

# For each kernel with matrix products: how many its sm90 variants commit.
PRODUCTS = {
    **{"attend_tiles": 2, "attend_strays": 3, "attend_backward": 10, "attend_tokens": 8},
    **{"score_blocks": 2, "index_loss": 2, "token_slopes": 2, "token_queries": 2, "token_keys": 1},
    **{"score_tokens": 4, "token_teacher": 1},
}
WITH_TMA = ("attend_tiles", "attend_strays", "attend_backward", "score_blocks")
TENSOR_CORES = {"sm100": ("UTC{}MMA", "LDTM"), "sm90": ("{}GMMA",), "portable": ("HMMA",)}
ATTENTION = [variant for variant in CATALOG if variant.source_family]


def test_every_variant_is_installed_and_none_spills():
    assert installed.PROBLEMS == {}
    assert len({variant.name for variant in CATALOG}) == len(installed.KERNELS) == len(CATALOG)
    assert [v.name for v, k in installed.KERNELS.items() if k.manifest["spill_bytes"]] == []


def _marks(variant):
    """Disassembling takes a second. Of the portable kernels, the quick level reads a share."""
    sampled = variant.arch == "sm_80" or variant.cache == "nvfp4"
    quick = variant.family != PORTABLE or (sampled and variant.dtype == "bfloat16")
    return [] if quick else [pytest.mark.full]


def test_shared_memory_fits_every_gpu_of_its_target():
    for variant, kernel in installed.KERNELS.items():
        limit = 227 if variant.arch in (*SM90.archs, *SM100.archs, "sm_103a") else 99
        assert kernel.manifest["shared_bytes"] <= limit * 1024, variant.name


@pytest.mark.parametrize(
    "variant", [pytest.param(v, id=v.name, marks=_marks(v)) for v in ATTENTION]
)
def test_attention_uses_its_tensor_cores(variant):
    sass, family = built.sass(variant), variant.family.name
    width = {FP8: "Q", FP4: "O"}.get(variant.dtype, "H")
    assert [name for name in TENSOR_CORES[family] if name.format(width) not in sass] == []
    assert (
        family == "portable"
        or not re.search(r"\bHMMA", sass)
        or variant.module.endswith("loss_sm90")
    )
    assert ("UTMALDG" in sass) == (variant.family.has_tma and variant.kernel in WITH_TMA)
    assert not re.search(r"(?<!i)desc\[UR\d*[13579]\]", sass)  # an illegal instruction
    if variant.cache == "nvfp4" and variant.kernel.startswith("attend"):
        # Whole lines would hold the next head too, and double the reads.
        assert "BYPASS.LTC128B" not in sass or variant.kernel == "attend_strays"  # its queries
    # Short of registers, ptxas silently waits after every wgmma instead of once for each product.
    halved = variant.dtype == FP8 and variant.kernel.startswith("attend")  # P @ V
    unpaired = variant.kernel == "attend_tokens" and variant.cache is not None  # takes one Q @ KV.T
    joined = variant.kernel == "attend_tokens" and variant.head_dim == 512  # so do two chunks
    fewer = 4 * (unpaired or joined)
    products = PRODUCTS[variant.kernel] + halved - fewer if family == "sm90" else 0
    assert len(re.findall(r"GMMA.*gsb0", sass)) == products


@pytest.mark.parametrize(
    "variant",
    matching("sm_90a/(?!plan_rounds|plan_splits|attend_backward|index_loss)"),
    ids=lambda v: v.name,
)
def test_the_grid_is_not_compiled_in(variant):
    """A kernel that never asks which block it is has had its grid folded away."""
    assert "%ctaid.x" in built.ptx(variant)


def test_filters():
    assert matching("") == list(CATALOG)
    assert matching("none") == matching("for:sm_75") == []
    assert {variant.kernel for variant in matching("combine.*float16")} == {"combine"}
    assert {variant.arch for variant in matching("for:sm_90")} == {"sm_90a"}
    assert {variant.arch for variant in matching("for:sm_103")} == {"sm_100f", "sm_103a"}
    assert {variant.arch for variant in matching("for:sm_100")} == {"sm_100f"}


def test_only_kernels_that_import_a_changed_file_are_recompiled(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(build.__file__).parent, tmp_path / "kernels")
    monkeypatch.setattr(build, "_HERE", sources)
    monkeypatch.setattr(build.importlib.metadata, "version", lambda _: "4.9.0")

    some = set({variant.module: variant for variant in CATALOG}.values())  # one for each file
    assert len({kernel.manifest["cache_key"] for kernel in installed.KERNELS.values()}) == len(
        CATALOG
    )

    def changed_by(name, edit=lambda text: text + "CHANGED = 1\n"):
        before = {variant: build.cache_key(variant) for variant in some}
        (sources / name).write_text(edit((sources / name).read_text()))
        return {v for v, key in before.items() if build.cache_key(v) != key}

    assert changed_by("hardware/wgmma.py") == {v for v in some if v.source_family == SM90}
    assert changed_by("prefill/plan_rounds.py") == some & set(matching("plan_rounds"))
    assert changed_by("hardware/ptx.py") == some
    assert changed_by("params.py") == some
    assert changed_by("catalog.py") == set()
    assert changed_by("params.py", lambda text: text + "\n# a comment\n") == set()
    assert changed_by("params.py", lambda text: text.replace('"""Each', '"""Every')) == set()
    assert changed_by("params.py", lambda text: text.replace('"long"', '"wide"')) == some


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda cubin: cubin.unlink(), "missing or damaged .* reinstall"),
        (lambda cubin: cubin.write_bytes(cubin.read_bytes()[:-1]), "missing or damaged"),
        (lambda cubin: (cubin.parents[1] / "manifest.json").write_text("{}"), "left out"),
        (
            lambda cubin: (cubin.parents[1] / "manifest.json").write_text("{"),
            "no readable manifest",
        ),
    ],
)
def test_a_damaged_installation_is_named(tmp_path, monkeypatch, damage, message):
    [variant] = matching("sm_90a/plan_rounds")
    copy = shutil.copytree(installed.KERNELS[variant].path.parents[1], tmp_path / "cubins")
    damage(copy / f"{variant.name}.cubin")
    kernels, problems = installed.register(mock.Mock(), copy)
    monkeypatch.setattr(installed, "KERNELS", kernels)
    monkeypatch.setattr(installed, "PROBLEMS", problems)
    with pytest.raises(ValueError, match=message):
        attention_text()


@pytest.mark.parametrize("variant", matching("plan_rounds"), ids=lambda variant: variant.arch)
def test_the_manual_names_the_oldest_driver_for_each_target(variant):
    """Those hold only for cubins from a CUDA 12 assembler, whichever the DSL has chosen."""
    command = built.tool("cuobjdump"), "-elf", installed.KERNELS[variant].path
    assert re.search(r"toolkit=12\.?9\b", subprocess.check_output(command, text=True))
    manual = (built.ROOT / "docs/kernels.md").read_text()
    assert re.search(rf"`{variant.arch}`.*\| {OLDEST_DRIVERS[variant.arch][1]} ", manual)


def test_only_a_whole_build_of_the_same_sources_is_copied(tmp_path, monkeypatch):
    whole, output = installed.KERNELS[CATALOG[0]].path.parents[1], tmp_path / "output"
    with pytest.raises(ValueError, match="is not the output of a build"):
        build.copy_built(CATALOG, tmp_path, output)
    build.copy_built(CATALOG, whole, output)
    assert (output / "manifest.json").read_text() == (whole / "manifest.json").read_text()

    (output / f"{CATALOG[7].name}.cubin").unlink()
    with pytest.raises(ValueError, match=f"lacks {CATALOG[7].name};"):
        build.copy_built(CATALOG, output, tmp_path / "other")
    sources = shutil.copytree(Path(build.__file__).parent, tmp_path / "kernels")
    (sources / "params.py").write_text("")
    monkeypatch.setattr(build, "_HERE", sources)
    with pytest.raises(ValueError, match="built from other sources"):
        build.copy_built(CATALOG, whole, tmp_path / "other")
