"""The lists of choose_best, for too few rows to fill the GPU. A cluster takes a row.

Each CTA takes a part of it, which stays in L1. For each digit it adds up all CTAs' bins, and so all
find the same cut. A digit has bins of its own, so that one barrier of the cluster is enough for it.
"""

import cutlass
from cutlass import Int32, Int64, cute, range_constexpr

from ..hardware import cluster, cta, ptx
from .choosing import ChoosingKernel
from .params import MAX_TOP_K, PARTS, ROW_MULTIPLE, Choose
from .radix import BINS, Ranks

DIGITS = 4


def _own_part() -> Int32:
    return cute.arch.block_idx()[0] & PARTS - 1


class Kernel(ChoosingKernel):
    """Shared memory: the places that this CTA keeps, their number, and scratch."""

    threads = 256

    @property
    def shared_bytes(self) -> int:
        return 4 * MAX_TOP_K + 16 + BINS + DIGITS * self.bin_bytes

    def bins(self, scratch: Int32, number: Int32 | int) -> Int32:
        return scratch + BINS + number * self.bin_bytes

    def collect(self, address: Int32) -> tuple[list[Int32], list[Int32]]:
        cluster.sync()
        parts = [cluster.load_pair(address, i) for i in range(PARTS)]
        earlier = [[ptx.select(i < _own_part(), x, 0) for x in parts[i]] for i in range(PARTS - 1)]
        counts, before = (
            [sum(x[1:], x[0]) for x in zip(*y, strict=True)] for y in (parts, earlier)
        )
        return counts, before

    @cute.jit
    def run(self, p: Choose) -> None:
        cluster.require(PARTS)
        places, thread = cta.allocate_bytes(self.shared_bytes, 16), ptx.fresh("tid.x")
        counts, scratch = places + 4 * MAX_TOP_K, places + 4 * MAX_TOP_K + 16
        row = ptx.divide(cute.arch.block_idx()[0], PARTS)[0]
        own = self.find_list(p, row)  # the host gives it no `lengths`
        whole = self.ranks(p, row, own)
        for i in range_constexpr(DIGITS):
            self.clear_bins(self.bins(scratch, i))
        each = (
            ptx.divide(whole.size + PARTS * ROW_MULTIPLE - 1, PARTS * ROW_MULTIPLE)[0]
            * ROW_MULTIPLE
        )
        first = cutlass.min(_own_part() * each, whole.size)
        ranks = Ranks(whole.address + 4 * Int64(first), cutlass.min(whole.size - first, each))
        cta.await_earlier_grid(self.arch)
        self.force(p, own, ranks, first)
        cute.arch.sync_threads()
        cut = self.find_cut(ranks, whole.size, p.top_k, 0, scratch)
        count = self.keep(ranks, cut, places, p.top_k, scratch)
        ptx.store_shared(counts, [count])
        cluster.sync()

        lane = cute.arch.lane_idx()
        theirs = cluster.load_pair(counts, lane & PARTS - 1)[0]
        before = cute.arch.warp_redux_sync(ptx.select(lane < _own_part(), theirs, 0), "add")
        total = cute.arch.warp_redux_sync(ptx.select(lane < PARTS, theirs, 0), "add")
        cluster.arrive_after(total)
        for i in cutlass.range(thread, count, self.threads, unroll=1):
            self.write_entry(p, own, whole, before + i, first + ptx.load_shared(places + 4 * i)[0])
        unused = total + _own_part() * self.threads + thread
        for entry in cutlass.range(unused, p.top_k, PARTS * self.threads, unroll=1):
            self.write_entry(p, own, whole, entry, Int32(-1))
        cluster.wait()  # no CTA may end while another reads its count
