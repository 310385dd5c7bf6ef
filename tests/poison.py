"""Make the kernels' results and workspace start with chosen bytes.

XLA may otherwise hand a kernel memory that still holds the right answer from an earlier call.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

_FFI_CALL = jax.ffi.ffi_call


@contextlib.contextmanager
def poisoned_results(byte=0xFF):
    """0xFF is NaN in every float type, and -1."""

    def poison(result):
        bits = np.full(result.dtype.itemsize, byte, np.uint8).view(f"u{result.dtype.itemsize}")
        return jax.lax.bitcast_convert_type(jnp.full(result.shape, bits[0]), result.dtype)

    def poisoned_call(target, results):
        def call(*operands, **attributes):
            # Each added operand takes its result's buffer number, and shares its memory.
            aliases = {len(operands) + i: i for i in range(len(results))}
            aliased = _FFI_CALL(target, results, input_output_aliases=aliases)
            return aliased(*operands, *map(poison, results), **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", poisoned_call):
        jax.clear_caches()  # a compiled function would keep what it was lowered with
        try:
            yield
        finally:
            jax.clear_caches()
