"""Cut buckets into work items of bounded size, so that hot blocks spread over the GPU.

One thread takes one bucket. A bucket's work items are consecutive, in the order of its pairs.
"""

import cutlass
from cutlass import cute

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, L2_GROUP_WORDS, WORK_ITEM_WORDS, Bucket, L2Group, PlanItems
from .work_items import WorkItem


class Kernel(PerThread):
    @cute.jit
    def run(self, p: PlanItems) -> None:
        bucket = ptx.thread_in_grid()
        words = ptx.address_of(p.buckets, bucket * BUCKET_WORDS)
        name, pairs, keys, first_key = ptx.load_words_if(bucket < p.bucket_count, words)
        if pairs > 0:
            l2_group = ptx.divide(bucket, p.l2_group_buckets)[0]
            counters = p.l2_groups.iterator + l2_group * L2_GROUP_WORDS
            work_items = ptx.divide(pairs + p.work_item_pairs - 1, p.work_item_pairs)[0]
            first_pair = cute.arch.atomic_add(counters + L2Group.PAIRS, pairs)
            first_work_item = cute.arch.atomic_add(counters + L2Group.WORK_ITEMS, work_items)
            first_pair += l2_group * p.l2_group_slots * p.top_k
            first_work_item += l2_group * p.l2_group_work_items
            p.buckets[bucket * BUCKET_WORDS + Bucket.FIRST_PAIR] = first_pair
            kv_head = ptx.divide(ptx.divide(name - 1, p.keys)[0], p.kv_heads)[1]
            for turn in range(work_items):
                done = turn * p.work_item_pairs
                size = cutlass.min(p.work_item_pairs, pairs - done)
                work_item = WorkItem(
                    size, first_pair + done, first_key, kv_head, keys, name - 1, bucket, turn
                )
                address = ptx.address_of(p.work_items, (first_work_item + turn) * WORK_ITEM_WORDS)
                ptx.store_if(True, address, work_item[:4])
                ptx.store_if(True, address + 16, work_item[4:])
