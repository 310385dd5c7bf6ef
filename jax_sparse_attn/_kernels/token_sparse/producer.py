"""The warpgroup that gathers rows for the wgmma and tcgen05 kernels, through a pipeline of stages.

Each chunk comes with two words: which of its entries count, and where in the list the next chunk
starts, or -1 after the work item's last. A work item's first chunk is always sent, and the others
only if some entry counts. Where a lap takes two chunks, an empty one may fill the last lap.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..hardware import cluster, ptx
from ..hardware.cta import WARPGROUP
from ..hardware.pipeline import Pipeline, arrive_after_copies, copy_arrivals, expect_bytes
from ..hardware.swizzle import swizzled_tile
from . import latent, lists
from .dequantize import Partner
from .latent import LatentRows
from .lists import Chunk, List, Row
from .params import CHUNK, Tokens
from .stages import TokenKernel
from .work_items import WorkItem

GATHERERS = copy_arrivals(WARPGROUP) + WARPGROUP  # arrivals that fill a stage: copies, and stores
READERS = 2 * WARPGROUP  # arrivals that free one
LAG = 2  # chunks that are on their way from a quantized cache


class Feed(NamedTuple):
    pipeline: Pipeline
    tiles: Int32
    words: Int32
    # Of a CTA that dequantizes half of each chunk, or 0. Readers then free a stage in both.
    partner_offset: Int32 | None = None

    def partner(self, turn: Int32) -> Partner | None:
        offset = self.partner_offset
        return None if offset is None else Partner(offset, self.pipeline.full(turn).toint())

    def release(self, turn: Int32, arrivals: int = 1) -> None:
        self.pipeline.release(turn, arrivals)
        if self.partner_offset is not None:
            cluster.arrive_at_partner(self.partner_offset, self.pipeline.empty(turn), arrivals)

    def await_chunks(self, turn: Int32, count: int) -> None:
        """For the tensor cores to read."""
        for i in range(count):
            self.pipeline.wait_full(turn + i)
        ptx.fence_async_proxy()

    def read_words(self, turn: Int32) -> tuple[Int32, Int32]:
        counted, following = ptx.load_shared(self.words + 8 * self.pipeline.stage(turn), 2)
        return counted, cute.arch.make_warp_uniform(following)

    def read(self, turn: Int32) -> tuple[Int32, Boolean]:
        """Which entries count, and whether the chunk is the last."""
        counted, following = self.read_words(turn)
        return counted, following < 0


class AnyRows(ptx.Static):
    """How a chunk's rows reach a stage, from caches in any formats."""

    def __init__(self, kernel: TokenKernel, p: Tokens) -> None:
        self.kernel, self.p = kernel, p
        self.scales = kernel.tensor_scales(p) if kernel.quantized else []

    def fetch(
        self, is_extra: Boolean, sources: Int32, tile: Int32, partner: Partner | None
    ) -> None:
        self.kernel.copy_tokens(self.p, is_extra, sources, tile, partner)

    def dequantize(self, is_extra: Boolean, tile: Int32, partner: Partner | None) -> None:
        self.kernel.dequantize(self.p, is_extra, self.scales, tile, partner)

    def are_shared(self, is_extra: Boolean, partner: Partner) -> Boolean:
        """Whether the partner sends half of them."""
        return (partner.offset != 0) & (lists.source(self.p, is_extra).key.format != 0)


