"""The PTX and the machine code behind the installed kernels."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import nvidia

from jax_sparse_attn._cuda.runtime.installed import KERNELS
from jax_sparse_attn._kernels.build import cache_directory

ROOT = Path(__file__).parents[2]  # of the repository


def ptx(variant):
    """The very PTX that the installed cubin was assembled from. Only the build's cache has it."""
    manifest = KERNELS[variant].manifest
    entry = cache_directory() / manifest["cache_key"]
    assert entry.is_dir(), f"{entry} is gone; run `make clean test`, which builds the kernels here"
    assert hashlib.sha256((entry / "kernel.cubin").read_bytes()).hexdigest() == manifest["sha256"]
    return (entry / "kernel.ptx").read_text()


def tool(name):
    """One of NVIDIA's programs, from its Python package or else from the PATH; or None."""
    packaged = (path for root in nvidia.__path__ for path in Path(root).glob(f"cu*/bin/{name}"))
    return next(packaged, None) or shutil.which(name)


def sass(variant):
    command = tool("nvdisasm"), "-c", "--no-dataflow", KERNELS[variant].path
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
