"""The parameters of the kernels that select blocks."""

from typing import NamedTuple

from ..cache.params import Cache
from ..params import Address, Int, Long, Table
from ..splits.params import Splits

STEP_KEYS = 128
NARROW, WIDE = 16, 32  # candidates that a sweep keeps for each row
MAX_SPLITS = 128
DECODE_ROWS, DECODE_WARPS, DECODE_RESIDENT = 16, 4, 4


class ScoreBlocks(NamedTuple):
    """One sweep: a CTA takes one tile of rows and one split of their keys, and keeps the best.

    A row is one token's one index head. A top_k above WIDE takes several sweeps.
    """

    cache: Cache  # one head of keys, and no values
    query: Address  # [B, T, K, H]
    query_sign: Address  # one float32 for narrow queries, that of all tensor scales; or null
    query_block_scales: Address  # for NVFP4
    key_start: Table  # [B, T]
    visible: Table
    position: Table
    candidates: Table  # [split, row of its tile, capacity, 2]: rank and block, the best first
    cutoffs: Table  # [row of the query chunk, 2]: the worst that earlier sweeps chose
    queries: Int
    index_heads: Int
    part_shift: Int  # a block is `parts` of 64 or 128 keys
    parts: Int
    per_block: Long  # reciprocals: of `parts`, and of the block size
    per_position: Long
    local_blocks: Int
    initial_blocks: Int
    first_tile: Int  # of this query chunk
    row_tiles: Int  # in a batch row
    splits: Splits
    capacity: Int
    done: Int  # entries that earlier sweeps chose


class ChooseBlocks(NamedTuple):
    """One warp merges one row's splits. After the last sweep it writes the list."""

    candidates: Table
    cutoffs: Table
    chosen: Table  # [row of the query chunk, top_k], the best first
    chosen_ranks: Address  # the same for their ranks; null like `scores`
    block_indices: Address
    scores: Address  # float32, like the lists; or null
    rows: Int  # in this query chunk, padding included
    tile_rows: Int
    queries: Int
    index_heads: Int
    top_k: Int
    first_tile: Int
    row_tiles: Int
    splits: Splits
    capacity: Int
    done: Int


class ScoreDecode(NamedTuple):
    """A CTA takes a tile of at most DECODE_ROWS and one split of its blocks, a warp a block."""

    cache: Cache
    splits: Splits
    query: Address
    key_start: Table
    visible: Table
    ranks: Address  # [place, tile_tokens, K, stride]
    stride: Int
    first_token: Int  # of this query chunk
    end_token: Int
    tile_tokens: Int
    index_heads: Int
    block_size: Int
