"""The index score of each entry of a list. Its warps never wait for each other."""

import cutlass
from cutlass import Float32, Int32, cute

from ..attention.relu import relu
from ..hardware import cta, fragments, ptx
from ..hardware.fragments import HALVES
from .entries import TILE, EntryKernel, Query
from .params import Entries


class Kernel(EntryKernel):
    @cute.jit
    def run(self, p: Entries) -> None:
        query, first, row = self.hold_query(p), 16 * cta.warp_number(), cute.arch.lane_idx() & 15
        following = query.listed(p, first + TILE + row)
        for entry in cutlass.range(first, query.length, TILE, unroll=1):
            self.request(p, query, entry + TILE, following)
            following = query.listed(p, entry + 2 * TILE + row)
            cute.arch.cp_async_wait_group(1)
            cute.arch.sync_warp()
            self.write(p, query, entry, self.products(query, entry))
            cute.arch.sync_warp()
        cute.arch.cp_async_wait_group(0)

    def write(self, p: Entries, query: Query, first: Int32, products: cute.Tensor) -> None:
        lane = cute.arch.lane_idx()
        for half in HALVES:
            total, entry = Float32(0), first + (lane >> 2) + 8 * half
            for product, weight in zip(
                fragments.row_values(products, half), query.weights, strict=True
            ):
                total += relu(product) * weight
            leader = (lane & 3 == 0) & (entry < query.length)
            ptx.store_if(leader, p.scores + query.at(p, entry), [fragments.quad_sum(total)])
