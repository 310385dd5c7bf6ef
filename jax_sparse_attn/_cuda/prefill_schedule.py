"""Cut a block-sparse call into pieces whose worst case fits the workspace.

Nothing here depends on the lists, which only the device sees. docs/architecture.md has the terms.
"""

import dataclasses

from .._kernels.prefill.params import GATHERED_TILE_WORDS, ROUND_WORDS, SPAN_WORDS
from .calls import too_little_workspace
from .problem import Problem
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out

L2_GROUP_QUERY_BYTES = 16 << 20  # an L2 group's queries stay in L2 while partials stream through it
MAX_TABLE_BYTES = 1 << 30  # this and the next keep every index into the tables within int32
MAX_CHUNK_GATHERED_TILES = 1 << 23
# They come first.
ZEROED_TABLES = (
    "tile_counter",
    "l2_group_gathered_tile",
    "bucket_size",
    "bucket_fill",
    "bucket_key",
)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A query chunk is some L2 groups: planned, then computed in rounds that share partials."""

    problem: Problem
    has_strays: bool
    l2_group_tiles: int
    chunk_l2_groups: int = 1
    capacity: int = 0  # gathered tiles of partial results that the workspace holds

    @property
    def head_tiles(self) -> int:
        """Tiles for each batch row and key-value head, padded to whole L2 groups."""
        tiles = ceil_div(self.problem.queries, self.problem.tile_tokens)
        return ceil_div(tiles, self.l2_group_tiles) * self.l2_group_tiles

    @property
    def l2_groups(self) -> int:
        return self.problem.batch * self.problem.kv_heads * self.head_tiles // self.l2_group_tiles

    @property
    def blocks(self) -> int:
        """The whole ones of a batch row, which alone can have strays."""
        return self.problem.keys // self.problem.block_size if self.has_strays else 0

    @property
    def l2_group_pairs(self) -> int:
        tokens = min(self.l2_group_tiles * self.problem.tile_tokens, self.problem.queries)
        return tokens * min(self.problem.top_k, self.blocks)

    @property
    def buckets(self) -> int:
        """In an L2 group: one for each block, or else a hash table that stays half empty."""
        return min(self.blocks, 2 * self.l2_group_pairs)

    @property
    def l2_group_gathered_tiles(self) -> int:
        """The most for an L2 group: every pair a stray, and a thin last one in every bucket."""
        pairs = self.l2_group_pairs
        return min(pairs, pairs // self.problem.consumer_tokens + self.blocks)

    @property
    def round_gathered_tiles(self) -> int:
        """An L2 group surely fits if it starts within this many of its round's start."""
        return self.capacity - self.l2_group_gathered_tiles + 1

    def rounds(self, l2_groups: int) -> int:
        """Enough for a query chunk of this many L2 groups, whatever their lists."""
        excess = max(0, l2_groups * self.l2_group_gathered_tiles - self.capacity)
        return 1 + ceil_div(excess, self.round_gathered_tiles)

    def _table_bytes(self) -> dict[str, int]:
        problem, l2_groups = self.problem, self.chunk_l2_groups
        tokens = l2_groups * self.l2_group_tiles * problem.tile_tokens
        buckets, gathered_tiles = l2_groups * self.buckets, l2_groups * self.l2_group_gathered_tiles
        words = {
            "tile_counter": l2_groups,  # one for each round, and there are no more rounds
            "l2_group_gathered_tile": l2_groups,
            "bucket_size": buckets,
            "bucket_fill": buckets,
            "bucket_key": buckets,
            "bucket_gathered_tile": buckets,
            "rounds": (l2_groups + 1) * ROUND_WORDS + 1,  # and the only round's counter
            "spans": tokens * SPAN_WORDS,
            "steps": tokens * problem.top_k * problem.tiling.step_words,
            "stray_count": tokens,
            "strays": tokens * problem.top_k * self.has_strays,
            "gathered_tiles": gathered_tiles * GATHERED_TILE_WORDS,
            "gathered_tile_queries": gathered_tiles * problem.consumer_tokens,
        }
        return {name: 4 * count for name, count in words.items()}

    def offsets(self) -> dict[str, int]:
        """Where each table starts in the workspace. "end" is the workspace's size."""
        rows = self.capacity * self.problem.tiling.rows
        partials = rows * self.problem.head_dim * self.problem.partial_bytes
        return lay_out(**self._table_bytes(), partials=partials, partial_lse=4 * rows)


def _fit(schedule: Schedule, budget: int) -> Schedule | None:
    """Choose the size of a query chunk and the capacity for these L2 groups, if any fit."""
    l2_group_bytes = sum(schedule._table_bytes().values())
    gathered_tiles = schedule.l2_group_gathered_tiles
    spare = budget - ALIGNMENT * len(schedule.offsets())
    table_budget = min(MAX_TABLE_BYTES, spare // 8 if schedule.has_strays else spare)
    most = min(table_budget // l2_group_bytes, MAX_CHUNK_GATHERED_TILES // max(gathered_tiles, 1))
    if most < 1:
        return None
    l2_groups = even_share(schedule.l2_groups, most)
    room = (spare - l2_groups * l2_group_bytes) // schedule.problem.gathered_tile_bytes
    if room < 2 * gathered_tiles:  # a round must be able to start a second L2 group
        l2_groups = 1
    capacity = min(room, l2_groups * gathered_tiles)
    if capacity < gathered_tiles:
        return None
    return dataclasses.replace(schedule, chunk_l2_groups=l2_groups, capacity=capacity)


def _largest_fit(problem: Problem, has_strays: bool, tiles: int, budget: int) -> Schedule | None:
    """The schedule with the longest even L2 groups, of at most this many tiles, that fits."""
    head_tiles = ceil_div(problem.queries, problem.tile_tokens)
    while tiles:
        even = even_share(head_tiles, tiles)
        if schedule := _fit(Schedule(problem, has_strays, even), budget):
            return schedule
        tiles = even * 3 // 4
    return None


def _l2_group_tiles(problem: Problem) -> int:
    """Every L2 group reads all the keys again; long ones read a query again for each stray."""
    token_bytes = 2 * problem.group * problem.head_dim
    key_bytes = 4 * problem.keys * problem.head_dim
    if key_bytes > L2_GROUP_QUERY_BYTES * problem.top_k:
        return problem.queries
    # Where the keys are no larger than that, reading them twice as often is the lesser cost.
    query_bytes = L2_GROUP_QUERY_BYTES // (1 if key_bytes > L2_GROUP_QUERY_BYTES else 2)
    return ceil_div(query_bytes // token_bytes, problem.tile_tokens)


def make_schedule(problem: Problem, budget: int, may_stray: bool = True) -> Schedule:
    # Where a list can name every block, a tile's steps cost no more than one full list.
    sparse = may_stray and problem.keys > problem.top_k * problem.block_size
    if sparse and (schedule := _largest_fit(problem, True, _l2_group_tiles(problem), budget)):
        return schedule
    if schedule := _largest_fit(problem, False, problem.queries, budget):
        return schedule
    smallest = Schedule(problem, False, 1)
    least = sum(smallest._table_bytes().values()) + ALIGNMENT * len(smallest.offsets())
    raise too_little_workspace(least, budget)
