"""Number the gathered tiles of each L2 group, bucket by bucket. One CTA scans one group."""

from cutlass import Int32, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..hardware import ptx
from ..variant import Variant
from .params import PlanBuckets

WARPS = 8


class Kernel:
    threads = 32 * WARPS
    ctas_per_sm = 0
    shared_bytes = 4 * WARPS

    def __init__(self, variant: Variant) -> None:
        pass

    @cute.jit
    def run(self, p: PlanBuckets) -> None:
        thread, l2_group = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        warp_totals = SmemAllocator().allocate_tensor(Int32, cute.make_layout(WARPS))
        total = Int32(0)
        for first in range(0, p.buckets, self.threads):
            inside, bucket = first + thread < p.buckets, l2_group * p.buckets + first + thread
            pairs = ptx.load_if(inside, ptx.address_of(p.bucket_size, bucket), Int32(0))
            gathered_tiles = ptx.divide(pairs + p.consumer_tokens - 1, p.consumer_tokens)[0]
            before, warp_total = ptx.warp_prefix_sum(gathered_tiles)
            warp_totals[thread >> 5] = warp_total
            cute.arch.sync_threads()
            before += total
            for warp in range_constexpr(WARPS):
                before += ptx.select(warp < thread >> 5, warp_totals[warp], 0)
                total += warp_totals[warp]
            cute.arch.sync_threads()
            if inside:
                p.bucket_gathered_tile[bucket] = before
        if thread == 0:
            p.l2_group_gathered_tile[l2_group] = total
