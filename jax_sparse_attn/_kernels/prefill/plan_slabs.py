"""Give every stray a place in one of its bucket's gathered tiles. One thread takes one list entry.

Places go to whoever asks first. A row's partial result does not depend on its place or on its
neighbours, so results still repeat bit for bit.
"""

import cutlass
from cutlass import Int32, cute

from ..hardware import ptx
from ..variant import Variant
from .params import GATHERED_TILE_WORDS, PlanSlabs
from .tiles import locate_tile


class Kernel:
    threads = 256
    ctas_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Variant) -> None:
        assert variant.family
        self.tiling = variant.family.tiling

    @cute.jit
    def run(self, p: PlanSlabs) -> None:
        # CTAs take eighths of the entries in turn, or all would add to one head's few counters.
        cta, length = cute.arch.block_idx()[0], cute.arch.grid_dim()[0] >> 3
        cta = ptx.select(cta >> 3 < length, (cta & 7) * length + (cta >> 3), cta)
        stray = cta * self.threads + cute.arch.thread_idx()[0]
        slot, entry = ptx.divide(stray, p.top_k)
        if entry < ptx.load_if(slot < p.tokens, ptx.address_of(p.stray_count, slot), Int32(0)):
            index, token = ptx.divide(slot, self.tiling.consumers * p.consumer_tokens)
            tile = locate_tile(p, index, self.tiling.consumers)
            bucket = p.strays[stray]
            first_gathered_tile = p.l2_group_gathered_tile[ptx.divide(index, p.l2_group_tiles)[0]]
            first_gathered_tile += p.bucket_gathered_tile[bucket]
            rank = cute.arch.atomic_add(p.bucket_fill.iterator + bucket, Int32(1))
            gathered_tile, place = ptx.divide(rank, p.consumer_tokens)
            gathered_tile += first_gathered_tile
            p.strays[stray] = gathered_tile * self.tiling.rows + place * p.group
            head_row = (tile.first_query + token) * p.kv_heads + tile.kv_head
            p.gathered_tile_queries[gathered_tile * p.consumer_tokens + place] = head_row * p.group
            if place == 0:
                pairs = cutlass.min(p.consumer_tokens, p.bucket_size[bucket] - rank)
                words = [p.bucket_key[bucket] - 1, tile.kv_head, pairs, Int32(rank == 0)]
                ptx.store_if(
                    True,
                    ptx.address_of(p.gathered_tiles, gathered_tile * GATHERED_TILE_WORDS),
                    words,
                )
