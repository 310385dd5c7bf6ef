"""The parameters of the kernels that choose a row's best ranks."""

from typing import NamedTuple

from ..params import Address, Int, Long, Table
from ..splits.params import Splits

ROW_MULTIPLE = 1024  # ranks, which a warp reads at a time
MAX_TOP_K = 8192
PARTS = 8  # of a row, in choose_in_parts


class Choose(NamedTuple):
    """One CTA, or a cluster of PARTS, takes one row: a token's ranks for one of its lists."""

    ranks: Address  # [place, tile_tokens, heads, stride]
    splits: Splits  # only for tiles that have `lengths`
    visible: Table
    position: Table
    lists: Address  # [B, T, heads, top_k]
    scores: Address  # float32, like the lists; or null
    stride: Int
    first_token: Int
    heads: Int
    per_token: Long  # reciprocals: of the rows for a token and for a tile, and of a rank's keys
    per_tile: Long
    per_rank: Long
    tile_tokens: Int
    top_k: Int
    local: Int  # forced ranks
    initial: Int
