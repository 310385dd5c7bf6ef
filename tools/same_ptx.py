"""Show that a change leaves the kernels alone: their PTX is equal once symbols are masked.

It needs the DSL and no GPU. `make same-ptx BASE=...` sets that up.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def masked(ptx: str, symbol: str) -> list[str]:
    """The symbol holds the names of modules, classes and parameters."""
    return re.sub(r"//.*", "", ptx.replace(symbol, "kernel")).split("\n")


def compile_tree(tree: Path, pattern: str, output: Path) -> dict[str, list[str]]:
    """Each tree is built by its own build.py, through the usual cache."""
    command = [sys.executable, "-B", "-m", "_kernels.build", str(output), "--filter", pattern]
    subprocess.run(command, cwd=tree / "jax_sparse_attn", check=True)
    home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jax_sparse_attn")
    cache = Path(os.environ.get("JAX_SPARSE_ATTN_BUILD_CACHE", home))
    return {
        name: masked((cache / entry["cache_key"] / "kernel.ptx").read_text(), entry["symbol"])
        for name, entry in json.loads((output / "manifest.json").read_text()).items()
    }


def differences(old: dict[str, list[str]], new: dict[str, list[str]]) -> list[str]:
    """A report for each kernel that differs, or that only one side has."""
    found = []
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            found.append(f"{name}: {'added' if name in new else 'removed'}")
        elif old[name] != new[name]:
            pairs = itertools.zip_longest(old[name], new[name], fillvalue="(the end)")
            before, after = next(pair for pair in pairs if pair[0] != pair[1])
            found.append(f"{name}: differs, first at\n  - {before.strip()}\n  + {after.strip()}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the git revision to compare the working tree with")
    parser.add_argument("--filter", default="", help="as for JAX_SPARSE_ATTN_KERNELS")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        base = Path(directory)
        archive = ["git", "archive", "--output", f"{base}/tree.tar", arguments.base]
        if subprocess.run([*archive, "jax_sparse_attn"], cwd=ROOT, check=False).returncode:
            parser.error(f"cannot read the revision {arguments.base!r}")
        subprocess.run(["tar", "xf", "tree.tar"], cwd=base, check=True)
        old = compile_tree(base, arguments.filter, base / "old")
        new = compile_tree(ROOT, arguments.filter, base / "new")
    found = differences(old, new)
    print(*found, f"{len(found)} of {len(old | new)} kernels differ", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
