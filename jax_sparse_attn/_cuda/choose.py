"""Launch the top-k of rows of ranks, which both selectors end with."""

from collections.abc import Mapping
from typing import NamedTuple

from .._kernels.choose.params import PARTS, ROW_MULTIPLE, Choose
from .._kernels.params import reciprocal
from .._kernels.splits.params import Splits
from .runtime.program import Place, Program
from .runtime.target import Target
from .runtime.workspace import ceil_div

MOST_CLUSTERS, LEAST_CLUSTER_RANKS = 32, 4096  # rows, and the ranks that are too few to share


class Choice(NamedTuple):
    """What each row chooses."""

    top_k: int
    local: int
    initial: int
    longest: int  # sequence
    heads: int = 1  # rows for a token
    rank_keys: int = 1

    @property
    def stride(self) -> int:
        """Ranks from a row to the next."""
        return ROW_MULTIPLE * ceil_div(self.longest, self.rank_keys * ROW_MULTIPLE)

    def params(
        self, at: Mapping[str, Place], first: int, tile_tokens: int, splits: Splits
    ) -> Choose:
        return Choose(
            ranks=at["ranks"],
            splits=splits,
            visible=at["visible"],
            position=at["position"],
            lists=at["lists"],
            scores=at.get("scores"),
            stride=self.stride,
            first_token=first,
            heads=self.heads,
            per_token=reciprocal(self.heads),
            per_tile=reciprocal(self.heads * tile_tokens),
            per_rank=reciprocal(self.rank_keys),
            tile_tokens=tile_tokens,
            top_k=self.top_k,
            local=self.local,
            initial=self.initial,
        )

    def launch(self, program: Program, target: Target, tokens: int, params: Choose) -> None:
        rows = tokens * self.heads
        # A list of blocks is short, so one CTA keeps up for twice as many ranks.
        few = rows <= MOST_CLUSTERS and self.stride > LEAST_CLUSTER_RANKS * min(self.rank_keys, 2)
        if few and params.splits.lengths is None and target.has_kernel("choose_in_parts"):
            program.launch(target.kernel("choose_in_parts"), rows * PARTS, params)
        else:
            if self.rank_keys == 1:  # score_tokens has left little L1
                program.drain()
            program.launch(target.kernel("choose_best"), rows, params)
