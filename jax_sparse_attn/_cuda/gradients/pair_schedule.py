"""Cut a key-stationary call into passes whose worst case fits the workspace.

_kernels/gradients/params.py defines slots, and docs/architecture.md the other terms.
"""

import dataclasses
import math
from typing import NamedTuple

from ..._kernels.gradients.params import (
    BUCKET_WORDS,
    ITEM_WORDS,
    PAIR_WORDS,
    SEGMENT_WORDS,
    STATISTICS_BYTES,
)
from ..calls import too_little_workspace
from ..problem import Problem
from ..runtime.workspace import ceil_div, even_share, lay_out

SEGMENT_BYTES = 24 << 20  # a segment's queries, output gradients and sums stay in L2
ORDERED_SLOTS = 1 << 14  # bounds the quadratic work of ordering a segment's pairs
MAX_PASS_THREADS = 1 << 24  # keeps every index into a pass's tables within int32
SLAB_ROWS = 64
ENOUGH_ITEMS = 1024  # several for each SM
KEYS_PER_ENTRY = 4096  # with more keys than this times top_k, segments grow with them


class PairCosts(NamedTuple):
    """What the schedule must know about the kernel that it serves."""

    sum_bytes: int  # of float32 query gradients, for one pair
    slot_bytes: int  # that L2 should hold for one slot
    item_slabs: tuple[int, int]  # fewer load and flush their keys more often; more balance worse


@dataclasses.dataclass(frozen=True)
class PairSchedule:
    """A pass plans and computes some consecutive segments, each a range of slots."""

    problem: Problem
    costs: PairCosts
    deterministic: bool
    segment_slots: int
    pass_segments: int = 1

    @property
    def pass_slots(self) -> int:
        return self.segment_slots * self.pass_segments

    @property
    def parts(self) -> int:
        """Sets of query sums for each slot."""
        return self.problem.top_k if self.deterministic else 1

    @property
    def segment_buckets(self) -> int:
        """Twice the blocks that a segment can name. Each sequence may add a partial one."""
        problem, slots = self.problem, self.segment_slots
        head_rows = ceil_div(slots - 1, problem.queries) + 1
        blocks = head_rows * ceil_div(problem.keys, problem.block_size) + slots
        return 2 * min(blocks, slots * problem.top_k)

    @property
    def item_pairs(self) -> int:
        problem = self.problem
        blocks = min(problem.top_k, ceil_div(problem.keys, problem.block_size))
        slabs = self.pass_slots * blocks * problem.group // SLAB_ROWS
        slabs = min(max(slabs // ENOUGH_ITEMS, self.costs.item_slabs[0]), self.costs.item_slabs[1])
        return slabs * SLAB_ROWS // problem.group

    @property
    def segment_items(self) -> int:
        return self.segment_buckets + self.segment_slots * self.problem.top_k // self.item_pairs

    def offsets(self) -> dict[str, int]:
        """Where each table starts in the workspace. Those before "items" start as zero."""
        entries, segments = self.pass_slots * self.problem.top_k, self.pass_segments
        sums = self.pass_slots * self.parts + 1  # rows come in twos
        return lay_out(
            segments=4 * segments * SEGMENT_WORDS,
            buckets=4 * segments * self.segment_buckets * BUCKET_WORDS,
            items=4 * segments * self.segment_items * ITEM_WORDS,
            places=8 * entries,
            pairs=4 * entries * PAIR_WORDS,
            pair_entries=4 * entries * self.deterministic,
            statistics=self.pass_slots * self.problem.group * STATISTICS_BYTES,
            query_sums=sums * self.costs.sum_bytes,
        )


def _segment_slots(problem: Problem, costs: PairCosts, deterministic: bool) -> int:
    """Every segment flushes all the keys again; long ones add to sums that L2 does not hold."""
    if deterministic:
        return ORDERED_SLOTS
    growth = max(1, problem.keys / (KEYS_PER_ENTRY * problem.top_k))
    return int(SEGMENT_BYTES * growth) // costs.slot_bytes


def make_pair_schedule(
    problem: Problem, costs: PairCosts, deterministic: bool, budget: int
) -> PairSchedule:
    """Two segments may add to the same keys, so a deterministic pass has only one."""
    slots = problem.batch * problem.kv_heads * problem.queries
    most = MAX_PASS_THREADS // max(problem.top_k, problem.group // 4)

    def schedule(pass_slots: int) -> PairSchedule:
        longest = _segment_slots(problem, costs, deterministic)
        segments = 1 if deterministic else ceil_div(pass_slots, longest)
        size = min(longest, ceil_div(pass_slots, segments))
        return PairSchedule(problem, costs, deterministic, size, segments)

    pass_slots = even_share(slots, most)
    while (size := schedule(pass_slots).offsets()["end"]) > budget:
        if pass_slots == 1:
            raise too_little_workspace(size, budget)
        fewer = max(1, min(pass_slots - 1, math.floor(pass_slots * budget / size)))
        pass_slots = even_share(slots, fewer)
    return schedule(pass_slots)