class FedKernel(TokenKernel):
    chunks = 1  # in a lap of its readers; 2 only from a 16-bit cache

    def stage(self, feed: Feed, turn: Int32) -> Int32:
        size = self.stage_bytes if self.panel_rows == CHUNK else 128 * CHUNK
        return feed.tiles + feed.pipeline.stage(turn) * size

    def chunk(
        self, feed: Feed, turn: Int32, first: Int32 | int, channels: int, stages: int = 1
    ) -> cute.Tensor:
        """Some channels of a stage, and of those that follow it in a tall tile."""
        address = self.stage(feed, turn) + 2 * self.panel_rows * first
        return swizzled_tile(self.dtype, address, CHUNK * stages, channels, self.panel_rows)

    def gather_heads(
        self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem, array: Int64, width: int
    ) -> Int32:
        """Send a work item's heads through two stages, and return the next turn."""
        for i in range(2):
            feed.pipeline.wait_empty(turn + i)
            heads = range(CHUNK * i, CHUNK * (i + 1))
            self.copy_heads(p, work_item, array, width, heads, self.stage(feed, turn + i))
            arrive_after_copies(feed.pipeline.full(turn + i))
            feed.pipeline.publish(turn + i)
        return turn + 2

    def await_heads(self, feed: Feed, turn: Int32, first_row: Int32) -> Int32:
        """Wait for the one of the two stages that holds a warp tile, and return its address."""
        feed.pipeline.wait_full(turn + (first_row >> 5))
        return self.stage(feed, turn + (first_row >> 5))

    def release_heads(self, feed: Feed, turn: Int32, first_row: Int32) -> None:
        """Only two warps read such a stage."""
        feed.release(turn + (first_row >> 5), READERS // 2)

    @cute.jit
    def _send(
        self,
        p: Tokens,
        feed: Feed,
        turn: Int32,
        listed: List,
        chunk: Chunk,
        ahead: tuple[Row, Int32],
        rows: AnyRows | LatentRows,
    ) -> Chunk:
        """Given a chunk's rows and the entries after it, return the next chunk."""
        feed.pipeline.wait_empty(turn)
        sources, is_extra = ahead[0].number(), lists.in_extra(p, chunk.first)
        rows.fetch(is_extra, sources, self.stage(feed, turn), feed.partner(turn))
        arrive_after_copies(feed.pipeline.full(turn))
        counted = cute.arch.vote_ballot_sync(sources >= 0)
        if const_expr(self.chunks == 1) or chunk.first >= 0:
            chunk = lists.next_chunk(p, listed, chunk, ahead[1])
        ptx.store_shared(feed.words + 8 * feed.pipeline.stage(turn), [counted, chunk.first])
        return chunk

    @cute.jit
    def gather_chunks(self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem) -> Int32:
        """Send the chunks, and return the next turn."""
        if const_expr(self.quantized):
            if ~latent.is_alone(p):
                turn = self._gather_quantized(p, feed, turn, work_item, AnyRows(self, p))
            elif const_expr(feed.partner_offset is not None) and feed.partner_offset != 0:
                turn = self._gather_latent(p, feed, turn, work_item, feed.partner(turn))
            else:
                turn = self._gather_latent(p, feed, turn, work_item, None)
        elif const_expr(not self.is_forward) or p.looks_up | p.main_at == 0:
            turn = self._gather_plain(lists.with_one_flat_cache(p), feed, turn, work_item)
        else:
            turn = self._gather_plain(p, feed, turn, work_item)
        return turn

    def _gather_latent(
        self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem, partner: Partner | None
    ) -> Int32:
        rows = LatentRows(self.dequantizer, p.cache.key, partner)
        return self._gather_quantized(latent.for_the_walk(p), feed, turn, work_item, rows)

    @cute.jit
    def _gather_plain(self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem) -> Int32:
        listed, chunk = lists.begin(p, work_item)
        while (chunk.first >= 0) | (turn & self.chunks - 1 != 0):
            ahead = lists.find_row(p, listed, chunk), chunk.read_next()
            chunk = self._send(p, feed, turn, listed, chunk, ahead, AnyRows(self, p))
            feed.pipeline.publish(turn)
            turn += 1
        return turn

    @cute.jit
    def _gather_quantized(
        self, p: Tokens, feed: Feed, turn: Int32, work_item: WorkItem, rows: AnyRows | LatentRows
    ) -> Int32:
        """An earlier chunk is dequantized while the next one's pages are being looked up."""
        done, main_turn = turn, turn
        listed, chunk = lists.begin(p, work_item)
        while (chunk.first >= 0) | (done < turn):
            ahead = lists.find_row(p, listed, chunk), chunk.read_next()
            if (chunk.first < 0) | (turn - done == LAG):
                if chunk.first < 0:
                    cute.arch.cp_async_wait_group(0)
                cute.arch.cp_async_wait_group(LAG - 1)
                self._complete(feed, done, done < main_turn, rows)
                done += 1
            if chunk.first >= 0:
                main_turn += Int32(lists.in_extra(p, chunk.first))
                chunk = self._send(p, feed, turn, listed, chunk, ahead, rows)
                cute.arch.cp_async_commit_group()
                turn += 1
        return turn

    def _complete(
        self, feed: Feed, turn: Int32, is_extra: Boolean, rows: AnyRows | LatentRows
    ) -> None:
        rows.dequantize(is_extra, self.stage(feed, turn), partner := feed.partner(turn))
        if partner is None:
            ptx.fence_async_proxy()
            feed.pipeline.publish(turn)
        else:  # readers fence, as they do after copies
            share = Int32(self.stage_bytes // 2 // WARPGROUP)
            size = ptx.select(rows.are_shared(is_extra, partner), share, 0)
            expect_bytes(feed.pipeline.full(turn), size)
