"""Run the SM100 kernels on a Hopper GPU, through the public functions. Needs nvcc and ptxas.

A fault prints a line and traps, which ruins the process's CUDA context: run anything that is
expected to fail in a process of its own. docs/testing.md says what emulation can and cannot show.
"""

import contextlib
import dataclasses
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from jax_sparse_attn import _native
from jax_sparse_attn._cuda.runtime import installed
from jax_sparse_attn._cuda.runtime.program import Program
from jax_sparse_attn._kernels.build import cache_directory
from support import built
from support.emulator.rewrite import ENGINE_THREADS, retarget, rewrite
from support.launches import check_tensor_maps
from support.poison import poisoned_results

TENSOR_CORE = -(1 << 31)  # in Schedule.slow_warps
_CTA_BYTES, _SLOTS = 560 * 1024, 128  # room for a Cta, and the most of them; see state.h
_HERE = Path(__file__).parent
_LAUNCH = Program._add_launch
MODEL = (_HERE / "model.cu").read_text()


class Schedule(NamedTuple):
    """How the model perturbs timing. A kernel without races gives the same result under all."""

    slow_warps: int = 0  # bit w: warp w stalls at each TMA, arrive and tcgen05.ld/st
    stall_us: int = 30
    timeout_ms: int = 60_000  # a CTA that lives longer traps
    drop_line: int = 0  # fault injection: the wait on this PTX line does nothing
    reorder: bool = False  # products run as late, and as far out of order, as PTX allows
    ctas: int = 24  # of a persistent grid: fewer than a GPU's SMs, so that each takes many tiles


def _compile(*command):
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "out")
        subprocess.run([*command, "-arch=sm_90a", "-o", out], check=True)
        return out.read_bytes()


@functools.cache
def _model_ptx(model):
    with tempfile.NamedTemporaryFile("w", suffix=".cu") as source:
        print(model, file=source, flush=True)
        flags = "-std=c++17", "-rdc=true", "-ptx", f"-I{_HERE}"
        return _compile(built.tool("nvcc"), *flags, source.name).decode()


@functools.cache
def assemble(ptx, model=MODEL):
    """Turn SM100 PTX into an sm_90a cubin. Needs no GPU, and keeps its results on disk."""
    sources = [model, *((_HERE / name).read_text() for name in ("state.h", "rewrite.py"))]
    key = hashlib.sha256("".join([ptx, *sources]).encode()).hexdigest()[:32]
    path = cache_directory() / "emulated" / f"{key}.cubin"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            source, cubin = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
            text = rewrite(ptx, _model_ptx(model)) if "tcgen05" in ptx else retarget(ptx)
            source.write_text(text)
            cubin.write_bytes(_compile(built.tool("ptxas"), source))
            cubin.replace(path)
    return path.read_bytes()


def launch_stand_in(program, kernel, ctas, values, ptx, schedule, model=MODEL):
    """Launch a Hopper build of a kernel's `ptx`. With tcgen05 it takes the model's parameters."""
    cubin, variant = assemble(ptx, model), kernel.variant
    manifest = kernel.manifest | {"sha256": hashlib.sha256(cubin).hexdigest()}
    if "tcgen05" in ptx:
        added = {"state": "address", "ctas": "int"} | dict.fromkeys(Schedule._fields[:-1], "int")
        kinds = variant.parameters | added
        fields = [(name, Annotated[Any, kind]) for name, kind in kinds.items()]
        variant = dataclasses.replace(variant, signature=NamedTuple("Emulated", fields))
        manifest["threads"] += ENGINE_THREADS
        ctas = min(ctas, schedule.ctas) if manifest["ctas_per_sm"] else ctas
        slots = min(ctas, _SLOTS)
        shape = jax.ShapeDtypeStruct((slots, _CTA_BYTES), jnp.uint8)
        state = program.add_result(f"state{slots}", shape)
        values = values | schedule._asdict() | {"state": state, "ctas": slots}
    kernel = installed.Kernel(dataclasses.replace(variant, arch="sm_90a"), manifest, _HERE)
    installed.register_cubin(_native, kernel, cubin)
    _LAUNCH(program, kernel, ctas, values)


@contextlib.contextmanager
def emulate(schedule, edit=lambda variant, ptx: ptx):
    """Within this block, calls for any `Config.arch` run on Hopper, after `edit`."""

    def launch_emulated(program, kernel, ctas, values):
        check_tensor_maps(program, kernel, values)
        if (variant := kernel.variant).arch == "sm_90a":
            _LAUNCH(program, kernel, ctas, values)
        else:
            ptx = edit(variant, built.ptx(variant))
            launch_stand_in(program, kernel, ctas, values, ptx, schedule)

    with mock.patch.object(Program, "_add_launch", launch_emulated), poisoned_results():
        yield
