"""Merge the pieces of the lists that are not whole.

A warp takes 128 channels of a row. Where lists have few pieces it takes more, since finding and
weighing them would take longer than adding them.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, range_constexpr

from ..attention import softmax
from ..hardware import ptx
from ..hardware.cta import PerThread
from . import work_items
from .params import MERGE_LOADS, MergePieces

Vectors = list[list[Int32]]  # a thread's, of one piece


def _warp_max(value: Float32) -> Float32:
    for i in range(5):
        value = cute.arch.fmax(value, cute.arch.shuffle_sync_bfly(value, 1 << i))
    return value


def _read(merge: MergePieces, addresses: list[Int64], first: Int32, count: Int32) -> list[Vectors]:
    stride = Int64(4 * merge.tokens.heads * merge.value_dim)
    numbers = [first + i for i in range(MERGE_LOADS // len(addresses))]
    return [[ptx.load_words_if(i < count, at + i * stride) for at in addresses] for i in numbers]


def _add(sums: list[Float32], parts: list[Vectors], first: Int32, weight: Float32) -> list[Float32]:
    """The last of `sums` is that of the weights. Lane i has the `weight` of piece i."""
    for i, part in enumerate(parts):
        own = cute.arch.shuffle_sync(weight, first + i)
        values = [word.bitcast(Float32) for vector in part for word in vector]
        sums = [x + own * y for x, y in zip(sums, [*values, 1.0], strict=True)]
    return sums


class Kernel(PerThread):
    threads, starts_early = 128, True

    @cute.jit
    def run(self, merge: MergePieces) -> None:
        if merge.vectors == 4:
            self.merge_row(merge, 4)
        elif merge.vectors == 2:
            self.merge_row(merge, 2)
        else:
            self.merge_row(merge, 1)

    @cute.jit
    def merge_row(self, merge: MergePieces, vectors: Constexpr) -> None:
        p, pieces, lane = merge.tokens, merge.tokens.pieces, cute.arch.lane_idx()
        row, thread = ptx.divide(ptx.thread_in_grid(), merge.value_dim // (4 * vectors))
        number, head = ptx.divide(row, p.heads)
        if pieces.whole + number < p.slots:
            first = ptx.divide(number * pieces.period, pieces.share)[0]
            last = ptx.divide(number * pieces.period + p.padded_top_k - 1, pieces.share)[0]
            count = last + 1 - first
            source = Int64((first + number) * p.heads + head)
            vector = (thread - lane) * vectors + lane  # its first; the others follow every 32
            address = pieces.outputs + 4 * source * merge.value_dim + 16 * vector
            addresses = [address + 512 * i for i in range(vectors)]
            parts = _read(merge, addresses, Int32(0), count)

            work_item, nothing = work_items.whole_list(p, pieces.whole + number), Float32(-ptx.INF)
            target = work_item.row(p, head)
            at, sink = 4 * (source + lane * p.heads), work_item.sink(p, target)
            lse = ptx.load_if(lane < count, pieces.lse + at, nothing)
            largest = _warp_max(ptx.load_if(lane < count, pieces.max_logits + at, nothing))
            row_max = _warp_max(cute.arch.fmax(lse, softmax.LOWEST))
            weight = ptx.exp2((lse - row_max) * ptx.LOG2_E)

            sums = _add([Float32(0)] * (4 * vectors + 1), parts, Int32(0), weight)
            for piece in cutlass.range(len(parts), count, len(parts), unroll=1):
                sums = _add(sums, _read(merge, addresses, piece, count), piece, weight)
            share, log_total = softmax.finish_row(Float32(0), sums[-1], sink - row_max)
            words = ptx.pack(self.dtype, [value * share for value in sums[:-1]])
            channel = (vector >> 2) * 16 + 2 * (vector & 3)
            output = p.output + 2 * (Int64(target) * merge.value_dim + channel)
            for i in range_constexpr(len(words)):
                ptx.store_if(True, output + 256 * (i // 2) + 16 * (i % 2), [words[i]])
            ptx.store_if(thread == 0, p.lse + 4 * Int64(target), [row_max + log_total])
            ptx.store_if(thread == 0, p.max_logits + 4 * Int64(target), [largest])
