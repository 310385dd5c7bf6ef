"""Cut buckets into items of bounded size, so that hot blocks spread over the GPU.

One thread takes one bucket. A bucket's items are consecutive, in the order of its pairs.
"""

import cutlass
from cutlass import cute

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, ITEM_WORDS, SEGMENT_WORDS, Bucket, PlanItems, Segment
from .work_items import Item


class Kernel(PerThread):
    @cute.jit
    def run(self, p: PlanItems) -> None:
        bucket = ptx.thread_in_grid()
        words = ptx.address_of(p.buckets, bucket * BUCKET_WORDS)
        name, pairs, keys, first_key = ptx.load_words_if(bucket < p.bucket_count, words)
        if pairs > 0:
            segment = ptx.divide(bucket, p.segment_buckets)[0]
            counters = p.segments.iterator + segment * SEGMENT_WORDS
            items = ptx.divide(pairs + p.item_pairs - 1, p.item_pairs)[0]
            first_pair = cute.arch.atomic_add(counters + Segment.PAIRS, pairs)
            first_item = cute.arch.atomic_add(counters + Segment.ITEMS, items)
            first_pair += segment * p.segment_slots * p.top_k
            first_item += segment * p.segment_items
            p.buckets[bucket * BUCKET_WORDS + Bucket.FIRST_PAIR] = first_pair
            kv_head = ptx.divide(ptx.divide(name - 1, p.keys)[0], p.kv_heads)[1]
            for turn in range(items):
                done = turn * p.item_pairs
                size = cutlass.min(p.item_pairs, pairs - done)
                item = Item(
                    size, first_pair + done, first_key, kv_head, keys, name - 1, bucket, turn
                )
                address = ptx.address_of(p.items, (first_item + turn) * ITEM_WORDS)
                ptx.store_if(True, address, item[:4])
                ptx.store_if(True, address + 16, item[4:])
