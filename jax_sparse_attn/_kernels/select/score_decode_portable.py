"""Each block's rank for a few rows, at the speed of memory.

Keys go straight to the registers that mma.sync reads. A dot product does not care about the order
of its channels, so a thread loads whole vectors, and the queries follow suit. A warp has one or two
*rounds* of keys in flight, and other warps hide its waits. Each key is looked up on its own.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ..attention.ranks import EMPTY, rank_of
from ..attention.spans import find_span
from ..cache.formats import Raw
from ..cache.pages import PIECE, Chunk, locate
from ..cache.params import Cache
from ..cache.reader import CacheReader
from ..hardware import cta, fragments, mma, ptx
from ..hardware.fragments import HALVES
from ..splits.records import Split, find_split
from ..variant import Variant, capability
from .params import DECODE_RESIDENT, DECODE_WARPS, ScoreDecode

ROUND = 32  # keys


class Rows(NamedTuple):
    """A thread's share of a span's rows."""

    query: list[Int32]
    visible: list[Int32]  # for each half; 0 for a row that is not the span's
    ranks: Int64  # of the first half


class Kernel(CacheReader):
    threads, shared_bytes = 32 * DECODE_WARPS, 0
    ctas_per_sm, starts_early = 0, True

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.resident = DECODE_RESIDENT if capability(variant.arch) >= 90 else 2  # or it spills
        self.vectors = self.data_bytes // 64  # a thread's, of a key
        self.rounds = min(2, 4 // self.vectors)  # at once: 8 KB, but no more than the least block

    @cute.jit
    def run(self, p: ScoreDecode) -> None:
        split = find_split(p.splits, cute.arch.block_idx()[0])
        if split.tile >= 0:
            first = p.first_token + split.tile * ptx.select(p.splits.lengths != 0, 1, p.tile_tokens)
            length = ptx.load_optional(p.splits.lengths, first, p.tile_tokens)
            begin, last = first, cutlass.min(first + length, p.end_token)
            while begin < last:
                end, key_start, keys = find_span(p, Int32(0), begin, last)
                rows = self.load_rows(p, split, first, begin, end)
                self.walk(p, split, rows, Chunk(key_start, keys, Int32(0)))
                begin = end

    def load_rows(
        self, p: ScoreDecode, split: Split, first: Int32, begin: Int32, end: Int32
    ) -> Rows:
        (row, part), size = ptx.divide(cute.arch.lane_idx(), 4), 128 // self.bits
        halves, visible = [], []
        for own in (row, row + 8):
            token = first + ptx.divide(own, p.index_heads)[0]
            live = (token >= begin) & (token < end)
            start = p.query + 2 * (Int64(first * p.index_heads + own) * self.head_dim + part * size)
            offsets = [4 * size * v + i for v in range(self.vectors) for i in range(0, size, 8)]
            halves.append([x for at in offsets for x in ptx.load_words_if(live, start + 2 * at)])
            visible.append(ptx.load_if(live, ptx.address_of(p.visible, token), Int32(0)))
        ranks = p.ranks + 4 * Int64(split.place * p.tile_tokens * p.index_heads + row) * p.stride
        return Rows([word for pair in zip(*halves, strict=True) for word in pair], visible, ranks)

    def look_up(self, p: ScoreDecode, keys: Chunk, first: Int32) -> list[Int32]:
        """For each round from the sequence's key `first` on, lane i's token in memory, or -1."""
        lanes = [first + ROUND * i + cute.arch.lane_idx() for i in range(self.rounds)]
        found = [locate(p.cache.pages, keys.after(key), 1) for key in lanes]
        return [ptx.select(key.count > 0, key.first_key, -1) for key in found]

    @cute.jit
    def walk(self, p: ScoreDecode, split: Split, rows: Rows, keys: Chunk) -> None:
        cache, scale = self.at_head(p.cache, Int32(0)), self.tensor_scale(p.cache, "key")
        sign = (Float32(Float32(scale) > 0.0) - Float32(Float32(scale) < 0.0)) * self.format.gain
        blocks = ptx.divide(keys.count - 1, p.block_size)[0] + 1
        blocks = ptx.select(keys.count > 0, blocks, 0)
        block, stride = DECODE_WARPS * split.number + cta.warp_number(), DECODE_WARPS * split.count
        first, best = self.start(p, keys, block, blocks), [Int32(EMPTY)] * 2
        tokens = self.look_up(p, keys, first)
        while block < blocks:
            raw = [self.load_keys(cache, own) for own in tokens]
            present = [cute.arch.vote_ballot_sync(own >= 0) for own in tokens]
            following = first + ROUND * self.rounds
            ends = (following >= keys.count) | (following - block * p.block_size >= p.block_size)
            following = ptx.select(ends, self.start(p, keys, block + stride, blocks), following)
            tokens = self.look_up(p, keys, following)
            for i in range_constexpr(self.rounds):
                found = self.rank_round(rows, raw[i], present[i], first + ROUND * i, sign)
                best = [cutlass.max(best[half], found[half]) for half in HALVES]
            if ends:
                self.write(p, rows, block, best)
                block, best = block + stride, [Int32(EMPTY)] * 2
            first = following

    def start(self, p: ScoreDecode, keys: Chunk, block: Int32, blocks: Int32) -> Int32:
        return ptx.select(block < blocks, block * p.block_size, keys.count)

    def load_keys(self, cache: Cache, tokens: Int32) -> list[Raw]:
        """For each eight keys of a round, this thread's share of one."""
        (key, part), rows = ptx.divide(cute.arch.lane_idx(), 4), []
        hint = f".nc.L1::no_allocate.L2::{min(self.data_bytes, 128)}B"
        for first in range(0, ROUND, 8):
            token = cute.arch.shuffle_sync(tokens, first + key)
            start = cache.key + Int64(token) * (cache.token_rows * self.data_bytes) + 16 * part
            vectors = [start + 64 * v for v in range(self.vectors)]
            words = [x for at in vectors for x in ptx.load_words_if(token >= 0, at, 4, hint)]
            scales = Int32(0)
            if self.scale_bytes:
                at = cache.key_block_scales + Int64(token) * (cache.token_rows * self.scale_bytes)
                scales = ptx.load_if(token >= 0, at + 2 * part, scales, "u16")
            rows.append((words, scales))
        return rows

    def rank_round(
        self, rows: Rows, raw: list[Raw], present: Int32, first: Int32, sign: Float32
    ) -> list[Int32]:
        """For each half, over this thread's columns."""
        scores = fragments.zeros(ROUND)
        for piece in range(0, ROUND, PIECE):
            keys = [self.format.dequantize(x) for x in raw[piece // 8 : piece // 8 + 2]]
            for k in range(self.head_dim // 16):
                pairs = [word for row in keys for word in row[2 * k : 2 * k + 2]]
                mma.multiply(scores, piece, rows.query[4 * k : 4 * k + 4], pairs, self.dtype)
        ranks = []
        for half in HALVES:
            count = cutlass.max(rows.visible[half] - first, 0)
            seen = present & ptx.select(count < ROUND, (Int32(1) << count) - 1, -1)
            seen, score = seen >> 2 * (cute.arch.lane_idx() & 3) & 0x03030303, Float32(ptx.NAN)
            for i in fragments.elements(scores, half):
                own = scores[i] * sign if self.quantized else scores[i]
                counts = seen >> (i // 4 * 8 + i % 2) & 1 != 0
                score = ptx.select(counts, cute.arch.fmax(score, own), score)
            ranks.append(ptx.select(seen != 0, rank_of(score), EMPTY))
        return ranks

    def write(self, p: ScoreDecode, rows: Rows, block: Int32, best: list[Int32]) -> None:
        for half, rank in enumerate(best):
            for distance in (1, 2):
                rank = cutlass.max(rank, cute.arch.shuffle_sync_bfly(rank, distance))
            address = rows.ranks + 4 * (8 * half * Int64(p.stride) + block)
            ptx.store_if(
                (rows.visible[half] > 0) & (cute.arch.lane_idx() & 3 == 0), address, [rank]
            )
