"""Work items of the token-sparse kernels, and the warpgroup that gathers their rows.

A stage of the pipeline is a swizzled tile of 32 rows: query heads, or a chunk's tokens. Entries
that do not count become zeros and are never read. Each stage comes with two words: which of its
entries count, and where in the list the next chunk starts, or -1 after the work item's last. A work
item's first chunk is always sent, and the others only if some entry counts.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute, range_constexpr

from ..hardware import fragments, ptx
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_after_copies, copy_arrivals
from ..hardware.swizzle import chunk_offset, swizzled_tile
from ..variant import Variant
from .params import CHUNK, HEADS, Tokens

GATHERERS = copy_arrivals(WARPGROUP) + WARPGROUP  # arrivals that fill a stage: copies, and stores
READERS = 2 * WARPGROUP  # arrivals that free one
SEARCHED = 8  # chunks at a time, in the search for an entry that counts


class WorkItem(NamedTuple):
    token: Int32  # in [B, T] flattened
    split: Int32
    first_head: Int32

    def batch(self, p: Tokens) -> Int32:
        return ptx.divide(self.token, p.queries)[0]

    def row(self, p: Tokens, head: Int32) -> Int32:
        """Of a head of the group, in [B, T, N] flattened; -1 if there is no such head."""
        head += self.first_head
        return ptx.select(head < p.heads, self.token * p.heads + head, -1)

    def rows(self, p: Tokens, first: Int32) -> list[Int32]:
        """For each half of the warp tile at the group's head `first`."""
        return [self.row(p, first + (ptx.fresh("laneid") >> 2) + 8 * h) for h in fragments.HALVES]

    def entry_address(self, p: Tokens, entry: Int32) -> Int64:
        return p.token_indices + 4 * (Int64(self.token) * p.top_k + entry)

    def entry(self, p: Tokens, entry: Int32, end: Int32) -> Int32:
        """The list's entry, or -1 from `end` on."""
        return ptx.load_if(entry < end, self.entry_address(p, entry), Int32(-1))


def locate_work_item(p: Tokens, index: Int32) -> WorkItem:
    """A token's groups are neighbours, so that they share its rows in L2."""
    rest, group = ptx.divide(index, p.head_groups)
    token, split = ptx.divide(rest, p.splits)
    return WorkItem(p.first_slot + token, split, HEADS * group)


def work_item_range(p: Tokens) -> tuple[Int32, Int32, Int32]:
    """The work items of this CTA of a persistent grid."""
    return cute.arch.block_idx()[0], p.slots * p.splits * p.head_groups, cute.arch.grid_dim()[0]


def counts(p: Tokens, entry: Int32) -> Boolean:
    return Uint32(entry) < Uint32(p.keys)


def prefetch_list(p: Tokens, work_item: WorkItem) -> None:
    """A chunk is published only once the next one's entries are known, so bring those to L2."""
    first = work_item.split * p.split_entries + CHUNK * ptx.fresh("laneid")
    ptx.prefetch_if(first < p.top_k, work_item.entry_address(p, first))


@cute.jit
def skip_ignored(p: Tokens, work_item: WorkItem, first: Int32, end: Int32) -> Int32:
    """The first place in the list from `first` on whose entry counts, or `end`. For a warp."""
    found = end
    while first < found:
        lane = ptx.fresh("laneid")
        ahead = first + CHUNK * (SEARCHED + lane)  # a line for each lane
        ptx.prefetch_if(ahead < end, work_item.entry_address(p, ahead))
        address, left, nearest = work_item.entry_address(p, first + lane), end - first - lane, end
        for i in range_constexpr(CHUNK * (SEARCHED - 1), -1, -CHUNK):
            entry = ptx.load_if(i < left, address + 4 * i, Int32(-1))
            nearest = ptx.select(counts(p, entry), i, nearest)
        found = cutlass.min(first + lane + nearest, end)
        found = cute.arch.warp_redux_sync(found, "min")
        first += CHUNK * SEARCHED
    return found


def rescaled(p: Tokens) -> Tokens:
    """The parameters, with any traced factor in both scales."""
    scale, scale_log2 = (ptx.times_factor(x, p.scale_factor) for x in (p.scale, p.scale_log2))
    return p._replace(scale=scale, scale_log2=scale_log2)


def copy_rows(
    array: Int64, row: Int32, width: int, target: Int32, panel_rows: int, panels: int
) -> None:
    """Eight threads start copying `panels` of a row of `width` channels, or zeros for -1."""
    source = array + Int64(row) * (2 * width)
    for panel in range(panels):
        ptx.copy_async_if(row >= 0, target + 128 * panel_rows * panel, source + 128 * panel)


class Feed(NamedTuple):
    pipeline: Pipeline
    tiles: Int32
    words: Int32

    def read_words(self, turn: Int32) -> tuple[Int32, Int32]:
        counted, following = ptx.load_shared(self.words + 8 * self.pipeline.stage(turn), 2)
        return counted, cute.arch.make_warp_uniform(following)

    def read(self, turn: Int32) -> tuple[Int32, Boolean]:
        """Which entries count, and whether the chunk is the last."""
        counted, following = self.read_words(turn)
        return counted, following < 0


