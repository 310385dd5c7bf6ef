"""How a key-stationary kernel claims its items, finds their rows and adds up its results.

An item is some of a bucket's pairs. Its rows are theirs, G for each, one after another. Items are
claimed segment by segment, so that all blocks work on queries and sums that L2 holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..signatures.backward import (
    BUCKET_WORDS,
    ITEM_WORDS,
    PAIR_WORDS,
    SEGMENT_WORDS,
    Bucket,
    Segment,
)
from . import ptx
from .fragments import HALVES, row_values
from .partials import first_vector

ITEM_BYTES = 4 * ITEM_WORDS


class Item(NamedTuple):
    pairs: Int32  # 0 when the kernel is done
    first_pair: Int32
    first_key: Int32  # in the keys flattened to [rows, K, H]
    kv_head: Int32
    keys: Int32  # to load
    first_key_slot: Int32
    bucket: Int32
    turn: Int32  # among its bucket's items


class Row(NamedTuple):
    """One query head of a pair. The table of pairs holds each one's first row."""

    limit: Int32  # it sees this many keys from the block's first; 0 for padding
    query: Int32  # in the queries flattened to [rows, H]
    statistics: Int32
    sums: Int32


@cute.jit
def claim(p: Any, segment: Int32, shared: Int32) -> Int32:
    """Copy the next item to shared memory, and return its segment. Call from one thread."""
    found = Int32(-1)
    while (found < 0) & (segment < p.segment_count):
        counters = segment * SEGMENT_WORDS
        count = p.segments[counters + Segment.ITEMS]
        index = cute.arch.atomic_add(p.segments.iterator + (counters + Segment.CLAIMED), Int32(1))
        found = ptx.select(index < count, segment * p.segment_items + index, -1)
        segment += Int32(index >= count)
    address = ptx.address_of(p.items, found * ITEM_WORDS)
    halves = [ptx.load_words_if(found >= 0, address + offset) for offset in (0, 16)]
    for i in range_constexpr(2):
        ptx.store_shared(shared + 16 * i, halves[i])
    return segment


def read_item(shared: Int32) -> Item:
    words = ptx.load_shared(shared, 4) + ptx.load_shared(shared + 16, 4)
    return Item(*map(cute.arch.make_warp_uniform, words))


@cute.jit
def claim_together(p: Any, segment: Int32, shared: Int32) -> tuple[Item, Int32]:
    """`claim` for a whole block, which must pass another barrier before it calls this again."""
    if cute.arch.thread_idx()[0] == 0:
        segment = claim(p, segment, shared)
    cute.arch.sync_threads()
    return read_item(shared), segment


def key_rows(item: Item, first_key: Int32) -> list[Int32]:
    """For `add_rows`: the key slots of the strip at the block's `first_key`."""
    keys = [first_key + (ptx.fresh("laneid") >> 2) + 8 * half for half in HALVES]
    return [ptx.select(key < item.keys, item.first_key_slot + key, -1) for key in keys]


def read_pair(p: Any, item: Item, row: Int32) -> Row:
    """Start reading the pair that holds an item's row. `move_to_row` completes it."""
    pair = ptx.divide(row, p.group)[0]
    address = ptx.address_of(p.pairs, (item.first_pair + pair) * PAIR_WORDS)
    return Row(*ptx.load_words_if(pair < item.pairs, address))


def move_to_row(p: Any, pair: Row, row: Int32) -> Row:
    """Padding gets -1 as each of its rows."""
    head = ptx.select(pair.limit > 0, ptx.divide(row, p.group)[1], -1)
    return Row(pair.limit, *(first + head for first in pair[1:]))


@cute.jit
def add_rows(
    array: Int64,
    sums: cute.Tensor,
    rows: Sequence[Int32],
    head_dim: Constexpr,
    first_channel: Any,
    how: Constexpr,
) -> None:
    """Add each half to its row of float32 sums, unless that is negative.

    `how` is "vectors" or "scalars", as for `ptx.add`, or "store" to overwrite the row.
    """
    for half in range_constexpr(2):
        address = first_vector(array, rows[half], 4 * head_dim) + 8 * first_channel
        values = row_values(sums, half)
        if rows[half] >= 0:
            for i in range_constexpr(0, len(values), 4):
                if const_expr(how == "store"):
                    ptx.store_if(True, address + 32 * i, values[i : i + 4], ".cs")
                else:
                    ptx.add(address + 32 * i, values[i : i + 4], how == "vectors")


@cute.jit
def add_query_rows(
    p: Any,
    sums: cute.Tensor,
    rows: Sequence[Int32],
    head_dim: Constexpr,
    first_channel: Any,
    how: Constexpr,
) -> None:
    if p.deterministic != 0:
        add_rows(p.query_sums, sums, rows, head_dim, first_channel, "store")
    else:
        add_rows(p.query_sums, sums, rows, head_dim, first_channel, how)


@cute.jit
def flush_keys(
    p: Any,
    item: Item,
    first_key: Int32,
    sums: Sequence[tuple[Int64, cute.Tensor]],
    warps: Constexpr,
    how: Constexpr,
) -> None:
    """Each of `warps` warps adds its strip of keys, from the block's `first_key`, to each array.

    For repeatable results a bucket's items take turns. An item waits only for those claimed
    before it, which are running, so this cannot deadlock.
    """
    flushes = ptx.address_of(p.buckets, item.bucket * BUCKET_WORDS + Bucket.FLUSHES)
    waiting = Boolean(p.deterministic != 0)
    while waiting:
        done = ptx.asm("ld.acquire.gpu.global.b32 $0, [$1];", flushes, outputs=[Int32])[0]
        waiting = cute.arch.vote_any_sync(done < item.turn * warps)
    rows = key_rows(item, first_key)
    for i in range_constexpr(len(sums)):
        add_rows(*sums[i], rows, 2 * cute.size(sums[i][1]), 0, how)
    if p.deterministic != 0:
        ptx.asm("fence.acq_rel.gpu;")
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            ptx.asm("red.release.gpu.global.add.s32 [$0], 1;", flushes)
