"""Number the slabs within each segment, bucket by bucket. One block scans one segment."""

from cutlass import Int32, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import ptx
from ..variant import Variant
from .params import PlanBuckets

WARPS = 8


class Kernel:
    threads = 32 * WARPS
    blocks_per_sm = 0
    shared_bytes = 4 * WARPS

    def __init__(self, variant: Variant) -> None:
        pass

    @cute.jit
    def run(self, p: PlanBuckets) -> None:
        thread, segment = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        warp_totals = SmemAllocator().allocate_tensor(Int32, cute.make_layout(WARPS))
        total = Int32(0)
        for first in range(0, p.buckets, self.threads):
            inside, bucket = first + thread < p.buckets, segment * p.buckets + first + thread
            pairs = ptx.load_if(inside, ptx.address_of(p.bucket_size, bucket), Int32(0))
            slabs = ptx.divide(pairs + p.crew_tokens - 1, p.crew_tokens)[0]
            before, warp_total = ptx.warp_prefix_sum(slabs)
            warp_totals[thread >> 5] = warp_total
            cute.arch.sync_threads()
            before += total
            for warp in range_constexpr(WARPS):
                before += ptx.select(warp < thread >> 5, warp_totals[warp], 0)
                total += warp_totals[warp]
            cute.arch.sync_threads()
            if inside:
                p.bucket_slab[bucket] = before
        if thread == 0:
            p.segment_slab[segment] = total
