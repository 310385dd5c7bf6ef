"""An exact top-k of one row of ranks, in ascending order of place. A CTA takes a row.

A sample suggests a cut that somewhat more than top_k pass, so that the row is read only once. Those
candidates go to shared memory, where the exact cut is found. If the sample misled, or the row is
short, the exact cut is found on the row itself. Either way gives the same list.
"""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from ..attention.ranks import EMPTY
from ..hardware import cta, ptx
from .choosing import ChoosingKernel, List
from .params import Choose
from .radix import BINS, Cut, Ranks

THREADS = 1024
CAPACITY = 11 * THREADS  # candidates, with which shared memory stays within every GPU's
SAMPLED = 64  # one rank in so many


class Kernel(ChoosingKernel):
    threads = THREADS

    @property
    def shared_bytes(self) -> int:
        return 8 * CAPACITY + BINS + self.bin_bytes

    @cute.jit
    def run(self, p: Choose) -> None:
        values, index = cta.allocate_bytes(self.shared_bytes, 16), cute.arch.block_idx()[0]
        own = self.find_list(p, index)
        row = self.ranks(p, index, own)
        cta.await_earlier_grid(self.arch)
        if own.token >= 0:
            self.choose(p, own, row, values)

    @cute.jit
    def choose(self, p: Choose, own: List, row: Ranks, values: Int32) -> None:
        places, scratch = values + 4 * CAPACITY, values + 8 * CAPACITY
        self.clear_bins(self.bins(scratch, 0))
        self.force(p, own, row, Int32(0))
        cute.arch.sync_threads()

        candidates, count = Int32(-1), Int32(0)
        if row.size > CAPACITY:
            candidates = self.find_candidates(p, row, values, places, scratch)
        if candidates >= 0:
            count = self.keep_best(p, Ranks(values, candidates), values, scratch)
        else:
            count = self.keep_best(p, row, values, scratch)
        for entry in cutlass.range(ptx.fresh("tid.x"), p.top_k, THREADS, unroll=1):
            place = Int32(-1)
            if entry < count:
                place = ptx.load_shared(values + 4 * entry)[0]
                if candidates >= 0:
                    place = ptx.load_shared(places + 4 * place)[0]
            self.write_entry(p, own, row, entry, place)

    @cute.jit
    def guess_cut(self, p: Choose, row: Ranks, values: Int32, scratch: Int32) -> Cut:
        """It aims four standard deviations past top_k. A sample lies anywhere in its stride."""
        samples = cutlass.min(cutlass.max(row.size // SAMPLED, THREADS), CAPACITY)
        stride = ptx.divide(row.size, samples)[0]
        for i in cutlass.range(ptx.fresh("tid.x"), samples, THREADS, unroll=1):
            jitter = (
                Int32(Uint32(i) * Uint32(0x9E3779B1) >> 20) * cutlass.min(stride, 1 << 19) >> 12
            )
            rank = ptx.load_if(True, row.address + 4 * Int64(i * stride + jitter), Int32(0))
            ptx.store_shared(values + 4 * i, [rank])
        cute.arch.sync_threads()
        expected = Float32(p.top_k) / Float32(stride)
        wanted = Int32(expected + 4.0 * cute.math.sqrt(expected, fastmath=True)) + 4
        cut = self.find_cut(Ranks(values, samples), samples, wanted, 8, scratch)
        return Cut(cut.rank, ptx.select(cut.ties > 0, p.top_k, 0))

    @cute.jit
    def find_candidates(
        self, p: Choose, row: Ranks, values: Int32, places: Int32, scratch: Int32
    ) -> Int32:
        """Return their number, or -1 if they are too few or too many."""
        cut = self.guess_cut(p, row, values, scratch)
        count = self.keep(row, cut, places, Int32(CAPACITY), scratch)
        count = ptx.select(
            (count <= CAPACITY) & ((count >= p.top_k) | (cut.rank == EMPTY)), count, -1
        )
        for first in cutlass.range(ptx.fresh("tid.x"), count, 4 * THREADS, unroll=1):
            _fetch_listed(row, places, values, [first + i * THREADS for i in range(4)], count)
        cute.arch.sync_threads()
        return count

    def keep_best(self, p: Choose, ranks: Ranks, places: Int32, scratch: Int32) -> Int32:
        cut = self.find_cut(ranks, ranks.size, p.top_k, 0, scratch)
        return self.keep(ranks, cut, places, p.top_k, scratch)


def _fetch_listed(
    row: Ranks, places: Int32, values: Int32, entries: list[Int32], count: Int32
) -> None:
    """Entries past the count repeat the last."""
    entries = [cutlass.min(entry, count - 1) for entry in entries]
    listed = [row.address + 4 * Int64(ptx.load_shared(places + 4 * entry)[0]) for entry in entries]
    for entry, rank in zip(entries, [ptx.load_if(True, x, Int32(0)) for x in listed], strict=True):
        ptx.store_shared(values + 4 * entry, [rank])
