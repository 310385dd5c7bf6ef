"""Launch the kernels that work row by row, before and after a gradient kernel."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._kernels.gradients.params import PrepareRows, RoundGradients
from ..runtime.program import Place, Program
from ..runtime.target import Target
from .pair_schedule import PairSchedule


class Rows(NamedTuple):
    """A range of slots of an array [B, T, K * G, H]. Keys have a group of 1."""

    first_slot: int
    slots: int
    queries: int  # T
    kv_heads: int
    group: int
    head_dim: int

    @classmethod
    def of_keys(cls, batch: int, keys: int, kv_heads: int, head_dim: int) -> "Rows":
        return cls(0, batch * kv_heads * keys, keys, kv_heads, 1, head_dim)

    @property
    def sum_bytes(self) -> int:
        """Rows of float32 sums come in twos, so there is one to spare."""
        return (self.slots * self.group + 1) * 4 * self.head_dim


def prepare_params(at: Mapping[str, Place], rows: Rows) -> PrepareRows:
    names = "output", "d_output", "lse", "d_lse", "sinks", "statistics"
    optional = {name: at.get(name) for name in ("boosts", "l2_groups")}
    return PrepareRows(**{name: at[name] for name in names}, **optional, **rows._asdict())


def round_params(
    rows: Rows,
    sums: Place,
    gradient: Place,
    scale: float = 1.0,
    scale_factor: Place | None = None,
    row_factors: Place | None = None,
) -> RoundGradients:
    """For one set of float32 sums."""
    return RoundGradients(
        sums,
        gradient,
        None,
        *rows,
        parts=1,
        deterministic=False,
        rounded_sums=False,
        scale=scale,
        scale_factor=scale_factor,
        row_factors=row_factors,
    )


def as_scheduled(
    params: RoundGradients, at: Mapping[str, Place], schedule: PairSchedule
) -> RoundGradients:
    """For the sums of queries, of which each pair may have its own."""
    return params._replace(
        places=at["places"] if schedule.deterministic else None,
        parts=schedule.parts,
        deterministic=schedule.deterministic,
        rounded_sums=schedule.costs.rounds_pairs,
    )


class RowKernels:
    def __init__(self, program: Program, target: Target, dtype: str) -> None:
        self._program, self._target, self._dtype = program, target, dtype

    def prepare(self, rows: Rows) -> None:
        """Fill the table of statistics."""
        params = prepare_params(self._program.places, rows)
        kernel = self._target.kernel("prepare_rows", dtype=self._dtype)
        self._program.launch_threads(kernel, 8 * rows.slots * rows.group, params)

    def round(self, params: RoundGradients) -> None:
        """Turn sums into a gradient."""
        kernel = self._target.kernel("round_gradients", dtype=self._dtype)
        threads = params.slots * params.group * params.head_dim // 16
        self._program.launch_threads(kernel, threads, params)
