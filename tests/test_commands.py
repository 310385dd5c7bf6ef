"""The self-check, the kernel listing, the benchmark, and the code in the manual."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_sparse_attn import _self_check
from jax_sparse_attn.__main__ import main
from jax_sparse_attn._kernels.catalog import matching
from jax_sparse_attn._report import run_isolated

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def benchmark(*arguments, cwd):
    return python(ROOT / "benchmarks/block_sparse.py", "tiny", "--rounds", 1, *arguments, cwd=cwd)


def test_importing_needs_only_jax(tmp_path):
    code = "import sys, jax_sparse_attn.__main__; print({'cutlass', 'torch'} & set(sys.modules))"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "set()"


def test_self_check(tmp_path):
    result = python("-m", "jax_sparse_attn", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    parts = "device: ", "kernels chosen: ", "attention: ok", "combine: ok", "sparse: ", "dense "
    assert re.search(".*".join([*parts, " ms", "passed"]), result.stdout, re.S)


@pytest.mark.parametrize("error", [0.5, np.nan])
def test_self_check_fails_on_wrong_results(monkeypatch, capsys, error):
    attend = _self_check.block_sparse_attention
    monkeypatch.setattr(
        _self_check, "block_sparse_attention", lambda *a, **k: attend(*a, **k) + error
    )
    assert not _self_check.check_and_time(
        _self_check.make_operands(256, 2, 1, 4), implementation="reference"
    )
    assert "attention: FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "ending"),
    [("time.sleep(60)", "still running after 3 s"), ("os.abort()", "exit status -6")],
)
def test_a_check_that_hangs_or_crashes_is_reported(code, ending):
    command = [sys.executable, "-c", f"import os, time; print('so far'); {code}"]
    assert run_isolated(command, 3) == (False, f"so far\nFAILED: {ending}\n")


def test_listing(capsys):
    assert main(["kernels", "attend.*h64", "--csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["kernel"] for row in rows] == [variant.name for variant in matching("attend.*h64")]
    assert all(int(row["registers"]) > 0 and int(row["shared_bytes"]) > 0 for row in rows)
    assert main(["kernels"]) == 0
    assert len({len(line) for line in capsys.readouterr().out.splitlines()}) == 1


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular"), ("xyz", "no kernel's")])
def test_listing_refuses_a_bad_filter(capsys, pattern, message):
    with pytest.raises(SystemExit):
        main(["kernels", pattern])
    assert message in capsys.readouterr().err


def test_benchmark_on_stored_lists(tmp_path):
    np.save(tmp_path / "lists.npy", np.broadcast_to([0, 0, -1], (2, 200, 1, 3)))
    arguments = "--pattern", "lists.npy", "--heads", 2, "--peers", "dense", "reference"
    result = benchmark(*arguments, "--json", "out.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    [case] = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["flops"] == 4 * 64 * 2 * 2 * (64 * 65 // 2 + 136 * 64)
    assert set(case["seconds"]) == {"ours", "dense", "reference"}
    assert "TFLOP/s" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--pattern", "lost.npy"], "lost.npy is not one of"), (["--kv-heads", 3], "must divide")],
)
def test_benchmark_refuses_bad_input(tmp_path, arguments, message):
    result = benchmark(*arguments, cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/training.md", "docs/serving.md"]
)
def test_the_manual_runs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    devices = "import jax; jax.config.update('jax_num_cpu_devices', 2)"
    result = python("-W", "error", "-c", "\n".join([devices, *blocks]), cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("script", "cases"),
    [
        ("block_sparse", ["tiny", "--backward", "fast", "--peers"]),
        ("indexer", ["tiny", "tiny-select", "tiny-layer"]),
        ("decode", ["tiny", "tiny-prefill"]),
        ("token_sparse", ["tiny"]),
        ("sweep", ["tiny"]),
    ],
)
def test_every_benchmark_checks_and_times(tmp_path, script, cases):
    result = python(
        ROOT / f"benchmarks/{script}.py", "--rounds", 1, "--json", "out", *cases, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    records = json.loads((tmp_path / "out").read_text())["cases"]
    assert [r["case"] for r in records if r["seconds"]["ours"] > 0] == [
        c for c in cases if "tiny" in c
    ]


@pytest.mark.parametrize("script", ["block_sparse", "decode"])
def test_a_run_for_a_profiler_times_nothing(tmp_path, script):
    result = python(ROOT / f"benchmarks/{script}.py", "--once", "tiny", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert " ms" not in result.stdout


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="on a GPU it runs every benchmark")
def test_the_notebook_runs(tmp_path):
    notebook, executed = ROOT / "benchmarks/benchmarks.ipynb", tmp_path / "executed.ipynb"
    code = "from nbclient.cli import main; main()"
    result = python("-c", code, notebook, "--output", executed, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (
        executed.read_text().count('"image/png"') == notebook.read_text().count('"image/png"') == 7
    )
