"""The kernel of teacher.py on mma.sync. A CTA takes a token.

Each of eight warps holds 16 heads' queries in registers. All copy the chunks, one ahead.
"""

import cutlass
from cutlass import Int32, Int64, cute

from ..hardware import cta, fragments, mma, ptx
from ..variant import Variant
from . import lists, teacher, work_items
from .params import CHUNK, HEADS, Tokens
from .stages import TokenKernel, copy_row
from .work_items import WorkItem


class Kernel(TokenKernel):
    threads = 256
    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.shared_bytes = 2 * self.stage_bytes + 2 * teacher.SUM_BYTES

    def tile(self, base: Int32, entry: Int32) -> mma.Tile:
        return mma.Tile(base + (entry >> 5 & 1) * self.stage_bytes, self.head_dim, self.dtype)

    def read_queries(self, p: Tokens, work_item: WorkItem, first_row: Int32) -> list[Int32]:
        rows, words = work_item.rows(p, first_row), []
        for i in range(self.head_dim // 4):
            element = Int64(rows[i % 2]) * self.head_dim + i // 2 * 8
            address = p.query + 2 * element + 4 * (cute.arch.lane_idx() & 3)
            words.append(ptx.load_if(rows[i % 2] >= 0, address, Int32(0)))
        return words

    def request(self, p: Tokens, listed: lists.List, base: Int32, entry: Int32) -> Int32:
        """Start copying a chunk, and return which of its entries count."""
        chunk = listed.chunk(lists.with_one_flat_cache(p), entry)
        source = chunk.part.key(chunk.entry)
        row, vector = ptx.divide(ptx.fresh("tid.x"), 8)
        mine, target = (
            cute.arch.shuffle_sync(source, row),
            self.tile(base, entry).element(row, 8 * vector),
        )
        copy_row(p.cache.key.data + 16 * vector, mine, self.head_dim, target, 1, self.copy_listed)
        cute.arch.cp_async_commit_group()
        return cute.arch.vote_ballot_sync(source >= 0)

    @cute.jit
    def run(self, p: Tokens) -> None:
        base, warp = cta.allocate_bytes(self.shared_bytes, 128), cta.warp_number()
        p, work_item = work_items.rescaled(p), self.locate(p, cute.arch.block_idx()[0])
        words = base + 2 * self.stage_bytes + (warp >> 2) * teacher.SUM_BYTES
        listed = lists.open_list(p, work_item)
        following = self.request(p, listed, base, Int32(0))
        query, heads = (
            self.read_queries(p, work_item, 16 * warp),
            teacher.begin_heads(p, work_item, 16 * warp),
        )
        for entry in cutlass.range(0, listed.end, CHUNK, unroll=1):
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            counted, following = following, self.request(p, listed, base, entry + CHUNK)
            if (HEADS * (warp >> 2) < p.heads) & (counted != 0):
                scores = fragments.zeros(CHUNK)
                mma.add_transposed(scores, query, self.tile(base, entry))
                teacher.take_chunk(
                    p, work_item, [heads], [scores], (entry, counted, entry >> 5), words
                )
        cute.arch.cp_async_wait_group(0)
        teacher.finish_heads(p, work_item, heads, 16 * warp)
