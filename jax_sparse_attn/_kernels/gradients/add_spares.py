"""Add spare sums to the keys'. One thread takes 16 bytes of a row, in all of a bucket's spares."""

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, AddSpares

AHEAD = 4  # spares that are read at a time


def _address(p: AddSpares, row: Int32, vector: Int32) -> Int64:
    in_pair = 128 * (vector >> 2) + 64 * (row & 1) + 16 * (vector & 3)
    return p.sums + Int64(row >> 1) * (8 * p.head_dim) + in_pair


class Kernel(PerThread):
    @cute.jit
    def run(self, p: AddSpares) -> None:
        row, vector = ptx.divide(ptx.thread_in_grid(), p.head_dim >> 2)
        bucket, key = (
            p.spare_buckets[row >> p.block_shift] - 1,
            row & (Int32(1) << p.block_shift) - 1,
        )
        words = ptx.address_of(p.buckets, bucket * BUCKET_WORDS)
        name, pairs, keys, _ = ptx.load_words_if(bucket >= 0, words)
        if key < keys:
            target, spares = (
                _address(p, name - 1 + key, vector),
                ptx.divide(pairs - 1, p.work_item_pairs)[0],
            )
            total = ptx.unpack(Float32, ptx.load_words_if(True, target))
            for first in cutlass.range(0, spares, AHEAD, unroll=1):
                rows = [p.first_spare + row + (first + i << p.block_shift) for i in range(AHEAD)]
                sources = [_address(p, own, vector) for own in rows]
                parts = [ptx.load_words_if(first + i < spares, sources[i]) for i in range(AHEAD)]
                for i in range_constexpr(AHEAD):
                    total = [total[j] + parts[i][j].bitcast(Float32) for j in range(4)]
                    ptx.store_if(first + i < spares, sources[i], [0] * 4)
            ptx.store_if(True, target, total)
