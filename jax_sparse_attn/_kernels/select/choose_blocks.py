"""Merge the splits' sorted candidates, and in the end sort the list. One warp takes one row."""

import functools

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute, range_constexpr

from ..attention.ranks import EMPTY, score_of
from ..hardware import ptx
from ..hardware.cta import PerThread
from ..splits.records import SplitTile, find_tile
from .params import MAX_SPLITS, ChooseBlocks
from .ranking import locate_tile

Candidate = tuple[Int32, Int32]  # a rank, and its block


class Kernel(PerThread):
    @cute.jit
    def run(self, p: ChooseBlocks) -> None:
        slot, lane = cute.arch.make_warp_uniform(ptx.thread_in_grid() >> 5), cute.arch.lane_idx()
        index, within = ptx.divide(slot, p.tile_rows)
        tile = locate_tile(p, index, p.tile_rows)
        if (slot < p.rows) & (tile.first_row + within < tile.end_row):
            count = cutlass.min(p.capacity, p.top_k - p.done)
            rank, block = self.merge(p, find_tile(p.splits, index), within, count)
            row = Int64(tile.batch_token) * p.index_heads + tile.first_row + within
            output = p.block_indices + row * (4 * p.top_k)
            if count == p.top_k:
                self.write_held(p, rank, block, output)
            else:
                if lane < count:
                    at = slot * p.top_k + p.done + lane
                    p.chosen[at] = block
                    ptx.store_if(p.scores != 0, p.chosen_ranks + 4 * Int64(at), [rank])
                ptx.store_if(lane == count - 1, ptx.address_of(p.cutoffs, 2 * slot), [rank, block])
                cute.arch.sync_warp()
                if p.done + count == p.top_k:
                    self.write_sorted(p, slot * p.top_k, output)

    @cute.jit
    def write_held(self, p: ChooseBlocks, rank: Int32, block: Int32, output: Int64) -> None:
        """A whole list, of which lane i holds an entry. Each -1 gets its own place at the end."""
        lane, place = cute.arch.lane_idx(), Int32(0)
        order = ptx.select((block < 0) | (lane >= p.top_k), 2**31 - 32 + lane, block)
        for first in cutlass.range(0, p.top_k, 16, unroll=1):
            for i in range_constexpr(16):
                place += Int32(cute.arch.shuffle_sync(order, first + i) < order)
        ptx.store_if(lane < p.top_k, output + 4 * place, [block])
        at = p.scores + (output - p.block_indices) + 4 * place
        ptx.store_if((lane < p.top_k) & (p.scores != 0), at, [score_of(rank)])

    @cute.jit
    def merge(
        self, p: ChooseBlocks, splits: SplitTile, row: Int32, count: Int32
    ) -> tuple[Int32, Int32]:
        """Lane i returns the i-th best."""
        lane, stride = cute.arch.lane_idx(), p.tile_rows * p.capacity
        first = splits.first * stride + row * p.capacity
        rank, block = self.read(p, first + lane, (splits.count == 1) & (lane < count))
        if splits.count > 32:
            rank, block = self.walk(p, first, splits.count, count, MAX_SPLITS)
        elif splits.count > 1:
            rank, block = self.walk(p, first, splits.count, count, 32)
        return rank, block

    @cute.jit
    def walk(
        self, p: ChooseBlocks, first: Int32, splits: Int32, count: Int32, most: Constexpr
    ) -> Candidate:
        """A lane walks its own split, and every 32nd from there."""
        lane, stride = cute.arch.lane_idx(), p.tile_rows * p.capacity
        rank, block = Int32(EMPTY), Int32(-1)
        ats = [first + (lane + i) * stride for i in range(0, most, 32)]
        heads = [self.read(p, at, lane + 32 * i < splits) for i, at in enumerate(ats)]
        for place in cutlass.range(count, unroll=1):
            best, chosen = self.best(heads)
            rank = ptx.select(lane == place, best, rank)
            block = ptx.select(lane == place, chosen, block)
            ats, heads = self.advance(p, ats, heads, (chosen >= 0) & (place + 1 < count), chosen)
        return rank, block

    def best(self, heads: list[Candidate]) -> Candidate:
        rank = cute.arch.warp_redux_sync(
            functools.reduce(cutlass.max, (rank for rank, _ in heads)), "max"
        )
        blocks = [ptx.select(own == rank, block, 2**31 - 1) for own, block in heads]
        return rank, cute.arch.warp_redux_sync(functools.reduce(cutlass.min, blocks), "min")

    def advance(
        self, p: ChooseBlocks, ats: list[Int32], heads: list[Candidate], more: Boolean, block: Int32
    ) -> tuple[list[Int32], list[Candidate]]:
        """Replace the head that has this block."""
        won = [more & (own == block) for _, own in heads]
        ats = [at + Int32(yes) for at, yes in zip(ats, won, strict=True)]
        addresses = [ptx.address_of(p.candidates, 2 * at) for at in ats]
        return ats, [
            (ptx.load_if(yes, at, head[0]), ptx.load_if(yes, at + 4, head[1]))
            for yes, at, head in zip(won, addresses, heads, strict=True)
        ]

    def read(self, p: ChooseBlocks, at: Int32, present: Boolean) -> Candidate:
        rank, block = ptx.load_words_if(present, ptx.address_of(p.candidates, 2 * at), 2)
        return ptx.select(present, rank, EMPTY), ptx.select(present, block, -1)

    @cute.jit
    def write_sorted(self, p: ChooseBlocks, first: Int32, output: Int64) -> None:
        """Without a sign, -1 comes last."""
        for entry in range(cute.arch.lane_idx(), p.top_k, 32):
            block, place = p.chosen[first + entry], Int32(0)
            for i in cutlass.range(p.top_k, unroll=8):
                other = p.chosen[first + i]
                place += Int32((Uint32(other) < Uint32(block)) | (other == block) & (i < entry))
            ptx.store_if(True, output + 4 * place, [block])
            if p.scores != 0:
                rank = ptx.load_if(True, p.chosen_ranks + 4 * Int64(first + entry), Int32(0))
                at = output - p.block_indices + 4 * place
                ptx.store_if(True, p.scores + at, [score_of(rank)])
