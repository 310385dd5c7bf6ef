"""Merge the splits of a decode step. Several warps share a row, so that more SMs load it."""

import operator
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..attention import softmax
from ..hardware import cta, ptx
from ..hardware.cta import PerThread
from ..splits.records import SplitTile, find_tile
from .params import MERGED, MERGED_CHANNELS, PARTIAL_BYTES, MergeSplits


def _over_splits(value: Float32, join: Callable[..., Float32]) -> Float32:
    for distance in (8, 16):
        value = join(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


class Kernel(PerThread):
    threads, starts_early, waits_itself = 64, True, True

    @cute.jit
    def run(self, p: MergeSplits) -> None:
        warp = cute.arch.make_warp_uniform(ptx.thread_in_grid() >> 5)
        token, head = self.find_row(p, warp >> p.part_shift)
        while token.tile >= 0:
            if token.count > 1:
                self.merge(p, token, head, warp & (Int32(1) << p.part_shift) - 1)
            warp += cute.arch.grid_dim()[0] * self.threads // 32
            token, head = self.find_row(p, warp >> p.part_shift)
        cta.await_earlier_grid(self.arch)  # even without work, or the next launch would not wait

    def find_row(self, p: MergeSplits, row: Int32) -> tuple[SplitTile, Int32]:
        place = ptx.divide_by(row, p.per_place)
        token = find_tile(p.splits, cutlass.min(place, p.places - 1))
        tile = ptx.select(place < p.places, token.tile, -1)
        return token._replace(tile=tile), row - place * p.heads

    @cute.jit
    def merge(self, p: MergeSplits, token: SplitTile, head: Int32, part: Int32) -> None:
        """Eight lanes take four channels each, of every fourth split."""
        lane, nothing = cute.arch.lane_idx(), Float32(-ptx.INF)
        sinks = p.sinks + 4 * Int64(ptx.divide_by(token.tile, p.per_batch_row) * p.heads + head)
        sink, channel = (
            ptx.load_if(p.sinks != 0, sinks, nothing),
            MERGED_CHANNELS * part + 4 * (lane & 7),
        )
        row_max, sums = Float32(softmax.LOWEST), [Float32(0)] * 5  # four channels, and the weights
        for done in cutlass.range(0, token.count, MERGED, unroll=1):
            first = Int64(token.first * p.heads + head * token.count + done + (lane >> 3))
            left, splits = token.count - done - (lane >> 3), range(0, MERGED, 4)
            lse, address = (
                p.partial_lse + 4 * first,
                p.partials + PARTIAL_BYTES * first + 4 * channel,
            )
            cta.await_earlier_grid(self.arch)
            lses = [ptx.load_if(i < left, lse + 4 * i, nothing) for i in splits]
            parts = [ptx.load_words_if(i < left, address + PARTIAL_BYTES * i) for i in splits]
            new_max = _over_splits(softmax.largest([row_max, *lses]), cute.arch.fmax)
            factor, *weights = [ptx.exp2((x - new_max) * ptx.LOG2_E) for x in (row_max, *lses)]
            values = [[*ptx.unpack(Float32, words), 1.0] for words in parts]
            row_max, sums = (
                new_max,
                [
                    sums[j] * factor + sum([weights[i] * values[i][j] for i in range(MERGED // 4)])
                    for j in range(5)
                ],
            )
        *acc_o, row_sum = [_over_splits(x, operator.add) for x in sums]
        share, log_total = softmax.finish_row(Float32(0), row_sum, sink - row_max)
        row = Int64(token.tile) * p.heads + head
        output = p.output + 2 * ((row * MERGED_CHANNELS << Int64(p.part_shift)) + channel)
        ptx.store_if(lane < 8, output, ptx.pack(self.dtype, [share * x for x in acc_o]))
        ptx.store_if(lane | part == 0, p.lse + 4 * row, [row_max + log_total])
