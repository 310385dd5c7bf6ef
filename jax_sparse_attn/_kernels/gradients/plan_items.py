"""Cut buckets into work items of bounded size, so that hot blocks spread over the GPU.

One thread takes one bucket. A bucket's work items are consecutive, in the order of its pairs.
"""

import cutlass
from cutlass import Int64, cute

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, L2_GROUP_WORDS, WORK_ITEM_WORDS, Bucket, L2Group, PlanItems
from .slots import first_joined
from .work_items import WorkItem


class Kernel(PerThread):
    @cute.jit
    def run(self, p: PlanItems) -> None:
        bucket = ptx.thread_in_grid()
        words = ptx.address_of(p.buckets, bucket * BUCKET_WORDS)
        name, pairs, keys, first_key = ptx.load_words_if(bucket < p.bucket_count, words)
        if pairs > 0:
            l2_group = first_joined(p, ptx.divide(bucket, p.l2_group_buckets)[0])[0]
            counters = p.l2_groups.iterator + l2_group * L2_GROUP_WORDS
            work_items = ptx.divide(pairs + p.work_item_pairs - 1, p.work_item_pairs)[0]
            first_pair = cute.arch.atomic_add(counters + L2Group.PAIRS, pairs)
            first_work_item = cute.arch.atomic_add(counters + L2Group.WORK_ITEMS, work_items)
            first_pair += l2_group * p.l2_group_slots * p.top_k
            first_work_item += l2_group * p.l2_group_work_items
            p.buckets[bucket * BUCKET_WORDS + Bucket.FIRST_PAIR] = first_pair
            head_row, key = ptx.divide(name - 1, p.keys)
            batch, kv_head = ptx.divide(head_row, p.kv_heads)
            first_sum = ptx.select(p.shares_keys != 0, batch * p.keys + key, name - 1)
            for turn in range(work_items):
                done = turn * p.work_item_pairs
                size = cutlass.min(p.work_item_pairs, pairs - done)
                # No two of these are within a work item's pairs of each other.
                spare = ptx.divide(first_pair + done, p.work_item_pairs)[0] - 1
                is_spare = (p.spare_buckets != 0) & (turn > 0)
                ptx.store_if(
                    is_spare & (turn == 1), p.spare_buckets + 4 * Int64(spare), [bucket + 1]
                )
                sums = ptx.select(is_spare, p.first_spare + (spare << p.block_shift), first_sum)
                work_item = WorkItem(size, first_pair + done, first_key, kv_head, keys, batch, sums)
                address = ptx.address_of(p.work_items, (first_work_item + turn) * WORK_ITEM_WORDS)
                ptx.store_if(True, address, work_item[:4])
                ptx.store_if(True, address + 16, [*work_item[4:], 0])
