"""Launch the planning that divides live keys evenly among CTAs."""

from collections.abc import Mapping
from typing import NamedTuple

from .._base.checks import INT32_MAX
from .._kernels.params import reciprocal
from .._kernels.splits.params import RECORD_BYTES, PlanSplits, Splits
from .runtime.program import Place, Program
from .runtime.target import Target
from .runtime.workspace import ceil_div


def even_splits(each: int) -> Splits:
    return Splits(each=each, reciprocal=reciprocal(each))


class Tiles(NamedTuple):
    """Some of the tiles that cut each batch row's [queries, heads] into `rows` at a time."""

    number: int
    rows: int
    queries: int
    heads: int = 1
    first: int = 0


class SplitPlan(NamedTuple):
    """_kernels/splits/params.py explains the fields."""

    places: int
    most_keys: int
    least_keys: int
    wave: int
    waves: int
    most: int = INT32_MAX
    fewest: int = 0
    spans: int = 1  # in a tile, at most

    @property
    def records(self) -> int:
        """The most splits that there can be."""
        each = min(ceil_div(self.most_keys, self.least_keys) * self.spans, self.most)
        return min(self.waves * self.wave + 1 + self.places, self.places * each)

    def table_bytes(self) -> dict[str, int]:
        return {"by_number": RECORD_BYTES * self.records, "by_place": RECORD_BYTES * self.places}

    def launch(
        self,
        program: Program,
        target: Target,
        tiles: Tiles,
        ranges: Mapping[str, Place],
        lengths: Place | None = None,
    ) -> Splits:
        """The workspace must hold `table_bytes`. `ranges` has "key_start" and "visible"."""
        splits = Splits(program.places["by_number"], program.places["by_place"], lengths)
        params = PlanSplits(
            splits=splits,
            key_start=ranges["key_start"],
            visible=ranges["visible"],
            first_tile=tiles.first,
            tiles=tiles.number,
            row_tiles=ceil_div(tiles.queries * tiles.heads, tiles.rows),
            tile_rows=tiles.rows,
            queries=tiles.queries,
            heads=tiles.heads,
            records=self.records,
            **{name: x for name, x in self._asdict().items() if name != "spans"},
        )
        program.launch(target.kernel("plan_splits"), 1, params)
        return splits


def prefill_places(places: Mapping[str, Place]) -> dict[str, Place]:
    """An operand "prefill_x" stands in for "x", such as ranges that leave out the decode tokens."""
    own = {name: place for name, place in places.items() if name.startswith("prefill_")}
    return {**places, **{name.removeprefix("prefill_"): place for name, place in own.items()}}
