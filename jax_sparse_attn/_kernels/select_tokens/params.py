"""The parameters of the kernels that select tokens.

A *column* is one query's one index head. A consumer holds 128, and keys are the products' rows.
"""

from typing import NamedTuple

from ..cache.params import Pages
from ..params import Address, Int, Table

COLUMNS = 128
CONSUMERS = 3  # in a CTA of the families that have several
SPLIT_MULTIPLE = 128  # keys
ROW_MULTIPLE = 1024  # ranks, which a warp reads at a time
MAX_TOP_K = 8192
PARTS = 8  # of a row, in choose_in_parts


class ScoreTokens(NamedTuple):
    """A work item is a tile of a query chunk's tokens, and one split of their keys."""

    query: Address  # [B, T, J, D], with J a power of two from 4 to 64
    weights: Address  # float32 [B, T, J]
    query_scales: Address  # float32 [B, T, J]; this and the other scales may be null
    query_scale: Address
    key: Address  # [rows, D]
    key_scales: Address  # float32 [rows]
    key_scale: Address
    pages: Pages
    key_start: Table  # [B, T]
    visible: Table
    ranks: Address  # [token of the query chunk, stride]
    stride: Int
    first_token: Int
    tokens: Int
    head_shift: Int  # log2(J)
    tile_tokens: Int
    tiles: Int
    splits: Int
    split_keys: Int
    takes_turns: Int  # if so the consumers hold the same queries, and each takes its own keys


class ChooseTokens(NamedTuple):
    """One CTA, or a cluster of PARTS, takes one token's ranks."""

    ranks: Address
    visible: Table
    position: Table
    token_indices: Address  # [B, T, top_k]
    scores: Address  # float32 [B, T, top_k], or null
    stride: Int
    first_token: Int
    top_k: Int
    local_tokens: Int
    initial_tokens: Int
