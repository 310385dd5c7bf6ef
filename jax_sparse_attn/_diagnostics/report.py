"""A report on this machine that can be pasted into a bug report.

The checks run in child processes. After one hangs or crashes, a new process takes the rest.
"""

import os
import platform
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence

import jax

from .. import __version__
from .._base.config import Config
from .._cuda.runtime.target import (
    PORTABLE_VARIABLE,
    Unsupported,
    find_target,
    local_arch,
    targets_for,
)
from .calls import CALLS

PATIENCE = 1 / 5  # of a family's time: how long a child may print nothing


class ChildFailed(Exception):
    """Says how the process ended."""


def _lines(command: Sequence[str], silence: float, deadline: float) -> Iterator[str]:
    """What a command prints, as it comes."""
    lines: queue.Queue[str | None] = queue.Queue()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:

        def read() -> None:
            for line in child.stdout or ():
                lines.put(line.rstrip())
            lines.put(None)

        reader = threading.Thread(target=read)
        reader.start()
        try:
            while True:
                wait = max(0, min(silence, deadline - time.monotonic()))
                if (line := lines.get(timeout=wait)) is None:
                    break
                yield line
            status = child.wait(silence)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise ChildFailed(f"still running after {wait:.3g} s") from None
        finally:
            child.kill()
            reader.join()
    if status:
        raise ChildFailed(f"exit status {status}")


def run_checks(command: Sequence[str], names: Sequence[str], timeout: float) -> list[str]:
    """Return those that failed. The command takes names, and starts a line with each."""
    pending, failed, deadline = list(names), [], time.monotonic() + timeout

    def finish(line: str) -> None:
        print(f"  [{len(names) - len(pending) + 1}/{len(names)}] {line}", flush=True)
        failed.extend([pending[0]] * ("FAILED" in line))
        del pending[0]

    while pending and time.monotonic() < deadline:
        ending = "no result"
        try:
            for line in _lines([*command, *pending], PATIENCE * timeout, deadline):
                if pending and line.startswith(f"{pending[0]}: "):
                    finish(line)
                else:
                    print(f"  {line}", flush=True)
        except ChildFailed as failure:
            ending = str(failure)
        if pending:
            finish(f"{pending[0]}: FAILED; {ending}")
    while pending:
        finish(f"{pending[0]}: FAILED; not run within {timeout:g} s, so raise --timeout")
    return failed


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
    command = [
        sys.executable,
        "-u",
        *["-P"] * sys.flags.safe_path,
        "-m",
        "jax_sparse_attn",
        "check",
    ]
    with tempfile.TemporaryDirectory() as cache:  # so that only one child compiles the references
        os.environ[PORTABLE_VARIABLE], os.environ["JAX_COMPILATION_CACHE_DIR"] = "0", cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        for name in [target.family.name for target in targets_for(gpu or "sm_0")] or ["reference"]:
            print(f"\n{name}:", flush=True)
            failed += [f"{name} {x}" for x in run_checks([*command, name], list(CALLS), timeout)]
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nall checks passed")
    return not failed
