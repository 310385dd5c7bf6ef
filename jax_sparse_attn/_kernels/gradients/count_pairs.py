"""Count list entries into buckets. One thread takes one entry.

Packed sequences start anywhere, so blocks have no dense numbering. A bucket is found by hashing its
block's first key slot, with linear probing.
"""

import cutlass
from cutlass import Int32, Uint32, cute

from ..attention.lists import list_entry
from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import BUCKET_WORDS, Bucket, CountPairs
from .slots import locate_slot


class Kernel(PerThread):
    @cute.jit
    def run(self, p: CountPairs) -> None:
        slot, entry = ptx.divide(ptx.thread_in_grid(), p.top_k)
        if slot < p.slots:
            where = locate_slot(p, slot)
            block, visible = list_entry(p, where.row, entry), p.visible[where.token]
            counts = (block >= 0) & (block <= (visible - 1) >> p.block_shift)
            for earlier in cutlass.range(entry, unroll=4):
                counts &= list_entry(p, where.row, earlier) != block
            bucket, rank = Int32(-1), Int32(0)
            if counts:
                offset = block << p.block_shift
                first_key = p.key_start[where.token] + offset
                name = 1 + where.head_row * p.keys + ptx.divide(first_key, p.keys)[1]
                bucket = self.find_bucket(p, ptx.divide(slot, p.l2_group_slots)[0], name)
                if bucket >= 0:
                    keys = cutlass.min(visible - offset, Int32(1) << p.block_shift)
                    rank = self.join(p, bucket * BUCKET_WORDS, first_key, keys)
            ptx.store_if(True, ptx.address_of(p.places, 2 * ptx.thread_in_grid()), [bucket, rank])

    @cute.jit
    def find_bucket(self, p: CountPairs, l2_group: Int32, name: Int32) -> Int32:
        """Only sequences that overlap, which no `Packing` method makes, can fill the table."""
        mixed = Uint32(name) * Uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * Uint32(0x85EBCA6B)
        at = ptx.divide(mixed >> 1, p.l2_group_buckets)[1]
        found, tries = Int32(-1), p.l2_group_buckets
        while (found < 0) & (tries > 0):
            bucket = l2_group * p.l2_group_buckets + Int32(at)
            word = bucket * BUCKET_WORDS + Bucket.NAME
            owner = p.buckets[word]  # a name never changes, so only a zero can be stale
            if owner == 0:
                owner = cute.arch.atomic_cas(p.buckets.iterator + word, cmp=Int32(0), val=name)
            found = ptx.select((owner == 0) | (owner == name), bucket, -1)
            at = ptx.select(at + 1 < p.l2_group_buckets, at + 1, 0)
            tries -= 1
        return found

    @cute.jit
    def join(self, p: CountPairs, words: Int32, first_key: Int32, keys: Int32) -> Int32:
        if p.buckets[words + Bucket.KEYS] < keys:
            address = ptx.address_of(p.buckets, words + Bucket.KEYS)
            ptx.asm("red.global.max.s32 [$0], $1;", address, keys)
        rank = cute.arch.atomic_add(p.buckets.iterator + (words + Bucket.PAIRS), Int32(1))
        if rank == 0:
            p.buckets[words + Bucket.FIRST_KEY] = first_key
        return rank
