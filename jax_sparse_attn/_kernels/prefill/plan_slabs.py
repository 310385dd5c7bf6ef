"""Give every stray a place in one of its bucket's slabs. One thread takes one list entry.

Places go to whoever asks first. A row's partial result does not depend on its place or on its
neighbours, so results still repeat bit for bit.
"""

import cutlass
from cutlass import Int32, cute

from ..hardware import ptx
from ..variant import Variant
from .params import SLAB_WORDS, PlanSlabs
from .tiles import locate_tile


class Kernel:
    threads = 256
    blocks_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.tiling = variant.family.tiling

    @cute.jit
    def run(self, p: PlanSlabs) -> None:
        stray = ptx.thread_in_grid()
        slot, entry = ptx.divide(stray, p.top_k)
        if entry < ptx.load_if(slot < p.tokens, ptx.address_of(p.stray_count, slot), Int32(0)):
            index, token = ptx.divide(slot, self.tiling.crews * p.crew_tokens)
            tile = locate_tile(p, index, self.tiling.crews)
            bucket = p.strays[stray]
            first_slab = p.segment_slab[ptx.divide(index, p.segment_tiles)[0]]
            first_slab += p.bucket_slab[bucket]
            rank = cute.arch.atomic_add(p.bucket_fill.iterator + bucket, Int32(1))
            slab, place = ptx.divide(rank, p.crew_tokens)
            slab += first_slab
            p.strays[stray] = slab * self.tiling.rows + place * p.group
            head_row = (tile.first_query + token) * p.kv_heads + tile.kv_head
            p.slab_queries[slab * p.crew_tokens + place] = head_row * p.group
            if place == 0:
                pairs = cutlass.min(p.crew_tokens, p.bucket_size[bucket] - rank)
                words = [p.bucket_key[bucket], tile.kv_head, pairs, Int32(rank == 0)]
                ptx.store_if(True, ptx.address_of(p.slabs, slab * SLAB_WORDS), words)
