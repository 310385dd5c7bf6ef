"""The parameters of the prefill kernels."""

from typing import NamedTuple

from ..cache.params import reads_cache
from ..params import Address, Float, Int, Table, TensorMap

HOLES_SHIFT = 16  # an extent is the keys to load, plus the holes among them shifted by this
RUN_WORDS = 4  # steps, the token after the run, the sequence's first key, unused
SLAB_WORDS = 4  # first key, key-value head, pairs, whether it is its bucket's first slab
ROUND_WORDS = 2  # first tile, first slab


@reads_cache
class PlanTiles(NamedTuple):
    """Splits each tile's lists into steps and strays."""

    block_indices: Address  # [B, T, K, top_k]
    key_start: Table  # [B, T]: the sequence's first row in the keys flattened to [rows, K, H]
    visible: Table  # [B, T]: how many of the sequence's keys the query may see
    runs: Table  # [token, RUN_WORDS], written at each run's first token
    steps: Table  # [token * top_k, step_words], from each run's first token on
    stray_count: Table  # [token]
    strays: Table  # [token, top_k]: buckets
    bucket_size: Table  # [segment, bucket], zero on entry
    bucket_key: Table  # [segment, bucket]: the block's first row in the flattened keys
    queries: Int  # T
    keys: Int  # S
    kv_heads: Int
    top_k: Int
    block_shift: Int  # log2(block_size)
    crew_tokens: Int
    first_tile: Int  # of this pass; the tables count tiles and tokens from here
    head_tiles: Int  # tiles for each batch row and key-value head
    segment_tiles: Int
    crew_quorum: Int  # a crew takes a block that this many of its tokens want ...
    tile_quorum: Int  # ... if the crews that would take it have this many such tokens together


class PlanBuckets(NamedTuple):
    """Gives each bucket its slabs within its segment."""

    bucket_size: Table
    bucket_slab: Table  # [segment, bucket]
    segment_slab: Table  # [segment]: receives the number of slabs
    buckets: Int  # per segment
    crew_tokens: Int


class PlanRounds(NamedTuple):
    """Deals the segments out to rounds whose partial results fit the workspace."""

    segment_slab: Table  # the number of slabs on entry, the first slab on exit
    rounds: Table  # [round_count + 1, ROUND_WORDS]
    segments: Int
    segment_tiles: Int
    round_count: Int
    round_slabs: Int  # a segment's round is its first slab // this; at least a segment's slabs


class PlanSlabs(NamedTuple):
    """Gives each stray its place in a slab."""

    stray_count: Table
    strays: Table  # buckets on entry; on exit slab * rows + the pair's first row
    bucket_size: Table
    bucket_fill: Table  # zero on entry
    bucket_key: Table
    bucket_slab: Table
    segment_slab: Table
    slabs: Table  # [slab, SLAB_WORDS]
    slab_queries: Table  # [slab, crew_tokens]: first row in the queries flattened to [rows, H]
    tokens: Int  # in this pass, padding included
    queries: Int
    kv_heads: Int
    group: Int  # G
    top_k: Int
    crew_tokens: Int
    first_tile: Int
    head_tiles: Int
    segment_tiles: Int


@reads_cache
class AttendStrays(NamedTuple):
    """Writes one partial result for each stray of a round."""

    key_map: TensorMap
    value_map: TensorMap
    query: Address
    partials: Address
    partial_lse: Address  # in units of log2
    this_round: Table  # this round's entry in `rounds`, and then the next one's
    slabs: Table
    slab_queries: Table
    kv_heads: Int
    group: Int
    crew_tokens: Int
    wide_partials: Int  # whether partials are float32
    scale_log2: Float  # scale * log2(e), positive
    scale_factor: Address  # one positive float32 that multiplies it, or null


@reads_cache
class AttendTiles(NamedTuple):
    """Walks the steps of a round's tiles, merges their strays in, and writes the results."""

    query_map: TensorMap
    key_map: TensorMap
    value_map: TensorMap
    sinks: Address  # float32 [B, N]
    output: Address
    lse: Address
    partials: Address
    partial_lse: Address
    visible: Table
    this_round: Table
    tile_counter: Table  # zero on entry
    runs: Table
    steps: Table
    stray_count: Table
    strays: Table
    queries: Int
    kv_heads: Int
    group: Int
    top_k: Int
    crew_tokens: Int
    first_tile: Int
    head_tiles: Int
    wide_partials: Int
    scale_log2: Float
    scale_factor: Address
