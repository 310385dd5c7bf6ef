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

import built
from jax_sparse_attn import _native
from jax_sparse_attn._cuda import installed
from jax_sparse_attn._cuda.program import Program
from jax_sparse_attn._kernels.build import cache_directory
from jax_sparse_attn._kernels.signatures import parameter_kinds
from poison import poisoned_results

from .rewrite import ENGINE_THREADS, retarget, rewrite

TENSOR_CORE = -(1 << 31)  # in Schedule.slow_warps
_CTA_BYTES = 528 * 1024  # room for a Cta, see state.h
_HERE = Path(__file__).parent


class Schedule(NamedTuple):
    """How the model perturbs timing. A kernel without races gives the same result under all."""

    slow_warps: int = 0  # bit w: warp w stalls before each TMA, arrive and tcgen05.ld/st
    stall_us: int = 30
    timeout_ms: int = 60_000  # a block that lives longer traps
    drop_line: int = 0  # fault injection: the wait on this PTX line does nothing
    blocks: int = 24  # fewer than a GPU's SMs, so that each block takes many tiles


def _compile(*command):
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "out")
        subprocess.run([*command, "-arch=sm_90a", "-o", out], check=True)
        return out.read_bytes()


@functools.cache
def _model_ptx():
    return _compile(
        built.tool("nvcc"), "-std=c++17", "-rdc=true", "-ptx", _HERE / "model.cu"
    ).decode()


def assemble(ptx):
    """Turn sm_100f PTX into an sm_90a cubin. Needs no GPU, and keeps its results on disk."""
    sources = [(_HERE / name).read_text() for name in ("model.cu", "state.h", "rewrite.py")]
    key = hashlib.sha256("".join([ptx, *sources]).encode()).hexdigest()[:32]
    path = cache_directory() / "emulated" / f"{key}.cubin"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            source, cubin = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
            source.write_text(rewrite(ptx, _model_ptx()) if "tcgen05" in ptx else retarget(ptx))
            cubin.write_bytes(_compile(built.tool("ptxas"), source))
            cubin.replace(path)
    return path.read_bytes()


@functools.cache
def _stand_in(variant, ptx):
    """Register a Hopper build of `ptx`. One with tcgen05 takes the model's parameters as well."""
    cubin, manifest = assemble(ptx), dict(installed.KERNELS[variant].manifest)
    manifest["sha256"] = hashlib.sha256(cubin).hexdigest()
    if "tcgen05" in ptx:
        added = {"state": "address", "blocks": "int"} | dict.fromkeys(Schedule._fields[:4], "int")
        kinds = parameter_kinds(variant.signature) | added
        fields = [(name, Annotated[Any, kind]) for name, kind in kinds.items()]
        variant = dataclasses.replace(variant, signature=NamedTuple("Emulated", fields))
        manifest["threads"] += ENGINE_THREADS
    kernel = installed.Kernel(variant, manifest, _HERE)
    installed.register_cubin(_native, kernel, cubin)
    return kernel


@contextlib.contextmanager
def emulate(schedule, edit=lambda variant, ptx: ptx):
    """Within this block, calls for any `Config.arch` run on Hopper, after `edit`."""
    launch = Program.launch

    def launch_emulated(program, kernel, blocks, values):
        if (variant := kernel.variant).arch != "sm_90a":
            ptx = edit(variant, built.ptx(variant))
            kernel = _stand_in(variant, ptx)
            if "tcgen05" in ptx:
                shape = jax.ShapeDtypeStruct((schedule.blocks, _CTA_BYTES), jnp.uint8)
                blocks, state = min(blocks, schedule.blocks), program.add_result("state", shape)
                values = values | schedule._asdict() | {"state": state}
        launch(program, kernel, blocks, values)

    with mock.patch.object(Program, "launch", launch_emulated), poisoned_results():
        yield
