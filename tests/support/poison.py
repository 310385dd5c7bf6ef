"""Make the kernels' results and workspace start with chosen bytes.

XLA may otherwise hand a kernel memory that still holds the right answer from an earlier call.
"""

import contextlib
from unittest import mock

import jax

from jax_sparse_attn._cuda.runtime.program import Program, _Word

_CALL = Program.call


@contextlib.contextmanager
def poisoned_results(byte=0xFF):
    """0xFF is NaN in every float type, and -1."""

    def poisoned_call(program):
        for name, result in program._results.items():
            if size := result.size * result.dtype.itemsize:
                program._words[:0] = (_Word.FILL, *program.places[name], size, byte)
        return _CALL(program)

    with mock.patch.object(Program, "call", poisoned_call):
        jax.clear_caches()  # a compiled function would keep what it was lowered with
        try:
            yield
        finally:
            jax.clear_caches()
