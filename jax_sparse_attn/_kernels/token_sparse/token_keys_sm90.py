"""The third backward kernel: add dS.T @ Q + P.T @ dO to the float32 sums of the listed tokens.

Those additions bound it, and run three times as fast within L2. So the grid takes one slice of the
channels and one split of the lists for all queries, and then the next. Lists that are split come
sorted, so a split covers about the same keys for every query. A CTA of one warpgroup holds a
query's slice of Q and dO, and walks 64 entries at a time, summing over all heads before it adds.
"""

import cutlass
from cutlass import Int32, cute

from ..gradients import accumulate
from ..hardware import cta, fragments, ptx, wgmma
from ..hardware.swizzle import chunk_offset, swizzled_tile, transposed
from ..variant import Variant
from . import producer
from .params import HEADS, MATRIX_BYTES, VALUE_DIM, Tokens, slice_channels
from .producer import TokenKernel, WorkItem, counts

ENTRIES = 64
MAX_GROUPS = 2


class Kernel(TokenKernel):
    threads = 128
    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.channels = slice_channels(self.head_dim)
        self.tile_bytes = 2 * 2 * HEADS * self.channels  # a group's Q, above its dO
        self.shared_bytes = MAX_GROUPS * self.tile_bytes

    @cute.jit
    def run(self, p: Tokens) -> None:
        tiles = cta.allocate_bytes(self.shared_bytes, 1024)
        part, slot = ptx.divide(cute.arch.block_idx()[0], p.slots)
        part, split = ptx.divide(part, p.splits)
        work_item, first_channel = (
            WorkItem(p.first_slot + slot, split, Int32(0)),
            part * self.channels,
        )
        begin, length = split * p.split_entries, p.top_k_lengths[work_item.token]
        end = cute.arch.make_warp_uniform(cutlass.min(length, begin + p.split_entries))
        for group in cutlass.range(p.head_groups, unroll=1):
            heads = work_item._replace(first_head=HEADS * group)
            self.copy_slices(p, heads, first_channel, tiles + group * self.tile_bytes)
        cute.arch.cp_async_commit_group()
        offset = 16 * cta.warp_number()
        d_scores = self.read_d_scores(p, slot, Int32(0), begin + offset, end)
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()
        cute.arch.sync_threads()

        first = begin
        while first < end:
            entry, lane = first + offset, cute.arch.lane_idx()
            first += ENTRIES
            ahead = [work_item.entry(p, first + i + lane, end) for i in (0, 32)]
            row = entry + (lane >> 2)
            tokens = [work_item.entry(p, row + 8 * half, end) for half in fragments.HALVES]
            sums = fragments.zeros(self.channels)
            for group in cutlass.range(p.head_groups, unroll=1):
                tile = swizzled_tile(
                    self.dtype, tiles + group * self.tile_bytes, 2 * HEADS, self.channels
                )
                wgmma.start(sums, d_scores, transposed(tile), accumulate=True)
                wgmma.wait()
                more = group + 1 < p.head_groups
                following = ptx.select(more, group + 1, 0), ptx.select(more, entry, entry + ENTRIES)
                d_scores = self.read_d_scores(p, slot, *following, end)
            first_key = work_item.batch(p) * p.keys
            rows = [ptx.select(counts(p, x), first_key + x, -1) for x in tokens]
            accumulate.add_rows(p.key_sums, sums, rows, self.head_dim, first_channel, "vectors")
            if ~cute.arch.vote_any_sync(counts(p, ahead[0]) | counts(p, ahead[1])):
                first = producer.skip_ignored(p, work_item, first + ENTRIES, end)
                first = ptx.select(first < end, first & -ENTRIES, end)
                d_scores = self.read_d_scores(p, slot, Int32(0), first + offset, end)

    def copy_slices(
        self, p: Tokens, work_item: WorkItem, first_channel: Int32, tile: Int32
    ) -> None:
        row, chunk = ptx.divide(ptx.fresh("tid.x"), 8)
        for i, (array, width) in enumerate(((p.query, self.head_dim), (p.d_output, VALUE_DIM))):
            for first in range(0, HEADS, 16):
                for panel in range(self.channels // 64):
                    channel = first_channel + 64 * panel
                    source = ptx.select(channel < width, work_item.row(p, first + row), -1)
                    target = (
                        tile
                        + chunk_offset(2 * HEADS, row, chunk + 8 * panel)
                        + 128 * (i * HEADS + first)
                    )
                    producer.copy_rows(
                        array + 2 * channel + 16 * chunk, source, width, target, 0, 1
                    )

    def read_d_scores(
        self, p: Tokens, slot: Int32, group: Int32, entry: Int32, end: Int32
    ) -> list[Int32]:
        """Entries that do not count hold anything; their rows are not added."""
        source = producer.d_scores_address(p, slot * p.head_groups + group, entry)
        later = producer.d_scores_address(p, slot * p.head_groups + group, entry + ENTRIES)
        ptx.prefetch_if(entry + ENTRIES < end, later + 112 * ptx.fresh("laneid"))
        return [
            w
            for i in range(8)
            for w in ptx.load_words_if(entry < end, source + i * MATRIX_BYTES, 4, ".cs")
        ]
