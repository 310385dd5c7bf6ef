"""A report on this machine that can be pasted into a bug report.

Each kernel family is checked in a process of its own, so one that hangs or crashes spoils nothing.
"""

import os
import platform
import subprocess
import sys
import textwrap

import jax

from . import __version__
from ._config import Config
from ._cuda.target import PORTABLE_VARIABLE, Unsupported, find_target, local_arch, targets_for


def run_isolated(command: list[str], timeout: float) -> tuple[bool, str]:
    """Return whether the command succeeded, and all that it printed with how it ended."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", PORTABLE_VARIABLE: "0"}
    try:
        child = subprocess.run(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
        printed, ending = child.stdout, f"FAILED: exit status {child.returncode}"
        if child.returncode == 0:
            return True, printed.decode(errors="replace")
    except subprocess.TimeoutExpired as expired:
        printed, ending = expired.stdout or b"", f"FAILED: still running after {timeout:g} s"
    return False, f"{printed.decode(errors='replace')}{ending}\n"


def report(timeout: float) -> bool:
    """Print the report, and return whether every check passed."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the checks need the GPU's memory too
    device, gpu = jax.devices()[0], local_arch()
    print(f"jax_sparse_attn {__version__}, jax {jax.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    details = f"{gpu}, {device.client.platform_version}" if gpu else "JAX sees no NVIDIA GPU"
    print(f"device: {device.device_kind} ({' '.join(details.split())})")
    try:
        print(f"kernels chosen: {find_target(Config()).family.name}")
    except Unsupported as reason:
        print("kernels chosen: none, so calls run the reference" + (f": {reason}" if gpu else ""))

    failed = []
    for name in [target.family.name for target in targets_for(gpu or "sm_0")] or ["reference"]:
        print(f"\n{name}:", flush=True)
        safe_path = ["-P"] * sys.flags.safe_path
        command = [sys.executable, *safe_path, "-m", "jax_sparse_attn", "check", name]
        passed, printed = run_isolated(command, timeout)
        print(textwrap.indent(printed, "  "), end="")
        failed += [name] * (not passed)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nall checks passed")
    return not failed
