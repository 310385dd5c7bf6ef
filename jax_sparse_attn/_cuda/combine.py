"""Launch the combine kernel."""

import math

import jax

from .._base.config import Config
from .._kernels.combine.params import Combine
from .calls import Arrays, attention_results, float_sinks, no_attention
from .runtime.program import Program
from .runtime.target import Unsupported, find_target

_VECTOR_BYTES = 16


def combine(arrays: Arrays, config: Config) -> list[jax.Array]:
    """Return the output and the lse, or raise Unsupported."""
    outputs = arrays["outputs"]
    parts, shape, dtype = len(outputs), outputs.shape[1:], outputs.dtype
    batch, tokens, heads, head_dim = shape
    kernel = find_target(config).kernel("combine", dtype=dtype.name)
    lanes, rows = _VECTOR_BYTES // dtype.itemsize, math.prod(shape[:3])
    if head_dim % lanes or not head_dim:
        raise Unsupported(f"the kernel takes H a multiple of {lanes} in {dtype}, got {head_dim}")
    if rows == 0 or parts == 0:
        return no_attention(shape, dtype)
    operands = {"outputs": outputs, "residuals": arrays["residuals"]}
    operands["sinks"] = float_sinks(arrays, batch, heads)
    program, vectors = Program(operands, attention_results(shape, dtype)), head_dim // lanes
    at = program.places
    params = Combine(
        outputs=at["outputs"],
        residuals=at["residuals"],
        sinks=at["sinks"],
        output=at["output"],
        lse=at["lse"],
        rows=rows,
        batch_rows=tokens * heads,
        parts=parts,
        heads=heads,
        row_vectors=vectors,
    )
    program.launch_threads(kernel, min(2**28, rows * vectors), params)
    return list(program.call().values())
