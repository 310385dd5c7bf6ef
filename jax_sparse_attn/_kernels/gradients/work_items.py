"""How a key-stationary kernel claims its work items, finds their rows and adds up its results.

A work item is some of a bucket's pairs. Its rows are theirs, G for each, one after another. Work
items are claimed L2 group by L2 group, so that all CTAs work on queries and sums that L2 holds.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute, range_constexpr

from ..hardware import ptx
from .params import L2_GROUP_WORDS, PAIR_WORDS, WORK_ITEM_WORDS, L2Group, Plan

WORK_ITEM_BYTES = 4 * WORK_ITEM_WORDS


class WorkItem(NamedTuple):
    pairs: Int32  # 0 when the kernel is done
    first_pair: Int32
    first_key: Int32  # in the keys flattened to [rows, K, H]
    kv_head: Int32
    keys: Int32  # to load
    batch: Int32
    first_sum: Int32  # the row of the keys' sums that its first key adds to


class Row(NamedTuple):
    """One query head of a pair. The table of pairs holds each one's first row."""

    limit: Int32  # `pack_limit` of the block's keys that it sees; 0 for padding
    query: Int32  # in the queries flattened to [rows, H]
    statistics: Int32
    sums: Int32


def pack_limit(hidden: Int32, visible: Int32) -> Int32:
    """It is at least `unbroken(n)` if the row sees all of the block's first n keys."""
    hidden, visible = cutlass.max(hidden, 0), cutlass.min(visible, 128)
    return ptx.select(hidden == 0, unbroken(visible), hidden << 8) | visible


def unbroken(keys: Int32) -> Int32:
    return keys << 16


def unpack_limit(limit: Int32) -> tuple[Int32, Int32]:
    return limit >> 8 & 255, limit & 255


@cute.jit
def claim(plan: Plan, l2_group: Int32, shared: Int32) -> Int32:
    """Copy the next work item to shared memory, and return its L2 group. Call from one thread."""
    found = Int32(-1)
    while (found < 0) & (l2_group < plan.l2_group_count):
        counters = l2_group * L2_GROUP_WORDS
        count = plan.l2_groups[counters + L2Group.WORK_ITEMS]
        index = cute.arch.atomic_add(
            plan.l2_groups.iterator + (counters + L2Group.CLAIMED), Int32(1)
        )
        found = ptx.select(index < count, l2_group * plan.l2_group_work_items + index, -1)
        l2_group += Int32(index >= count)
    address = ptx.address_of(plan.work_items, found * WORK_ITEM_WORDS)
    halves = [ptx.load_words_if(found >= 0, address + offset) for offset in (0, 16)]
    for i in range_constexpr(2):
        ptx.store_shared(shared + 16 * i, halves[i])
    return l2_group


def read_work_item(shared: Int32) -> WorkItem:
    words = ptx.load_shared(shared, 4) + ptx.load_shared(shared + 16, 4)
    return WorkItem(*map(cute.arch.make_warp_uniform, words[: len(WorkItem._fields)]))


@cute.jit
def visit_together(plan: Plan, shared: Int32, visit: Constexpr) -> None:
    """A whole CTA claims work items until none is left. `visit` must pass a barrier of them all."""
    l2_group, pairs = Int32(0), Int32(1)
    while pairs > 0:
        if cute.arch.thread_idx()[0] == 0:
            l2_group = claim(plan, l2_group, shared)
        cute.arch.sync_threads()
        work_item = read_work_item(shared)
        pairs = work_item.pairs
        if pairs > 0:
            visit(work_item)


def read_pair(plan: Plan, work_item: WorkItem, row: Int32) -> Row:
    """Start reading the pair that holds a work item's row. `move_to_row` completes it."""
    pair = ptx.divide(row, plan.group)[0]
    address = ptx.address_of(plan.pairs, (work_item.first_pair + pair) * PAIR_WORDS)
    return Row(*ptx.load_words_if(pair < work_item.pairs, address))


def move_to_row(plan: Plan, pair: Row, row: Int32) -> Row:
    """Padding gets -1 as each of its rows."""
    head = ptx.select(pair.limit > 0, ptx.divide(row, plan.group)[1], -1)
    return Row(pair.limit, *(first + head for first in pair[1:]))
