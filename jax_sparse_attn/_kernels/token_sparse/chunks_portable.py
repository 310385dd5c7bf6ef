"""What the mma.sync kernels that walk lists share. Their grids are persistent.

A work item has 16 heads, and all four warps both gather and compute. They share a chunk's products
with the heads, swap them through shared memory, and all turn them into the same weights. In sums
over chunks, warp w has the 32 channels from 32 * w on of each 128.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from ..hardware import cta, fragments, mma, ptx
from ..hardware.swizzle import chunk_offset
from ..variant import Variant
from . import lists, token_softmax, work_items
from .dequantize import PANEL_BYTES
from .params import CHUNK, FEW_HEADS, Tokens
from .stages import Halves, TokenKernel
from .work_items import WorkItem

# Of shared memory for each CTA, where two share a large SM, and for the only one of a small SM.
LARGE_SMS, LARGE_BYTES, SMALL_BYTES = ("sm_90a", "sm_100f"), 113 << 10, 81 << 10
MOST_STAGES = 3


def _lane_offset(row: Int32, chunk: Int32, half: Int32, step: int) -> Int32:
    """For ldmatrix: the first or second 16 channels of half a panel."""
    return chunk_offset(CHUNK, row, 4 * half + 2 * step + chunk)


class Cursor(NamedTuple):
    """The next chunk to fetch, and how many came before it."""

    chunk: lists.Chunk
    row: lists.Row
    following: Int32
    chunks: Int32
    extra_chunks: Int32


class PortableKernel(TokenKernel):
    threads, heads = 128, FEW_HEADS
    product_tokens: int  # in a warp's product with the heads

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.swap_bytes = 4 * 64 * self.product_tokens
        room = (LARGE_BYTES if variant.arch in LARGE_SMS else SMALL_BYTES) - self.swap_bytes - 32
        self.stages = min(room // self.stage_bytes, MOST_STAGES)
        self.swap_at = self.stages * self.stage_bytes
        self.words_at = self.swap_at + self.swap_bytes
        self.shared_bytes = self.words_at + 8 * self.stages
        self.ctas_per_sm = 3 if self.head_dim == 128 else 2
        # ptxas adds this hint to some variants unasked, so all get it.
        self.copy_listed = partial(ptx.copy_async_if, hint=".L2::128B")
        # A burst of copies holds up both CTAs' reads of shared memory. With a stage to spare, half
        # of them wait for the softmax, which reads none.
        staggers = self.is_forward and self.stages > 2 and not self.quantized
        self.late_halves = (16,) if staggers else ()

    def request_heads(self, p: Tokens, work_item: WorkItem, tile: Int32) -> None:
        raise NotImplementedError

    def begin(self, p: Tokens, index: Int32, tile: Int32) -> Any:
        """Return the state that the next three take. The stage at `tile` holds the heads."""
        raise NotImplementedError

    def score(self, state: Any, base: Int32, tile: Int32) -> cute.Tensor:
        raise NotImplementedError

    def step(
        self,
        p: Tokens,
        state: Any,
        base: Int32,
        tile: Int32,
        words: list[Int32],
        scores: cute.Tensor,
    ) -> None:
        """`words` say which entries count, and where in the list the chunk starts."""
        raise NotImplementedError

    def finish(self, p: Tokens, state: Any, work_item: WorkItem) -> None:
        raise NotImplementedError

    @cute.jit
    def run(self, p: Tokens) -> None:
        base = cta.allocate_bytes(self.shared_bytes, 128)
        p, (first, end, stride) = work_items.rescaled(p), self.work_item_range(p)
        for index in cutlass.range(first, end, stride, unroll=1):
            self.walk(self.narrowed(p), index, base)
            cute.arch.sync_threads()

    def copy(self, p: Tokens, at: Cursor, base: Int32, turn: Int32, halves: Halves) -> None:
        tile = base + ptx.divide(turn, self.stages)[1] * self.stage_bytes
        self.copy_tokens(p, lists.in_extra(p, at.chunk.first), at.row.number(), tile, None, halves)

    @cute.jit
    def finish_fetch(self, p: Tokens, at: Cursor, base: Int32, turn: Int32) -> None:
        """Call after each `fetch`, with the cursor that it was given."""
        if const_expr(self.late_halves != ()):
            if at.chunk.first >= 0:
                self.copy(p, at, base, turn, self.late_halves)
        cute.arch.cp_async_commit_group()

    @cute.jit
    def fetch(self, p: Tokens, listed: lists.List, at: Cursor, base: Int32, turn: Int32) -> Cursor:
        """Start copying any chunk, and looking up the next one's rows and the entries after it."""
        stage = ptx.divide(turn, self.stages)[1]
        chunk, is_extra = at.chunk, lists.in_extra(p, at.chunk.first)
        if chunk.first >= 0:
            self.copy(p, at, base, turn, (0, 16)[: 2 - len(self.late_halves)])
            counted = cute.arch.vote_ballot_sync(at.row.number() >= 0)
            ptx.store_shared(base + self.words_at + 8 * stage, [counted, chunk.first])
            chunk = lists.next_chunk(p, listed, chunk, at.following)
        counts = at.chunks + Int32(at.chunk.first >= 0), at.extra_chunks + Int32(is_extra)
        return Cursor(chunk, lists.find_row(p, listed, chunk), chunk.read_next(), *counts)

    @cute.jit
    def walk(self, p: Tokens, index: Int32, base: Int32) -> None:
        work_item, last_stage = self.locate(p, index), base + self.swap_at - self.stage_bytes
        self.request_heads(p, work_item, last_stage)
        cute.arch.cp_async_commit_group()
        lists.prefetch(p, work_item)
        scales, (listed, chunk) = self.tensor_scales(p), lists.begin(p, work_item)
        at = Cursor(chunk, lists.find_row(p, listed, chunk), chunk.read_next(), Int32(0), Int32(0))
        for turn in cutlass.range(self.stages - 1, unroll=1):
            following = self.fetch(p, listed, at, base, turn)
            self.finish_fetch(p, at, base, turn)
            at = following
        cute.arch.cp_async_wait_group(self.stages - 1)
        cute.arch.sync_threads()
        state, done = self.begin(p, index, last_stage), Int32(0)
        while done < at.chunks:
            stage = ptx.divide(done, self.stages)[1]
            tile = base + stage * self.stage_bytes
            cute.arch.cp_async_wait_group(self.stages - 2)
            if const_expr(self.quantized):
                if p.cache.key.format | p.extra.key.format | p.value.format != 0:
                    self.dequantize(p, done < at.extra_chunks, scales, tile, None)
            cute.arch.sync_threads()
            following = self.fetch(p, listed, at, base, done + self.stages - 1)
            words = ptx.load_shared(base + self.words_at + 8 * stage, 2)
            scores = self.score(state, base, tile)
            self.finish_fetch(p, at, base, done + self.stages - 1)
            self.step(p, state, base, tile, words, scores)
            at = following
            done += 1
        self.finish(p, state, work_item)

    def hold(self, tile: Int32, half: Int32) -> list[Int32]:
        """One half of each panel of the 16 heads at `tile`, as a left operand."""
        lane = cute.arch.lane_idx()
        offsets = [_lane_offset(lane & 15, lane >> 4, half, step) for step in range(2)]
        panels = range(0, 2 * CHUNK * self.head_dim, PANEL_BYTES)
        return [w for at in panels for x in offsets for w in ptx.load_matrices(tile + x + at)]

    def swap_products(self, base: Int32, held: Sequence[Int32], tile: Int32, half: Int32) -> None:
        """Multiply with the tokens from `tile` on, and let all warps see the products."""
        lane, chains = (
            cute.arch.lane_idx(),
            [fragments.zeros(self.product_tokens) for _ in range(CHUNK // self.product_tokens)],
        )
        for k in range(len(held) // 4):
            at = tile + _lane_offset((lane & 7) + (lane >> 4) * 8, lane >> 3 & 1, half, k % 2)
            for token in range(0, self.product_tokens, 16):
                keys = ptx.load_matrices(at + PANEL_BYTES * (k // 2) + 128 * token)
                mma.multiply(
                    chains[k % len(chains)], token, held[4 * k : 4 * k + 4], keys, self.dtype
                )
        mine, share = base + self.swap_at + 16 * lane, self.swap_bytes // 4
        for i in range(self.product_tokens // 8):
            sums = [sum((x[j] for x in chains[1:]), chains[0][j]) for j in range(4 * i, 4 * i + 4)]
            ptx.store_shared(mine + share * cta.warp_number() + 512 * i, sums)
        cute.arch.sync_threads()

    def pair_sum(self, base: Int32, pair: int) -> list[Float32]:
        """Of the products of warps 0 and 1, or of 2 and 3."""
        share, sums = self.swap_bytes // 4, []
        for at in range(2 * share * pair, 2 * share * pair + share, 512):
            mine = base + self.swap_at + 16 * cute.arch.lane_idx() + at
            halves = [ptx.load_shared(mine + share * w, 4, Float32) for w in range(2)]
            sums += [a + b for a, b in zip(*halves, strict=True)]
        return sums

    def empty_sums(self, channels: int) -> list[cute.Tensor]:
        return [fragments.zeros(32) for _ in range(0, channels, 128)]

    def add_weighted(
        self, sums: Sequence[cute.Tensor], weights: Sequence[Int32], tile: Int32, channels: int
    ) -> None:
        """A warp whose last channels do not exist takes others again, and never stores them."""
        lane, warp = cute.arch.lane_idx(), cta.warp_number()
        for k in range(2):
            for i, part in enumerate(sums):
                panel = 2 * i + (warp >> 1 if 128 * (i + 1) <= channels else 0)
                for step in range(2):
                    at = _lane_offset(lane & 15, lane >> 4, warp & 1, step) + PANEL_BYTES * panel
                    values = ptx.load_matrices(tile + at + 128 * 16 * k, transposed=True)
                    mma.multiply(part, 16 * step, weights[4 * k : 4 * k + 4], values, self.dtype)

    def store_sums(
        self,
        p: Tokens,
        work_item: WorkItem,
        sums: Sequence[cute.Tensor],
        factors: Sequence[Float32],
        target: tuple[Int64, int],
    ) -> None:
        for i, part in enumerate(sums):
            channel = 128 * i + 32 * cta.warp_number()
            first_row = ptx.select(channel < target[1], 0, p.heads)
            token_softmax.store_channels(
                p, work_item, (first_row, channel), part, factors, target, self.dtype
            )


def as_accumulator(values: Sequence[Float32]) -> cute.Tensor:
    result = fragments.accumulator(CHUNK)
    for i, value in enumerate(values):
        result[i] = value
    return result
