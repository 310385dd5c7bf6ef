"""Merge the splits' sorted candidates, and in the end sort the list. One warp takes one row."""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..attention.lists import list_address
from ..attention.ranks import EMPTY, score_of
from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import ChooseBlocks
from .ranking import locate_tile


class Kernel(PerThread):
    @cute.jit
    def run(self, p: ChooseBlocks) -> None:
        slot, lane = ptx.divide(ptx.thread_in_grid(), 32)
        index, within = ptx.divide(slot, p.tile_rows)
        tile = locate_tile(p, index, p.tile_rows)
        if (slot < p.rows) & (tile.first_row + within < tile.end_row):
            count = cutlass.min(p.capacity, p.top_k - p.done)
            rank, block = self.merge(p, slot, count)
            if lane < count:
                at = slot * p.top_k + p.done + lane
                p.chosen[at] = block
                ptx.store_if(p.scores != 0, p.chosen_ranks + 4 * Int64(at), [rank])
            ptx.store_if(lane == count - 1, ptx.address_of(p.cutoffs, 2 * slot), [rank, block])
            cute.arch.sync_warp()
            if p.done + count == p.top_k:
                row = Int64(tile.batch_token) * p.index_heads + tile.first_row + within
                self.write_sorted(p, slot * p.top_k, list_address(p, row))

    @cute.jit
    def merge(self, p: ChooseBlocks, slot: Int32, count: Int32) -> tuple[Int32, Int32]:
        """Lane i returns the i-th best. It walks split i, and lower splits have lower blocks."""
        lane = cute.arch.lane_idx()
        at = slot * p.splits * p.capacity + lane * ptx.select(p.splits == 1, 1, p.capacity)
        rank, block = self.read(p, at, lane < ptx.select(p.splits == 1, count, p.splits))
        if p.splits > 1:
            head_rank, head_block = rank, block
            for place in range(count):
                best = cute.arch.warp_redux_sync(head_rank, "max")
                ties = cute.arch.vote_ballot_sync(head_rank == best)
                winner = Int32(cute.arch.bfind(Uint32(ties & -ties)))
                rank = ptx.select(lane == place, best, rank)
                block = ptx.select(lane == place, cute.arch.shuffle_sync(head_block, winner), block)
                if lane == winner:
                    at += 1
                    head_rank, head_block = self.read(p, at, place + 1 < count)
        return rank, block

    def read(self, p: ChooseBlocks, at: Int32, present: cutlass.Boolean) -> tuple[Int32, Int32]:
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
