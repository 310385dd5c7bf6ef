"""The combine operation. Its gradients are element-wise, so XLA fuses them from the reference."""

import jax

from .._cuda import combine as kernels
from ..reference.combine import combine
from .operation import Operation, Shapes


def _result_shapes(shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
    parts = shapes["outputs"], shapes["residuals"]
    return [jax.ShapeDtypeStruct(part.shape[1:], part.dtype) for part in parts]


COMBINE = Operation(
    "combine",
    operands={"outputs": ".bth", "residuals": ".bth", "sinks": "bh"},
    results=("output", "lse"),
    result_shapes=_result_shapes,
    reference=combine,
    kernels=kernels.combine,
    differentiable=("outputs", "residuals", "sinks"),
)
