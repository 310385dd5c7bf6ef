"""Add up the tiles' keys, and give each tile its share of the splits. One thread takes one tile."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from ..hardware import cta, ptx
from ..hardware.cta import PerThread
from .params import LONG, RECORD_BYTES, PlanSplits

WARPS = 32


def _store(condition: Boolean, table: Int64, index: Int32, words: list[Int32]) -> None:
    ptx.store_if(condition, table + RECORD_BYTES * Int64(index), words)


def _warp_sum(value: Float32) -> Float32:
    for i in range(5):
        value += cute.arch.shuffle_sync_bfly(value, 1 << i)
    return value


class Kernel(PerThread):
    threads, shared_bytes, starts_early = 32 * WARPS, 8 * WARPS, True

    @cute.jit
    def run(self, p: PlanSplits) -> None:
        scratch, thread = cta.allocate_bytes(self.shared_bytes, 16), cute.arch.thread_idx()[0]
        total = self.all_keys(p, scratch + 4 * WARPS)
        splits, places, compact = Int32(0), Int32(0), p.splits.lengths != 0
        for first in cutlass.range(0, p.tiles, self.threads, unroll=1):
            tile = first + thread
            count = self.count(p, tile, total)
            before, added = cta.prefix_sum(count, scratch, WARPS)
            listed = ptx.select(compact, Int32(count > 0), Int32(tile < p.tiles))
            earlier, more = cta.prefix_sum(listed, scratch, WARPS)
            record = [tile, splits + before, count, places + earlier]
            _store((listed != 0) & (record[3] < p.places), p.splits.by_place, record[3], record)
            self.write_splits(p, record)
            splits, places = splits + added, places + more
        for unused in cutlass.range(splits + thread, p.records, self.threads, unroll=1):
            _store(Boolean(True), p.splits.by_number, unused, [Int32(-1)] * 4)
        for unused in cutlass.range(places + thread, p.places, self.threads, unroll=1):
            _store(Boolean(True), p.splits.by_place, unused, [Int32(-1)] * 4)

    @cute.jit
    def keys(self, p: PlanSplits, tile: Int32) -> tuple[Float32, Boolean]:
        """Those that its spans see, and whether it has tokens."""
        batch, position = ptx.divide(p.first_tile + tile, p.row_tiles)
        last_row = cutlass.min((position + 1) * p.tile_rows, p.queries * p.heads) - 1
        begin = batch * p.queries + ptx.divide(position * p.tile_rows, p.heads)[0]
        length = batch * p.queries + ptx.divide(last_row, p.heads)[0] + 1 - begin
        if tile < p.tiles:
            length = ptx.load_optional(p.splits.lengths, begin, length)
        else:
            length = Int32(0)
        total, longest, start = Float32(0), Int32(0), Int32(-1)
        for token in cutlass.range(begin, begin + length, unroll=4):
            own, keys = p.key_start[token], cutlass.min(p.visible[token], p.most_keys)
            total += Float32(ptx.select(own != start, longest, 0))
            longest, start = cutlass.max(keys, ptx.select(own != start, 0, longest)), own
        return total + Float32(longest), length > 0

    @cute.jit
    def all_keys(self, p: PlanSplits, scratch: Int32) -> Float32:
        own = Float32(0)
        for tile in cutlass.range(cute.arch.thread_idx()[0], p.tiles, self.threads, unroll=1):
            own += self.keys(p, tile)[0]
        ptx.store_shared(scratch + 4 * cta.warp_number(), [_warp_sum(own)])
        cute.arch.sync_threads()
        return _warp_sum(ptx.load_shared(scratch + 4 * cute.arch.lane_idx(), 1, Float32)[0])

    def count(self, p: PlanSplits, tile: Int32, total: Float32) -> Int32:
        """Rounded down, so that the last wave does not spill into another."""
        keys, has_tokens = self.keys(p, tile)
        waves = Int32(total / Float32(p.wave * p.least_keys * LONG))
        waves = cutlass.min(cutlass.max(waves, 1), p.waves)
        share = keys * Float32(p.wave * waves) * 1.00001 / cute.arch.fmax(total, 1.0)
        share = cute.arch.fmin(share, keys / Float32(p.least_keys))
        fewest = ptx.select(keys > 0.0, 1, ptx.select(has_tokens, p.fewest, 0))
        return cutlass.max(cutlass.min(Int32(share), p.most), fewest)

    @cute.jit
    def write_splits(self, p: PlanSplits, record: list[Int32]) -> None:
        """A thread writes its tile's first splits, and its warp the rest."""
        for i in range_constexpr(4):
            live = (i < record[2]) & (record[1] + i < p.records)
            _store(live, p.splits.by_number, record[1] + i, [record[0], Int32(i), *record[2:]])
        lanes = cute.arch.vote_ballot_sync(record[2] > 4)
        while lanes != 0:
            lane = Int32(cute.arch.bfind(cutlass.Uint32(lanes & -lanes)))
            tile, first, count, place = [cute.arch.shuffle_sync(x, lane) for x in record]
            for number in cutlass.range(4 + cute.arch.lane_idx(), count, 32, unroll=1):
                at = first + number
                _store(at < p.records, p.splits.by_number, at, [tile, number, count, place])
            lanes &= lanes - 1
