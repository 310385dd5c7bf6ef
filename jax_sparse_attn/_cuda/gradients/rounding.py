"""Launch the kernel that turns float32 sums into gradients."""

from typing import Any

from ..runtime.program import Program
from ..runtime.target import Target


def key_sum_bytes(slots: int, head_dim: int) -> int:
    """Rows of sums come in twos, so there is one to spare."""
    return (slots + 1) * 4 * head_dim


class Rounding:
    """`values` are the parameters of the kernel that made the sums. Buffers go by their names."""

    def __init__(self, program: Program, target: Target, dtype: str) -> None:
        self._program, self._kernel = program, target.kernel("round_gradients", dtype=dtype)

    def queries(self, values: dict[str, Any], gradient: str, scale: float) -> None:
        """Those of one query chunk."""
        self._launch(values, "query_sums", gradient, scale)

    def keys(self, values: dict[str, Any], sums: str, gradient: str, scale: float) -> None:
        """All of them."""
        slots = values["batch"] * values["kv_heads"] * values["keys"]
        rows = dict(first_slot=0, slots=slots, queries=values["keys"], group=1)
        self._launch(values | rows | dict(parts=1, deterministic=0), sums, gradient, scale)

    def _launch(self, values: dict[str, Any], sums: str, gradient: str, scale: float) -> None:
        values = dict(values, sums=values[sums], gradient=values[gradient], scale=scale)
        threads = values["slots"] * values["group"] * values["head_dim"] // 16
        self._program.launch_threads(self._kernel, threads, values)
