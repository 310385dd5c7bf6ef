"""Number the gathered tiles of each L2 group. A CTA takes some of its buckets, in order."""

from cutlass import Int32, cute

from ..hardware import cta, ptx
from ..hardware.cta import PerThread
from .params import PlanBuckets

WARPS = PerThread.threads // 32


class Kernel(PerThread):
    shared_bytes = 4 * WARPS + 4

    @cute.jit
    def run(self, p: PlanBuckets) -> None:
        scratch, thread = cta.allocate_bytes(self.shared_bytes, 16), cute.arch.thread_idx()[0]
        ctas = ptx.divide(p.buckets + self.threads - 1, self.threads)[0]
        l2_group, part = ptx.divide(cute.arch.block_idx()[0], ctas)
        own = part * self.threads + thread
        inside, bucket = own < p.buckets, l2_group * p.buckets + own
        pairs = ptx.load_if(inside, ptx.address_of(p.bucket_size, bucket), Int32(0))
        gathered_tiles = ptx.divide(pairs + p.consumer_tokens - 1, p.consumer_tokens)[0]
        before, total = cta.prefix_sum(gathered_tiles, scratch, WARPS)
        if (thread == 0) & (total > 0):
            first = cute.arch.atomic_add(p.l2_group_gathered_tile.iterator + l2_group, total)
            ptx.store_shared(scratch + 4 * WARPS, [first])
        cute.arch.sync_threads()
        if pairs > 0:
            p.bucket_gathered_tile[bucket] = ptx.load_shared(scratch + 4 * WARPS)[0] + before
