"""Merge the splits of a decode step. One warp takes one row, with all loads in flight at once."""

from cutlass import Float32, Int64, cute, range_constexpr

from ..attention import softmax
from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import MAX_SPLITS, MergeSplits


class Kernel(PerThread):
    threads = 64

    @cute.jit
    def run(self, p: MergeSplits) -> None:
        row, lane = ptx.divide(ptx.thread_in_grid(), 32)
        live, first = (row < p.rows) & (4 * lane < p.head_dim), Int64(row) * p.splits
        address, nothing = p.partial_lse + 4 * (first + lane), Float32(-ptx.INF)
        mine = ptx.load_if((row < p.rows) & (lane < p.splits), address, nothing)
        token, head = ptx.divide(row, p.heads)
        sinks = p.sinks + 4 * Int64(ptx.divide(token, p.queries)[0] * p.heads + head)
        sink = ptx.load_if((row < p.rows) & (p.has_sinks != 0), sinks, nothing)
        address = p.partials + 4 * (first * p.head_dim + 4 * lane)
        parts = [
            ptx.load_words_if(live & (i < p.splits), address + 4 * i * p.head_dim)
            for i in range(MAX_SPLITS)
        ]
        row_max = cute.arch.fmax(mine, softmax.LOWEST)
        for i in range_constexpr(5):
            row_max = cute.arch.fmax(row_max, cute.arch.shuffle_sync_bfly(row_max, 1 << i))
        weight = ptx.exp2((mine - row_max) * ptx.LOG2_E)
        weights = [cute.arch.shuffle_sync(weight, i) for i in range(MAX_SPLITS)]
        share, log_total = softmax.finish_row(Float32(0), sum(weights), sink - row_max)
        acc_o = [
            share * sum([weights[i] * parts[i][j].bitcast(Float32) for i in range(MAX_SPLITS)])
            for j in range(4)
        ]
        output = p.output + 2 * (Int64(row) * p.head_dim + 4 * lane)
        ptx.store_if(live, output, ptx.pack(self.dtype, acc_o))
        ptx.store_if(live & (lane == 0), p.lse + 4 * Int64(row), [row_max + log_total])
