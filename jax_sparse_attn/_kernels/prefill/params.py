"""The parameters of the prefill kernels."""

from typing import NamedTuple

from ..attention.params import Lists
from ..cache.params import Cache, Pages
from ..params import Address, Float, Int, Table, TensorMap

HOLES_SHIFT = 16  # an extent is the keys to load, plus the holes among them shifted by this
HAS_EDGE = -(2**31)  # and plus this if a window starts within the block
SPAN_WORDS = 4  # steps, the token after the span, the sequence's first key, the most hidden keys
GATHERED_TILE_WORDS = 4  # first key, key-value head, pairs, whether it is its bucket's first
ROUND_WORDS = 2  # first tile, first gathered tile


class PlanTiles(NamedTuple):
    """Splits each tile's lists into steps and strays.

    Without lists, a span's steps are consecutive blocks. Only the first is written, with the keys
    that the span sees in place of its extent, and top_k is 1.
    """

    pages: Pages
    lists: Lists
    key_start: Table  # [B, T]: the sequence's first row in the keys flattened to [rows, K, H]
    visible: Table  # [B, T]: how many of the sequence's keys the query may see
    spans: Table  # [token, SPAN_WORDS], written at each span's first token
    steps: Table  # [token * top_k, step_words], from each span's first token on
    stray_count: Table  # [token]
    strays: Table  # [token, top_k]: buckets
    bucket_size: Table  # [L2 group, bucket], zero on entry
    bucket_key: Table  # the same: 1 + the block's first row in the flattened keys
    only_round: (
        Table  # `rounds` and then `tile_counter`, where there are no strays to plan; or null
    )
    queries: Int  # T
    row_stride: Int  # keys from a batch row's first to the next one's
    buckets: Int  # per L2 group
    hashes: Int  # whether they are fewer than a batch row's blocks
    kv_heads: Int
    top_k: Int
    block_shift: Int  # log2(block_size)
    consumer_tokens: Int
    first_tile: Int  # of this query chunk; the tables count tiles and tokens from here
    head_tiles: Int  # tiles for each batch row and key-value head
    l2_group_tiles: Int
    consumer_quorum: Int  # a consumer takes a block that this many of its tokens want ...
    tile_quorum: Int  # ... if the consumers that would take it have this many such tokens together


class PlanBuckets(NamedTuple):
    """Gives each bucket its gathered tiles within its L2 group."""

    bucket_size: Table
    bucket_gathered_tile: Table  # [L2 group, bucket]
    l2_group_gathered_tile: Table  # [L2 group]: zero on entry; receives their number
    buckets: Int  # per L2 group
    consumer_tokens: Int


class PlanRounds(NamedTuple):
    """Deals the L2 groups out to rounds whose partial results fit the workspace."""

    l2_group_gathered_tile: Table  # the number of them on entry, the first on exit
    rounds: Table  # [round_count + 1, ROUND_WORDS]
    l2_groups: Int
    l2_group_tiles: Int
    round_count: Int
    round_gathered_tiles: Int  # an L2 group's round is its first gathered tile // this


class PlanSlabs(NamedTuple):
    """Gives each stray its place in a gathered tile."""

    stray_count: Table
    strays: Table  # buckets on entry; on exit gathered tile * rows + the pair's first row
    bucket_size: Table
    bucket_fill: Table  # zero on entry
    bucket_key: Table
    bucket_gathered_tile: Table
    l2_group_gathered_tile: Table
    gathered_tiles: Table  # [gathered tile, GATHERED_TILE_WORDS]
    gathered_tile_queries: Table  # [gathered tile, consumer_tokens]: each pair's first query row
    tokens: Int  # in this query chunk, padding included
    queries: Int
    kv_heads: Int
    group: Int  # G
    top_k: Int
    consumer_tokens: Int
    first_tile: Int
    head_tiles: Int
    l2_group_tiles: Int


class AttendStrays(NamedTuple):
    """Writes one partial result for each stray of a round."""

    cache: Cache
    query: Address
    partials: Address
    partial_lse: Address  # in units of log2
    this_round: Table  # this round's entry in `rounds`, and then the next one's
    gathered_tiles: Table
    gathered_tile_queries: Table
    group: Int
    consumer_tokens: Int
    wide_partials: Int  # whether partials are float32
    scale_log2: Float  # scale * log2(e), positive
    scale_factor: Address  # one positive float32 that multiplies it, or null


class AttendTiles(NamedTuple):
    """Walks the steps of a round's tiles, merges their strays in, and writes the results."""

    cache: Cache
    query_map: TensorMap
    query: Address
    sinks: Address  # float32 [B, N], or null
    output: Address
    lse: Address
    partials: Address
    partial_lse: Address
    visible: Table
    hidden: Address
    this_round: Table
    tile_counter: Table  # zero on entry
    spans: Table
    steps: Table
    stray_count: Table
    strays: Table
    queries: Int
    kv_heads: Int
    group: Int
    top_k: Int
    consumer_tokens: Int
    first_tile: Int
    head_tiles: Int
    is_dense: Int  # there are no lists
    wide_partials: Int
    scale_log2: Float
    scale_factor: Address
