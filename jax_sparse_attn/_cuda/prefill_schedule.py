"""Cut a block-sparse call into pieces whose worst case fits the workspace.

Nothing here depends on the lists, which only the device sees. docs/architecture.md has the terms.
"""

import dataclasses

from .._kernels.prefill.params import ROUND_WORDS, RUN_WORDS, SLAB_WORDS
from .calls import too_little_workspace
from .problem import Problem
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out

SEGMENT_QUERY_BYTES = 16 << 20  # a segment's queries stay in L2 while partials stream through it
MAX_TABLE_BYTES = 1 << 30  # with MAX_PASS_SLABS, keeps every index into the tables within int32
MAX_PASS_SLABS = 1 << 23
ZEROED_TABLES = ("tile_counter", "segment_slab", "bucket_size", "bucket_fill")  # come first


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A pass plans some segments and then computes them, in rounds that reuse the partials."""

    problem: Problem
    has_strays: bool
    segment_tiles: int
    pass_segments: int = 1
    capacity: int = 0  # slabs of partial results that the workspace holds

    @property
    def head_tiles(self) -> int:
        """Tiles for each batch row and key-value head, padded to whole segments."""
        tiles = ceil_div(self.problem.queries, self.problem.tile_tokens)
        return ceil_div(tiles, self.segment_tiles) * self.segment_tiles

    @property
    def segments(self) -> int:
        return self.problem.batch * self.problem.kv_heads * self.head_tiles // self.segment_tiles

    @property
    def buckets(self) -> int:
        """In a segment: one for each whole block of a batch row."""
        return self.problem.keys // self.problem.block_size if self.has_strays else 0

    @property
    def segment_slabs(self) -> int:
        """The most that a segment can need: every pair a stray, every bucket's last slab thin."""
        tokens = min(self.segment_tiles * self.problem.tile_tokens, self.problem.queries)
        pairs = tokens * min(self.problem.top_k, self.buckets)
        return min(pairs, pairs // self.problem.crew_tokens + self.buckets)

    @property
    def round_slabs(self) -> int:
        """A segment that starts within this many slabs of its round's start surely fits."""
        return self.capacity - self.segment_slabs + 1

    def rounds(self, segments: int) -> int:
        """Enough for a pass of this many segments, whatever their lists."""
        excess = max(0, segments * self.segment_slabs - self.capacity)
        return 1 + ceil_div(excess, self.round_slabs)

    def _table_bytes(self) -> dict[str, int]:
        problem, segments = self.problem, self.pass_segments
        tokens = segments * self.segment_tiles * problem.tile_tokens
        buckets, slabs = segments * self.buckets, segments * self.segment_slabs
        words = {
            "tile_counter": segments,  # one for each round; there are no more rounds than segments
            "segment_slab": segments,
            "bucket_size": buckets,
            "bucket_fill": buckets,
            "bucket_key": buckets,
            "bucket_slab": buckets,
            "rounds": (segments + 1) * ROUND_WORDS,
            "runs": tokens * RUN_WORDS,
            "steps": tokens * problem.top_k * problem.tiling.step_words,
            "stray_count": tokens,
            "strays": tokens * problem.top_k * self.has_strays,
            "slabs": slabs * SLAB_WORDS,
            "slab_queries": slabs * problem.crew_tokens,
        }
        return {name: 4 * count for name, count in words.items()}

    def offsets(self) -> dict[str, int]:
        """Where each table starts in the workspace. "end" is the workspace's size."""
        rows = self.capacity * self.problem.tiling.rows
        partials = rows * self.problem.head_dim * self.problem.partial_bytes
        return lay_out(**self._table_bytes(), partials=partials, partial_lse=4 * rows)

    @property
    def workspace_bytes(self) -> int:
        return self.offsets()["end"]


def _fit(schedule: Schedule, budget: int) -> Schedule | None:
    """Choose the size of a pass and the capacity for these segments, if any fit."""
    segment_bytes, slabs = sum(schedule._table_bytes().values()), schedule.segment_slabs
    spare = budget - ALIGNMENT * len(schedule.offsets())
    table_budget = min(MAX_TABLE_BYTES, spare // 8 if schedule.has_strays else spare)
    most = min(table_budget // segment_bytes, MAX_PASS_SLABS // max(slabs, 1))
    if most < 1:
        return None
    segments = even_share(schedule.segments, most)
    room = (spare - segments * segment_bytes) // schedule.problem.slab_bytes
    if room < 2 * slabs:  # a round must be able to start a second segment; otherwise run one a pass
        segments = 1
    capacity = min(room, segments * slabs)
    if capacity < slabs:
        return None
    return dataclasses.replace(schedule, pass_segments=segments, capacity=capacity)


def _largest_fit(problem: Problem, has_strays: bool, tiles: int, budget: int) -> Schedule | None:
    """The schedule with the longest even segments, of at most this many tiles, that fits."""
    head_tiles = ceil_div(problem.queries, problem.tile_tokens)
    while tiles:
        even = even_share(head_tiles, tiles)
        if schedule := _fit(Schedule(problem, has_strays, even), budget):
            return schedule
        tiles = even * 3 // 4
    return None


def _segment_tiles(problem: Problem) -> int:
    """Every segment reads all the keys again; long ones read a query again for each stray."""
    token_bytes = 2 * problem.group * problem.head_dim
    key_bytes = 4 * problem.keys * problem.head_dim
    if key_bytes > SEGMENT_QUERY_BYTES * problem.top_k:
        return problem.queries
    # Where the keys are no larger than that, reading them twice as often is the lesser cost.
    query_bytes = SEGMENT_QUERY_BYTES // (1 if key_bytes > SEGMENT_QUERY_BYTES else 2)
    return ceil_div(query_bytes // token_bytes, problem.tile_tokens)


def make_schedule(problem: Problem, budget: int) -> Schedule:
    # Where a list can name every block, a tile's steps cost no more than one full list.
    sparse = problem.keys > problem.top_k * problem.block_size
    if sparse and (schedule := _largest_fit(problem, True, _segment_tiles(problem), budget)):
        return schedule
    if schedule := _largest_fit(problem, False, problem.queries, budget):
        return schedule
    smallest = Schedule(problem, False, 1)
    least = sum(smallest._table_bytes().values()) + ALIGNMENT * len(smallest.offsets())
    raise too_little_workspace(least, budget)
