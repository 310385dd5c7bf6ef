"""Run code in another process, and pass a function through an export."""

import os
import subprocess
import sys

import jax

import jax_sparse_attn as jsa
from support.built import ROOT


def start(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT / "tests", env=os.environ | environment, **options)


def finish(process):
    with process:
        try:
            printed = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert process.returncode == 0, printed[-3000:]
    return printed


def export(function, *operands, **options):
    checks = jsa.EXPORT_SAFETY_CHECKS
    exported = jax.export.export(jax.jit(function), disabled_checks=checks, **options)(*operands)
    return jax.export.deserialize(exported.serialize())
