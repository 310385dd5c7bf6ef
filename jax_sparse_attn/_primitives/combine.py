"""The combine primitive. Its operands are those of the reference."""

from typing import Any

from .._cuda.combine import plan_combine
from ..reference.combine import combine
from .operation import Arrays, MappedAxes, Operation, fold

_BATCH_AXES = (1, 1, 0)


def _abstract_eval(outputs: Any, residuals: Any, _: Any) -> list[Any]:
    return [
        aval.update(
            shape=aval.shape[1:], sharding=aval.sharding.update(spec=aval.sharding.spec[1:])
        )
        for aval in (outputs, residuals)
    ]


def _fold_operands(operands: Arrays, axes: MappedAxes, size: int, _: bool) -> Arrays:
    return [fold(x, axis, size, b) for x, axis, b in zip(operands, axes, _BATCH_AXES, strict=True)]


COMBINE = Operation(
    "combine",
    abstract_eval=_abstract_eval,
    reference=combine,
    plan=plan_combine,
    fold_operands=_fold_operands,
    batch_axes=_BATCH_AXES,
)