class TokenKernel(ptx.Static):
    ctas_per_sm = 1

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.stage_bytes = 2 * CHUNK * self.head_dim

    def stage(self, feed: Feed, turn: Int32) -> Int32:
        return feed.tiles + feed.pipeline.stage(turn) * self.stage_bytes

    def chunk(self, feed: Feed, turn: Int32, first: Int32 | int, channels: int) -> cute.Tensor:
        """Some channels of a stage."""
        return swizzled_tile(
            self.dtype, self.stage(feed, turn) + 2 * CHUNK * first, CHUNK, channels
        )

    def copy_heads(
        self,
        p: Tokens,
        work_item: WorkItem,
        array: Int64,
        width: int,
        first: int,
        tile: Int32,
        rows: int,
    ) -> None:
        """The warpgroup starts copying `rows` of the heads, from `first` on, to a tile."""
        row, chunk = ptx.divide(ptx.fresh("tid.x") & 127, 8)
        for i in range(0, rows, 16):
            target = tile + chunk_offset(rows, row, chunk) + 128 * i
            copy_rows(
                array + 16 * chunk,
                work_item.row(p, first + row + i),
                width,
                target,
                rows,
                width // 64,
            )

    def gather_heads(
        self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem, array: Int64, width: int
    ) -> Int32:
        """Send a work item's heads through two stages, and return the next turn."""
        for i in range(2):
            feed.pipeline.wait_empty(turn + i)
            self.copy_heads(
                p, work_item, array, width, CHUNK * i, self.stage(feed, turn + i), CHUNK
            )
            arrive_after_copies(feed.pipeline.full(turn + i))
            feed.pipeline.publish(turn + i)
        return turn + 2

    def await_heads(self, feed: Feed, turn: Int32, first_row: Int32) -> Int32:
        """Wait for the one of the two stages that holds a warp tile, and return its address."""
        feed.pipeline.wait_full(turn + (first_row >> 5))
        return self.stage(feed, turn + (first_row >> 5))

    def read_heads(self, tile: Int32, first_row: Int32, channels: range) -> list[Int32]:
        """A warp tile as a left operand."""
        lane = ptx.fresh("laneid")
        row, upper = first_row & 16 | lane & 15, lane >> 4
        offsets = [
            chunk_offset(CHUNK, row, k // 8 % 8 + upper) + k // 64 * 128 * CHUNK for k in channels
        ]
        return [word for offset in offsets for word in ptx.load_matrices(tile + offset)]

    def release_heads(self, feed: Feed, turn: Int32, first_row: Int32) -> None:
        """Only two warps read such a stage."""
        feed.pipeline.release(turn + (first_row >> 5), READERS // 2)

    @cute.jit
    def gather_chunks(self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem) -> Int32:
        """Send the chunks, and return the next turn. Lane i reads entry i, a chunk ahead."""
        uniform = cute.arch.make_warp_uniform
        first = work_item.split * p.split_entries
        entry = work_item.entry(p, first + cute.arch.lane_idx(), p.top_k)
        end = uniform(cutlass.min(p.top_k_lengths[work_item.token], first + p.split_entries))
        first_key = uniform(p.key_row[work_item.batch(p)]) * p.keys
        while first >= 0:
            lane = ptx.fresh("laneid")
            source = ptx.select((first + lane < end) & counts(p, entry), first_key + entry, -1)
            first += CHUNK
            entry = work_item.entry(p, first + lane, end)
            feed.pipeline.wait_empty(turn)
            self.copy_tokens(p, source, self.stage(feed, turn))
            arrive_after_copies(feed.pipeline.full(turn))
            counted = cute.arch.vote_ballot_sync(source >= 0)
            if first >= end:
                first = Int32(-1)
            elif ~cute.arch.vote_any_sync(counts(p, entry)):
                first = skip_ignored(p, work_item, first + CHUNK, end)
                first = ptx.select(first < end, first & -CHUNK, -1)
                entry = work_item.entry(
                    p, first + ptx.fresh("laneid"), ptx.select(first < 0, -1, end)
                )
            ptx.store_shared(feed.words + 8 * feed.pipeline.stage(turn), [counted, first])
            feed.pipeline.publish(turn)
            turn += 1
        return turn

    def copy_tokens(self, p: Tokens, source: Int32, tile: Int32) -> None:
        row, chunk = ptx.divide(ptx.fresh("tid.x") & 127, 8)
        for i in (0, 16):
            target = tile + chunk_offset(CHUNK, row, chunk) + 128 * i
            token = cute.arch.shuffle_sync(source, row + i)
            copy_rows(
                p.key_value + 16 * chunk, token, self.head_dim, target, CHUNK, self.head_dim // 64
            )
