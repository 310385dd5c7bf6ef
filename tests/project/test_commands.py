"""The self-check, the kernel listing, the benchmark, and the code in the manual."""

import csv
import functools
import json
import re
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn.__main__ import main
from jax_sparse_attn._cuda.runtime.target import local_arch
from jax_sparse_attn._diagnostics import self_check
from jax_sparse_attn._diagnostics.calls import CALLS, Job
from jax_sparse_attn._diagnostics.report import run_checks
from jax_sparse_attn._kernels.catalog import CATALOG, matching
from support.built import ROOT
from support.lowering import cuda_text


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
    parts = "device: ", "kernels chosen: ", "attention: ok", "sparse: ", "dense ", "passed"
    assert re.search(".*".join(parts), result.stdout, re.S)
    for number, name in enumerate(CALLS, 1):
        assert re.search(rf"\[{number}/{len(CALLS)}\] {name}: ok; .* ms", result.stdout)


def test_the_self_check_reaches_every_kernel():
    job, config = Job(16384, 32, 1, 16), {"arch": "sm_90", "max_workspace_bytes": 1 << 30}
    text = ""
    for call in (make_call(job) for make_call in CALLS.values()):
        settings = jsa.Config(deterministic_backward=call.deterministic, **config)
        step = functools.partial(self_check._results, call, implementation="cuda", config=settings)
        text += cuda_text(step, call.per_query | call.shared, np.ones((1, 1), "f4"))
    assert set(re.findall(r"sm_90a/(\w+)", text)) == {variant.kernel for variant in CATALOG}


@pytest.mark.parametrize("error", [0.5, np.nan])
@pytest.mark.parametrize("name", ["attention", "backward", "selection"])
def test_self_check_fails_on_wrong_results(capsys, name, error):
    """The backward pass gets a right result with wrong gradients."""
    call = CALLS[name](Job(512, 2, 1, 4))

    def spoiled(config=None, **arguments):
        if config is None:
            return call.function(**arguments)
        if name == "backward":
            value = arguments["value"]
            arguments["value"] = value + spoil_gradient(value, error)
        result = call.function(**arguments)
        return result + {"attention": error, "backward": 0, "selection": 1}[name]

    assert not self_check.check(name, call._replace(function=spoiled), None)
    assert f"{name}: FAILED" in capsys.readouterr().out


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def spoil_gradient(x, factor):
    return 0 * x


spoil_gradient.defjvp(lambda factor, x, dx: (0 * x[0], factor * dx[0]))
CHILD = """
import os, sys, time
for name in sys.argv[1:]:
    print("before", name)
    {"hang": lambda: time.sleep(60), "crash": os.abort, "quit": sys.exit}.get(name, int)()
    print(f"{name}:", "FAILED" if name == "wrong" else "ok")
"""


def test_the_checks_go_on_after_one_hangs_or_crashes(capsys):
    names = ["first", "hang", "wrong", "crash", "quit", "last"]
    assert run_checks([sys.executable, "-uc", CHILD], names, 15) == names[1:-1]
    printed = capsys.readouterr().out
    assert re.findall(r"\[\d/6\] (.*)", printed) == [
        *("first: ok", "hang: FAILED; still running after 3 s", "wrong: FAILED"),
        *("crash: FAILED; exit status -6", "quit: FAILED; no result", "last: ok"),
    ]
    assert "before crash" in printed


def test_a_family_ends_within_its_time(capsys):
    start = time.monotonic()
    assert len(run_checks([sys.executable, "-uc", CHILD], ["hang"] * 20, 2)) == 20
    assert time.monotonic() - start < 10
    assert "not run within 2 s, so raise --timeout" in capsys.readouterr().out


FIRST_ARRAY = """
import ctypes
from jax_sparse_attn._diagnostics.calls import Job
key, driver = Job(16384, 4, 4, 16).key, ctypes.CDLL("libcuda.so.1")
for shift in (0, -1):
    address, kind = ctypes.c_uint64(key.unsafe_buffer_pointer() + shift), ctypes.c_uint()
    print(driver.cuPointerGetAttribute(ctypes.byref(kind), 2, address) == 0 and kind.value == 2)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not local_arch(), reason="needs a GPU")
def test_nothing_is_mapped_before_the_self_checks_keys(tmp_path):
    """Attribute 2 is the memory's type, and type 2 is the device's."""
    assert python("-c", FIRST_ARRAY, cwd=tmp_path).stdout.split() == ["True", "False"]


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
    "page",
    [
        "README.md",
        *(
            f"docs/{x}.md"
            for x in ("api", "patterns", "deepseek", "training", "sharding", "serving")
        ),
    ],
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
        ("indexer", ["tiny", "tiny-select", "tiny-layer", "tiny-training"]),
        ("decode", ["tiny", "tiny-prefill"]),
        ("token_sparse", ["tiny", "tiny-paged"]),
        ("token_indexer", ["tiny", "tiny-decode", "tiny-hostile", "tiny-loss", "tiny-layer"]),
        *((script, ["tiny"]) for script in ("sweep", "steps", "dense", "long_keys")),
    ],
)
def test_every_benchmark_checks_and_times(tmp_path, monkeypatch, script, cases):
    if script == "indexer":  # with the flags of conftest.py, compiling its loss takes 15 GB
        monkeypatch.delenv("XLA_FLAGS", raising=False)
    result = python(
        ROOT / f"benchmarks/{script}.py", "--rounds", 1, "--json", "out", *cases, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    records = json.loads((tmp_path / "out").read_text())["cases"]
    assert [r["case"] for r in records if r["seconds"]["ours"] > 0] == [
        c for c in cases if "tiny" in c
    ]


def test_the_sweep_of_batches(tmp_path):
    arguments = 2, "--batches", 2, "--rounds", 1
    result = python(ROOT / "benchmarks/token_batches.py", *arguments, cwd=tmp_path)
    assert re.search(r"2 heads, us: 1: .*, 2: .*\n  sequence 2 costs", result.stdout), result.stderr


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
        executed.read_text().count('"image/png"') == notebook.read_text().count('"image/png"') == 11
    )
