"""Merge the splits of a decode step. A warp takes a row, with 32 splits' loads in flight."""

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ..attention import softmax
from ..hardware import cta, ptx
from ..hardware.cta import PerThread
from ..splits.records import SplitTile, find_tile
from .params import MERGED, PARTIAL_BYTES, MergeSplits


class Kernel(PerThread):
    threads, starts_early, waits_itself = 64, True, True

    @cute.jit
    def run(self, p: MergeSplits) -> None:
        row = cute.arch.make_warp_uniform(ptx.thread_in_grid() >> 5)
        token, head = self.find_row(p, row)
        while token.tile >= 0:
            if token.count > 1:
                self.merge(p, token, head)
            row += cute.arch.grid_dim()[0] * self.threads // 32
            token, head = self.find_row(p, row)
        cta.await_earlier_grid(self.arch)  # even without work, or the next launch would not wait

    def find_row(self, p: MergeSplits, row: Int32) -> tuple[SplitTile, Int32]:
        place = ptx.divide_by(row, p.per_place)
        token = find_tile(p.splits, cutlass.min(place, p.places - 1))
        return token._replace(
            tile=ptx.select(place < p.places, token.tile, -1)
        ), row - place * p.heads

    @cute.jit
    def merge(self, p: MergeSplits, token: SplitTile, head: Int32) -> None:
        lane, nothing = cute.arch.lane_idx(), Float32(-ptx.INF)
        sinks = p.sinks + 4 * Int64(ptx.divide_by(token.tile, p.per_batch_row) * p.heads + head)
        sink, live = ptx.load_if(p.sinks != 0, sinks, nothing), 4 * lane < p.head_dim
        row_max, row_sum, acc_o = Float32(softmax.LOWEST), Float32(0), [Float32(0)] * 4
        for done in cutlass.range(0, token.count, MERGED, unroll=1):
            first, left = (
                Int64(token.first * p.heads + head * token.count + done),
                token.count - done,
            )
            lse, address = p.partial_lse + 4 * (first + lane), p.partials + PARTIAL_BYTES * first
            cta.await_earlier_grid(self.arch)
            mine = ptx.load_if(lane < left, lse, nothing)
            parts = [
                ptx.load_words_if(live & (i < left), address + 16 * lane + PARTIAL_BYTES * i)
                for i in range(MERGED)
            ]
            new_max = cute.arch.fmax(mine, row_max)
            for i in range_constexpr(5):
                new_max = cute.arch.fmax(new_max, cute.arch.shuffle_sync_bfly(new_max, 1 << i))
            factor, weight = [ptx.exp2((x - new_max) * ptx.LOG2_E) for x in (row_max, mine)]
            weights = [cute.arch.shuffle_sync(weight, i) for i in range(MERGED)]
            row_max, row_sum = new_max, row_sum * factor + sum(weights)
            acc_o = [
                acc_o[j] * factor
                + sum([weights[i] * parts[i][j].bitcast(Float32) for i in range(MERGED)])
                for j in range(4)
            ]
        share, log_total = softmax.finish_row(Float32(0), row_sum, sink - row_max)
        row = Int64(token.tile) * p.heads + head
        output = p.output + 2 * (row * p.head_dim + 4 * lane)
        ptx.store_if(live, output, ptx.pack(self.dtype, [share * x for x in acc_o]))
        ptx.store_if(lane == 0, p.lse + 4 * row, [row_max + log_total])
