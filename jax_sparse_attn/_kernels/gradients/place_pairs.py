"""Write the pairs in the order of their buckets. One thread takes one list entry."""

from cutlass import cute

from ..attention.lists import listed_block, read_window
from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, PAIR_WORDS, Bucket, PlacePairs
from .slots import locate_slot
from .work_items import Row, pack_limit


class Kernel(PerThread):
    @cute.jit
    def run(self, p: PlacePairs) -> None:
        number = ptx.thread_in_grid()
        slot, entry = ptx.divide(number, p.top_k)
        if slot < p.slots:
            bucket, rank = ptx.load_words_if(True, ptx.address_of(p.places, 2 * number), 2)
            if bucket >= 0:
                where = locate_slot(p, slot)
                hidden, visible = read_window(p.lists, p.visible, where.token)
                block = listed_block(p.lists, where.row, entry, hidden >> p.block_shift)
                limit = pack_limit(*[x - (block << p.block_shift) for x in (hidden, visible)])
                sums = ptx.select(p.per_entry != 0, number, slot)
                first_row = Row(limit, where.row * p.group, slot * p.group, sums * p.group)
                pair = p.buckets[bucket * BUCKET_WORDS + Bucket.FIRST_PAIR] + rank
                ptx.store_if(True, ptx.address_of(p.pairs, pair * PAIR_WORDS), first_row)
                if p.deterministic != 0:
                    p.pair_entries[pair] = number
