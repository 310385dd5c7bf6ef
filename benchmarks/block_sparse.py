"""Check and time block-sparse attention beside its peers. docs/performance.md gives the method."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch peers share the GPU

import jax

import jax_sparse_attn as jsa
from measure import WrongResult, compile_ours, measure, prepare
from peers import PEERS
from workloads import CASES, DEFAULT_CASES, Workload

_CHOICES = {
    "dtype": ("bfloat16", "float16"),
    "partial_dtype": ("input", "float32"),
    "kernels": ("tuned", "portable"),
    "backward": ("none", "fast", "deterministic"),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"of {', '.join(CASES)}; default: {', '.join(DEFAULT_CASES)}, or tiny without a GPU",
    )
    workload = parser.add_argument_group("workload", "These override every case.")
    workload.add_argument(
        "--pattern",
        help="window, correlated, sink, trace, or an .npy file of lists [B, T, K, top_k]",
    )
    for field in dataclasses.fields(Workload)[1:]:
        kind = positive if field.type is int else str
        flag = f"--{field.name.replace('_', '-')}"
        workload.add_argument(flag, type=kind, choices=_CHOICES.get(field.name))
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all"
    )
    parser.add_argument("--rounds", type=positive, default=9, help="samples of each (default: 9)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--once", action="store_true", help="only run ours once, for a profiler")
    return parser


def report(record: dict[str, Any]) -> None:
    print(
        "\n{case}: {batch} x {tokens:,} tokens, {heads} / {kv_heads} heads of size {head_dim}, "
        "top-{top_k} of {block_size}, {dtype}, {pattern}, backward: {backward}".format(
            **record, **record["workload"]
        )
    )
    ours = record["seconds"]["ours"]
    for name, seconds in record["seconds"].items():
        rate = "" if name == "dense" else f"{record['flops'] / seconds / 1e12:7.1f} TFLOP/s"
        print(f"  {name:10}{seconds * 1e3:10.3f} ms {seconds / ours:7.2f}x  {rate}".rstrip())
    for name, reason in record["skipped"].items():
        print(f"  {name:10}skipped: {reason}")
    print(f"  workspace {record['workspace_bytes'] / 2**20:,.1f} MiB")
    if kernels := record["kernel_seconds"]:
        shares = (f"{name} {time / sum(kernels.values()):.1%}" for name, time in kernels.items())
        print("  kernels  ", ", ".join(shares))
    sys.stdout.flush()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json must name a file in an existing directory, got {arguments.json}")
    fields = (field.name for field in dataclasses.fields(Workload))
    overrides = {name: value for name in fields if (value := getattr(arguments, name))}
    on_gpu = jax.default_backend() == "gpu"
    defaults = ("tiny",) if not on_gpu else ("correlated",) if arguments.pattern else DEFAULT_CASES
    device = jax.devices()[0].device_kind
    print(
        f"{device}, jax {jax.__version__}"
        + ("" if on_gpu else "; no GPU, so ours is the reference")
    )
    results: dict[str, Any] = {"device": device, "jax": jax.__version__, "version": jsa.__version__}
    for name in arguments.cases or defaults:
        workload = dataclasses.replace(CASES[name], **overrides)
        try:
            if arguments.once:
                workload, operands, _ = prepare(workload)
                jax.block_until_ready(compile_ours(workload, operands)(*operands))
                continue
            record = measure(name, workload, arguments.peers, arguments.rounds)
        except (ValueError, WrongResult) as error:
            sys.exit(f"{name}: {error}")
        report(record)
        results.setdefault("cases", []).append(record)
        if arguments.json:  # after each case, so that a later failure loses nothing
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
