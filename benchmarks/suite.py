"""The command line that the benchmarks share."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

import jax_sparse_attn as jsa
from jax_sparse_attn._diagnostics.accuracy import TOLERANCE
from jax_sparse_attn._diagnostics.timing import median_seconds
from kernel_times import kernel_seconds


class Job(NamedTuple):
    """A case, ready to be timed."""

    description: str
    functions: Mapping[str, Callable[[], Any]]  # "ours", and what it is compared with
    error: float  # of ours, in the units of TOLERANCE
    flops: float = 0
    read_bytes: float = 0
    steps: int = 1  # in one call; the figures are for one
    once: Mapping[str, float] = {}  # seconds of what is too slow to repeat


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def implementation() -> dict[str, Any]:
    """On a GPU this is the kernels or an error, never the reference."""
    return {"implementation": "cuda" if on_gpu() else "reference"}


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, "bfloat16")


def stored(x: jax.Array, format: Any) -> Any:
    return jsa.quantize(x, format) if format else x


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(
    parser: argparse.ArgumentParser, cases: Sequence[str], defaults: Sequence[str], argv: Any
) -> argparse.Namespace:
    """Add the arguments that every benchmark has, and parse them all."""
    listed = f"of {', '.join(cases)}; default: {', '.join(defaults)}, or tiny without a GPU"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=listed)
    parser.add_argument("--rounds", type=positive, default=9, help="samples of each (default: 9)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--once", action="store_true", help="only run ours once, for a profiler")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.cases if name not in cases]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(cases)}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json must name a file in an existing directory, got {arguments.json}")
    return arguments


class Results:
    """Written after each case, so that a later failure loses nothing."""

    def __init__(self, path: Path | None) -> None:
        device, self._path = jax.devices()[0].device_kind, path
        print(
            f"{device}, jax {jax.__version__}"
            + "; no GPU, so ours is the reference" * (not on_gpu())
        )
        self.data: dict[str, Any] = {
            "device": device,
            "jax": jax.__version__,
            "version": jsa.__version__,
            "cases": [],
        }

    def add(self, record: dict[str, Any]) -> None:
        self.data["cases"].append(record)
        if kernels := record["kernel_seconds"]:
            shares = (
                f"{name} {time / sum(kernels.values()):.1%}" for name, time in kernels.items()
            )
            print("  kernels  ", ", ".join(shares))
        sys.stdout.flush()
        if self._path:
            self._path.write_text(json.dumps(self.data, indent=1) + "\n")


def measure(name: str, job: Job, rounds: int) -> dict[str, Any]:
    if not job.error <= TOLERANCE:
        sys.exit(f"{name}: {job.error:.1f} roundings from the reference, limit {TOLERANCE}")
    times = median_seconds(job.functions, tqdm(range(rounds), name, leave=False, disable=None))
    seconds = {what: time / job.steps for what, time in (times | dict(job.once)).items()}
    print(f"\n{name}: {job.description}")
    for what, time in seconds.items():
        rate = (
            f"{job.flops / time / 1e12:.0f} TFLOP/s"
            if job.flops
            else f"{job.read_bytes / time / 1e12:.2f} TB/s"
        )
        rate = rate if what == "ours" and (job.flops or job.read_bytes) else ""
        print(f"  {what:22}{time * 1e3:12.4f} ms {time / seconds['ours']:7.2f}x  {rate}".rstrip())
    kernels = {k: time / job.steps for k, time in kernel_seconds(job.functions["ours"], 2).items()}
    sizes = {"flops": job.flops, "read_bytes": job.read_bytes, "error_in_roundings": job.error}
    return {
        "case": name,
        "description": job.description,
        **sizes,
        "seconds": seconds,
        "kernel_seconds": kernels,
    }


def main(
    doc: str | None,
    cases: Mapping[str, Callable[[], Job]],
    defaults: Sequence[str],
    argv: Any = None,
) -> None:
    arguments = parse(argparse.ArgumentParser(description=doc), list(cases), defaults, argv)
    results = Results(arguments.json)
    for name in arguments.cases or (defaults if on_gpu() else ["tiny"]):
        if arguments.once:  # no job outlives its turn, since two may not fit in memory
            jax.block_until_ready(cases[name]().functions["ours"]())
        else:
            results.add(measure(name, cases[name](), arguments.rounds))
