"""Imports point down, and no operation imports from another."""

import ast
import importlib.util
from pathlib import Path

import pytest

from support.built import ROOT

OPERATIONS = (
    "prefill decode backward select indexer_loss token_sparse select_tokens token_loss combine"
)
KERNEL_LAYERS = [
    "build",
    "aot",
    "catalog",
    OPERATIONS,
    "gradients choose",
    "splits",
    "attention",
    "cache",
]
KERNEL_LAYERS += ["hardware", "variant", "params"]
LAYERS = [  # from the top; those that share a line do not know each other
    *(["__main__"], ["_diagnostics"], ["__init__"], ["_api"], ["_primitives"], ["_cuda"]),
    *(["_cuda.runtime"], ["reference"]),
    *([f"_kernels.{name}" for name in line.split()] for line in KERNEL_LAYERS),
    *(["_kernels"], ["_base"]),
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def layer_of(module):
    parts = module.split(".")[1:]
    return next((x for x in (".".join(parts[:2]), *parts[:1]) if x in DEPTHS), "__init__")


def wrong_imports(path, source):
    module = ".".join(path.with_suffix("").parts)
    own = layer_of(module)
    return [
        name
        for name in imports(source, module.rpartition(".")[0])
        if name.split(".")[0] == "jax_sparse_attn"
        and layer_of(name) != own
        and DEPTHS[layer_of(name)] <= DEPTHS[own]
    ]


def test_imports_point_down():
    paths = [path.relative_to(ROOT) for path in ROOT.glob("jax_sparse_attn/**/*.py")]
    assert {layer_of(".".join(path.with_suffix("").parts)) for path in paths} == set(DEPTHS)
    found = {path: wrong_imports(path, (ROOT / path).read_text()) for path in paths}
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_kernels/decode/merge_splits.py", "from ..prefill import partials"),
        ("_kernels/hardware/ptx.py", "from .. import cache"),
        ("_cuda/runtime/program.py", "from ..calls import Arrays"),
        ("_base/checks.py", "import jax_sparse_attn"),
    ],
)
def test_a_planted_import_is_found(path, source):
    assert wrong_imports(Path("jax_sparse_attn", path), source)


def test_tests_import_from_support_and_not_from_each_other():
    paths = list(ROOT.glob("tests/**/*.py"))
    others = {path.stem for path in paths if path.stem.startswith(("test_", "conftest"))}
    assert others
    for path in paths:
        for name in imports(path.read_text(), "support"):
            assert not others & set(name.split(".")), f"{path} imports {name}"
