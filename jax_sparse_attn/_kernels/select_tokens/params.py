"""The parameters of the kernels that select tokens.

A *column* is one query's one index head. A consumer holds 128, and keys are the products' rows.
"""

from typing import NamedTuple

from ..cache.params import Heads, Pages
from ..params import Address, Int, Table
from ..splits.params import Splits

COLUMNS = 128
CONSUMERS = 3  # in a CTA of the families that have several
SPLIT_MULTIPLE = 128  # keys


class ScoreTokens(NamedTuple):
    """A work item is a tile of a query chunk's tokens, and one split of their keys."""

    query: Address  # [B, T, J, D], with J a power of two from 4 to 64
    weights: Address  # float32 [B, T, J]
    query_scales: Address  # float32 [B, T, J]; this and the other scales may be null
    query_block_scales: Address  # of NVFP4: e4m3 [B, T, J, D / 16]
    query_scale: Address
    key: Address  # [tokens, token_rows, D]
    key_scales: Address  # float32 [tokens, token_rows]
    key_block_scales: Address
    key_scale: Address
    pages: Pages
    token_rows: Int
    heads: Heads
    key_start: Table  # [B, T]
    visible: Table
    ranks: Address  # [token of the query chunk, stride]
    stride: Int
    first_token: Int
    tokens: Int
    head_shift: Int  # log2(J)
    tile_tokens: Int = 0
    tiles: Int = 0
    splits: Splits = Splits()
    work_items: Int = 0  # at most
    least_keys: Int = 0  # in a split
    takes_turns: Int = 0  # if so the consumers hold the same queries, and each takes its own keys
