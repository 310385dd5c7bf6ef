"""The third backward kernel: add dS.T @ Q + P.T @ dO to the float32 sums of the listed tokens.

Those additions bound it, and run three times as fast within L2. So the grid takes one slice of the
channels and one split of the lists for all queries, and then the next. Lists that are split come
sorted, so a split covers about the same keys for every query. A CTA holds a query's slice of Q and
dO. Each warp takes 16 entries at a time, and sums over all heads before it adds. A family supplies
the products.
"""

from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute

from ..hardware import cta, fragments, ptx
from ..hardware.swizzle import chunk_offset, swizzled_tile, transposed
from ..variant import Variant
from . import d_scores, producer
from .params import HEADS, MATRIX_BYTES, VALUE_DIM, Tokens, slice_channels
from .producer import TokenKernel, WorkItem, counts

MAX_GROUPS = 2


class KeySumsKernel(TokenKernel):
    ctas_per_sm = 0
    threads: int

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.channels, self.entries = slice_channels(self.head_dim), self.threads // 2
        self.tile_bytes = 2 * 2 * HEADS * self.channels  # a group's Q, above its dO
        self.shared_bytes = MAX_GROUPS * self.tile_bytes

    def first_entry(self) -> Int32:
        """This warp's, among the CTA's `entries`."""
        return 16 * cta.warp_number()

    def empty_sums(self, state: Any, products: Int32) -> Any:
        """What the next two methods take, after so many calls of `add_group`."""
        raise NotImplementedError

    def add_group(self, sums: Any, left: list[Int32], right: cute.Tensor, group: Int32) -> None:
        raise NotImplementedError

    def flush(self, p: Tokens, sums: Any, rows: list[Int32], first_channel: Int32) -> None:
        raise NotImplementedError

    @cute.jit
    def walk(self, p: Tokens, tiles: Int32, state: Any) -> None:
        part, slot = ptx.divide(cute.arch.block_idx()[0], p.slots)
        part, split = ptx.divide(part, p.splits)
        work_item = WorkItem(p.first_slot + slot, split, Int32(0))
        begin, length = split * p.split_entries, p.top_k_lengths[work_item.token]
        end = cute.arch.make_warp_uniform(cutlass.min(length, begin + p.split_entries))
        first_channel, offset = part * self.channels, self.first_entry()
        for group in cutlass.range(p.head_groups, unroll=1):
            heads = work_item._replace(first_head=HEADS * group)
            self.copy_slices(p, heads, first_channel, tiles + group * self.tile_bytes)
        cute.arch.cp_async_commit_group()
        left = self.read_left(p, slot, Int32(0), begin + offset, end)
        if const_expr(self.dtype is Float16):
            self.boost_d_outputs(p, tiles, ptx.load_factor(p.boosts, work_item.batch(p)))
        cute.arch.cp_async_wait_group(0)
        ptx.fence_async_proxy()
        cute.arch.sync_threads()

        first, lap = begin, Int32(0)
        while first < end:
            entry, lane = first + offset, cute.arch.lane_idx()
            first += self.entries
            ahead = [work_item.entry(p, first + i + lane, end) for i in range(0, self.entries, 32)]
            row = entry + (lane >> 2)
            tokens = [work_item.entry(p, row + 8 * half, end) for half in fragments.HALVES]
            sums = self.empty_sums(state, lap * p.head_groups)
            for group in cutlass.range(p.head_groups, unroll=1):
                address = tiles + group * self.tile_bytes
                tile = swizzled_tile(self.dtype, address, 2 * HEADS, self.channels)
                self.add_group(sums, left, transposed(tile), group)
                more = group + 1 < p.head_groups
                following = ptx.select(more, entry, entry + self.entries)
                left = self.read_left(p, slot, ptx.select(more, group + 1, 0), following, end)
            first_key = work_item.batch(p) * p.keys
            rows = [ptx.select(counts(p, x), first_key + x, -1) for x in tokens]
            self.flush(p, sums, rows, first_channel)
            lap += 1
            if ~cute.arch.vote_any_sync(_any_counts(p, ahead)):
                first = producer.skip_ignored(p, work_item, first + self.entries, end)
                first = ptx.select(first < end, first & -64, end)
                left = self.read_left(p, slot, Int32(0), first + offset, end)

    def own_chunks(self, tile: Int32) -> Iterator[tuple[Int32, Int32, Int32]]:
        """Of a tile of heads, each 16 bytes that this thread copies: head, channel and address."""
        row, chunk = ptx.divide(ptx.fresh("tid.x"), 8)
        for first in range(0, HEADS, self.threads // 8):
            for panel in range(self.channels // 64):
                at = tile + chunk_offset(2 * HEADS, row, chunk + 8 * panel) + 128 * first
                yield first + row, 64 * panel + 8 * chunk, at

    def copy_slices(
        self, p: Tokens, work_item: WorkItem, first_channel: Int32, tile: Int32
    ) -> None:
        for i, (array, width) in enumerate(((p.query, self.head_dim), (p.d_output, VALUE_DIM))):
            for head, channel, target in self.own_chunks(tile + 128 * HEADS * i):
                source = ptx.select(first_channel + channel < width, work_item.row(p, head), -1)
                producer.copy_rows(
                    array + 2 * (first_channel + channel), source, width, target, 0, 1
                )

    @cute.jit
    def boost_d_outputs(self, p: Tokens, tiles: Int32, boost: Float32) -> None:
        """P @ dO is added to dS @ Q, which has the boost. P has no room for it."""
        if boost != 1.0:
            cute.arch.cp_async_wait_group(0)
            for group in cutlass.range(p.head_groups, unroll=1):
                self.multiply_own_chunks(tiles + group * self.tile_bytes + 128 * HEADS, boost)

    def multiply_own_chunks(self, tile: Int32, factor: Float32) -> None:
        addresses = [address for _, _, address in self.own_chunks(tile)]
        for address, words in [(address, ptx.load_shared(address, 4)) for address in addresses]:
            values = [value * factor for value in ptx.unpack(self.dtype, words)]
            ptx.store_shared(address, ptx.pack(self.dtype, values))

    def read_left(
        self, p: Tokens, slot: Int32, group: Int32, entry: Int32, end: Int32
    ) -> list[Int32]:
        """dS and P of 16 entries. Those that do not count hold anything, and are not added."""
        source = d_scores.address(p, slot * p.head_groups + group, entry)
        later = d_scores.after(source, Int32(self.entries)) + 112 * ptx.fresh("laneid")
        ptx.prefetch_if(entry + self.entries < end, later)
        matrices = (source + i * MATRIX_BYTES for i in range(8))
        return [word for at in matrices for word in ptx.load_words_if(entry < end, at, 4, ".cs")]


def _any_counts(p: Tokens, entries: list[Int32]) -> cutlass.Boolean:
    found = counts(p, entries[0])
    for entry in entries[1:]:
        found |= counts(p, entry)
    return found
