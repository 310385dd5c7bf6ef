"""An exact top-k of one row of ranks, in ascending order of place. A CTA takes a row.

A sample suggests a cut that somewhat more than top_k pass, so that the row is read only once. Those
candidates go to shared memory, where the exact cut is found. If the sample misled, or the row is
short, the exact cut is found on the row itself. Either way gives the same list.
"""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from ..attention.ranks import EMPTY, FORCED, score_of
from ..hardware import cta, ptx
from ..variant import Variant
from . import radix
from .params import ChooseTokens
from .radix import THREADS, Cut, Ranks

CAPACITY = 11 * THREADS  # candidates, with which shared memory stays within every GPU's
SAMPLED = 64  # one rank in so many


class Kernel(ptx.Static):
    threads = THREADS
    ctas_per_sm = 0
    shared_bytes = 8 * CAPACITY + radix.SCRATCH_BYTES

    def __init__(self, variant: Variant) -> None:
        pass

    @cute.jit
    def run(self, p: ChooseTokens) -> None:
        values = cta.allocate_bytes(self.shared_bytes, 16)
        places, scratch = values + 4 * CAPACITY, values + 8 * CAPACITY
        thread, token = ptx.fresh("tid.x"), p.first_token + cute.arch.block_idx()[0]
        row = Ranks(p.ranks + 4 * Int64(cute.arch.block_idx()[0]) * p.stride, p.visible[token])
        radix.clear_bins(scratch)
        if (p.local_tokens | p.initial_tokens) != 0:
            self.force(p, row, p.position[token])
        cute.arch.sync_threads()

        candidates, count = Int32(-1), Int32(0)
        if row.size > CAPACITY:
            candidates = self.find_candidates(p, row, values, places, scratch)
        if candidates >= 0:
            count = self.keep_best(p, Ranks(values, candidates), values, scratch)
        else:
            count = self.keep_best(p, row, values, scratch)
        for entry in cutlass.range(thread, p.top_k, THREADS, unroll=1):
            place, at = Int32(-1), 4 * (Int64(token) * p.top_k + entry)
            if entry < count:
                place = ptx.load_shared(values + 4 * entry)[0]
                if candidates >= 0:
                    place = ptx.load_shared(places + 4 * place)[0]
            ptx.store_if(True, p.token_indices + at, [place])
            if p.scores != 0:
                rank = ptx.load_if(place >= 0, row.address + 4 * Int64(place), Int32(EMPTY))
                ptx.store_if(True, p.scores + at, [score_of(rank)])

    @cute.jit
    def force(self, p: ChooseTokens, row: Ranks, position: Int32) -> None:
        forced = p.initial_tokens + ptx.select(position < 0, 0, p.local_tokens)
        for i in cutlass.range(ptx.fresh("tid.x"), forced, THREADS, unroll=1):
            place = ptx.select(i < p.initial_tokens, i, position - (i - p.initial_tokens))
            address = row.address + 4 * Int64(place)
            rank = ptx.load_if(Uint32(place) < Uint32(row.size), address, Int32(EMPTY))
            ptx.store_if(rank != EMPTY, address, [FORCED])

    @cute.jit
    def guess_cut(self, p: ChooseTokens, row: Ranks, values: Int32, scratch: Int32) -> Cut:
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
        cut = radix.find_cut(Ranks(values, samples), wanted, 8, scratch)
        return Cut(cut.rank, ptx.select(cut.ties > 0, p.top_k, 0))

    @cute.jit
    def find_candidates(
        self, p: ChooseTokens, row: Ranks, values: Int32, places: Int32, scratch: Int32
    ) -> Int32:
        """Return their number, or -1 if they are too few or too many."""
        cut = self.guess_cut(p, row, values, scratch)
        count = radix.keep(row, cut, places, Int32(CAPACITY), False, scratch)
        count = ptx.select(
            (count <= CAPACITY) & ((count >= p.top_k) | (cut.rank == EMPTY)), count, -1
        )
        for first in cutlass.range(4 * ptx.fresh("tid.x"), count, 4 * THREADS, unroll=1):
            ptx.store_shared(
                values + 4 * first, _read_listed(row, places + 4 * first, count - first)
            )
        cute.arch.sync_threads()
        return count

    def keep_best(self, p: ChooseTokens, ranks: Ranks, places: Int32, scratch: Int32) -> Int32:
        cut = radix.find_cut(ranks, p.top_k, 0, scratch)
        return radix.keep(ranks, cut, places, p.top_k, isinstance(ranks.address, Int32), scratch)


def _read_listed(row: Ranks, places: Int32, count: Int32) -> list[Int32]:
    listed = enumerate(ptx.load_shared(places, 4))
    return [ptx.load_if(i < count, row.address + 4 * Int64(x), Int32(EMPTY)) for i, x in listed]
