"""What a user's type checker says about calls."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

import jax_sparse_attn as jsa
from support.built import ROOT

PROGRAM = """
from typing import assert_type
from jax import Array
from jax_sparse_attn import block_sparse_attention as blocks, token_sparse_attention as tokens
from jax_sparse_attn import Quantized, quantize, select_blocks, select_tokens

def calls(x: Array, flag: bool) -> None:
    assert_type(blocks(x, x, x, x, is_causal=flag, scale=x), Array)
    assert_type(blocks(x, x, x, x, return_residual=True), tuple[Array, Array])
    assert_type(blocks(x, x, x, x, return_residual=flag), Array | tuple[Array, Array])
    assert_type(tokens(x, x, x, value_dim=512), Array)
    assert_type(tokens(x, x, x, return_residual=True), tuple[Array, Array])
    assert_type(tokens(x, x, x, return_max_logits=True), tuple[Array, Array])
    assert_type(quantize(x, "fp8")[0], Quantized)
    assert_type(select_blocks(x, x, top_k=4, local_blocks=2), Array)
    assert_type(select_tokens(x, x, x, top_k=4, return_scores=True), tuple[Array, Array])
    a, b, c = tokens(x, x, x, return_residual=True, return_max_logits=True)
    select_tokens(x, x, x, top_k=4, local_blocks=2)  # wrong
    blocks(x, x, x, x, is_casual=True)  # wrong
    blocks(x, x, x, x, block_size="128")  # wrong
    blocks(x, x, x, x, implementation="cudnn")  # wrong
    tokens(x, x, x, top_k_length=x)  # wrong
    a, b, c = blocks(x, x, x, x, return_residual=True)  # wrong
    a, b, c = tokens(x, x, x, return_residual=True)  # wrong
    a, b = tokens(x, x, x, return_residual=True, return_max_logits=True)  # wrong
"""


def test_mypy_finds_the_wrong_calls_and_no_others(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", program]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", said)}
    wrong = {i for i, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert found == wrong, said


@pytest.mark.parametrize(
    "function",
    [jsa.block_sparse_attention, jsa.token_sparse_attention, jsa.select_blocks, jsa.select_tokens],
)
def test_the_overloads_have_every_keyword(function):
    keywords = {
        name: parameter.annotation
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and not re.fullmatch("return_.*|top_k", name)
    }
    assert importlib.import_module(function.__module__)._Options.__annotations__ == keywords
