"""The parameters of the kernels for few queries."""

from typing import NamedTuple

from ..cache.params import Cache
from ..params import Address, Float, Int, Long, Table

WARPS = 4
MAX_SPLITS = 32


class AttendDecode(NamedTuple):
    """One CTA takes 16 query heads of one token, and one split of its list."""

    cache: Cache
    query: Address
    block_indices: Address
    key_start: Table
    visible: Table
    sinks: Address
    output: Address
    lse: Address
    partials: Address  # float32 [row, split, H], written instead; null for one split
    partial_lse: Address  # [row, split]
    per_batch_row: Long  # reciprocals of the number of CTAs for one of these
    per_token: Long
    per_list: Long
    per_warp_tile: Long
    kv_heads: Int
    group: Int
    top_k: Int
    block_shift: Int
    splits: Int
    has_sinks: Int
    scale_log2: Float
    scale_factor: Address


class MergeSplits(NamedTuple):
    """One warp merges one row's splits."""

    partials: Address
    partial_lse: Address
    sinks: Address
    output: Address
    lse: Address
    rows: Int
    queries: Int
    heads: Int
    head_dim: Int
    splits: Int
    has_sinks: Int
