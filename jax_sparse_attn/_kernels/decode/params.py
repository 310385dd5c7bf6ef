"""The parameters of the kernels for few queries."""

from typing import NamedTuple

from ..attention.params import Lists
from ..cache.params import Cache, Pages
from ..params import Address, Float, Int, Long, Table
from ..splits.params import Splits

WARPS = 4
MERGED, MERGED_CHANNELS = 32, 32  # the splits that a warp takes at a time, and its channels
CLUSTERS = (16, 8, 4)
CLUSTER_ARCHS = ("sm_90a", "sm_100f", "sm_103a")  # those that allow clusters of 16
PARTIAL_BYTES = 512  # of a row, whatever H


class AttendDecode(NamedTuple):
    """One CTA takes 16 query heads of one token, and one split of its list. A tile is a token."""

    cache: Cache
    small_pages: Pages  # if they are smaller than a piece; the cache then has none
    splits: Splits
    cluster_shift: Int  # 0; or log2 of a list's splits, if they are a cluster and merge themselves
    query: Address
    lists: Lists
    key_start: Table
    visible: Table
    sinks: Address
    output: Address
    lse: Address
    partials: Address  # float32; [N, splits, 128] for each token that has several
    partial_lse: Address  # [N, splits]
    per_batch_row: Long  # reciprocals: of T, and of the CTAs for a split and for a key-value head
    per_split: Long
    per_head: Long
    kv_heads: Int
    group: Int
    top_k: Int
    block_shift: Int
    scale_log2: Float
    scale_factor: Address


class MergeSplits(NamedTuple):
    """A warp merges some channels of one row's splits at a time."""

    splits: Splits
    partials: Address
    partial_lse: Address
    sinks: Address
    output: Address
    lse: Address
    places: Int
    per_place: Long  # reciprocals of N and of T
    per_batch_row: Long
    heads: Int
    part_shift: Int  # log2 of the warps for a row
