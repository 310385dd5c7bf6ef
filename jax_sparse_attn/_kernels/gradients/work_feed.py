"""For tcgen05 kernels: two gatherer warps claim work items, announce them and copy their rows."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from ..hardware import gather
from ..hardware.pipeline import Pipeline
from . import work_items
from .params import Plan
from .work_items import WORK_ITEM_BYTES, Row, WorkItem

ROWS, GATHERERS, STAGES = 128, 2, 2  # a gathered tile's, warps, and work items
SHARE = ROWS // GATHERERS
FEED_BYTES = STAGES * WORK_ITEM_BYTES


class WorkFeed(NamedTuple):
    pipeline: Pipeline  # one warp fills it, and each warp that calls `receive` releases it
    address: Int32

    def slot(self, number: Int32) -> Int32:
        return self.address + self.pipeline.stage(number) * WORK_ITEM_BYTES

    def receive(self, number: Int32) -> WorkItem:
        self.pipeline.wait_full(number)
        work_item = work_items.read_work_item(self.slot(number))
        self.pipeline.release(number)
        return work_item


@cute.jit
def claim(
    feed: WorkFeed, plan: Plan, gatherer: Int32, number: Int32, l2_group: Int32
) -> tuple[WorkItem, Int32]:
    """The gatherers' `receive`. It also returns the L2 group to pass next time."""
    if gatherer == 0:
        feed.pipeline.wait_empty(number)
        if cute.arch.lane_idx() == 0:
            l2_group = work_items.claim(plan, l2_group, feed.slot(number))
        feed.pipeline.publish(number)
    return feed.receive(number), l2_group


def gathered_tiles(plan: Plan, work_item: WorkItem) -> Int32:
    return (work_item.pairs * plan.group + ROWS - 1) >> 7


def lane_rows(first: Int32, count: int = SHARE) -> list[Int32]:
    """For each warp tile from row `first` on, the row that this lane describes."""
    return [first + i + (cute.arch.lane_idx() & 15) for i in range(0, count, 16)]


def read_pairs(plan: Plan, work_item: WorkItem, first: Int32) -> list[Row]:
    """Start reading a gatherer's share, which begins at the work item's row `first`."""
    return [work_items.read_pair(plan, work_item, row) for row in lane_rows(first)]


def move_to_rows(plan: Plan, pairs: Sequence[Row], first: Int32) -> list[Row]:
    return [work_items.move_to_row(plan, *x) for x in zip(pairs, lane_rows(first), strict=True)]


def copy_share(
    array: Int64, sources: Sequence[Int32], width: int, tile: Int32, gatherer: Int32
) -> None:
    """Start copying a gatherer's share of a swizzled tile, given `sources` like `lane_rows`."""
    share = 16 * len(sources)
    for i, source in enumerate(sources):
        start = tile + 128 * (gatherer * share + 16 * i)
        gather.gather_swizzled(array, source, width, start, GATHERERS * share)
