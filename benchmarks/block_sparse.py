"""Check and time block-sparse attention beside its peers. docs/performance.md gives the method."""

import argparse
import dataclasses
import os
import sys
from typing import Any

import jax

import suite
from measure import WrongResult, compile_ours, measure, prepare
from peers import PEERS
from workloads import CASES, DEFAULT_CASES, Workload

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch peers share the GPU


_CHOICES = {
    "dtype": ("bfloat16", "float16"),
    "partial_dtype": ("input", "float32"),
    "kernels": ("tuned", "portable"),
    "backward": ("none", "fast", "deterministic"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    workload = parser.add_argument_group("workload", "These override every case.")
    workload.add_argument(
        "--pattern",
        help="window, correlated, sink, trace, or an .npy file of lists [B, T, K, top_k]",
    )
    for field in dataclasses.fields(Workload)[1:]:
        kind = suite.positive if field.type is int else str
        flag = f"--{field.name.replace('_', '-')}"
        workload.add_argument(flag, type=kind, choices=_CHOICES.get(field.name))
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all"
    )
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


def main(argv: list[str] | None = None) -> None:
    arguments = suite.parse(make_parser(), list(CASES), DEFAULT_CASES, argv)
    fields = (field.name for field in dataclasses.fields(Workload))
    overrides = {name: value for name in fields if (value := getattr(arguments, name))}
    defaults = ("correlated",) if arguments.pattern or arguments.once else DEFAULT_CASES
    results = suite.Results(arguments.json)
    for name in arguments.cases or (defaults if suite.on_gpu() else ["tiny"]):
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
        results.add(record)


if __name__ == "__main__":
    main()
