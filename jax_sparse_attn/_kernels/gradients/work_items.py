"""How a key-stationary kernel claims its items, finds their rows and adds up its results.

An item is some of a bucket's pairs. Its rows are theirs, G for each, one after another. Items are
claimed segment by segment, so that all blocks work on queries and sums that L2 holds.
"""

from typing import Any, NamedTuple

from cutlass import Int32, cute, range_constexpr

from ..hardware import ptx
from .params import ITEM_WORDS, PAIR_WORDS, SEGMENT_WORDS, Segment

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


def read_pair(p: Any, item: Item, row: Int32) -> Row:
    """Start reading the pair that holds an item's row. `move_to_row` completes it."""
    pair = ptx.divide(row, p.group)[0]
    address = ptx.address_of(p.pairs, (item.first_pair + pair) * PAIR_WORDS)
    return Row(*ptx.load_words_if(pair < item.pairs, address))


def move_to_row(p: Any, pair: Row, row: Int32) -> Row:
    """Padding gets -1 as each of its rows."""
    head = ptx.select(pair.limit > 0, ptx.divide(row, p.group)[1], -1)
    return Row(pair.limit, *(first + head for first in pair[1:]))
