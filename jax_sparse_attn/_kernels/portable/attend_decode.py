"""Attention for few queries, at the speed of memory. Each warp takes pieces of 16 keys on its own.

Keys and values go straight from global memory to the registers that mma.sync reads. A dot product
does not care about the order of its channels, so each thread loads whole vectors, and the queries
and the output follow suit. The next keys load during the softmax, and the next values during
Q @ K.T. Shared memory serves only to merge the block's warps at the end.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint8, cute, range_constexpr
from cutlass.memory import SmemAllocator

from ..catalog import Variant
from ..common import fragments, mma, ptx, softmax
from ..common.fragments import HALVES, Rows
from ..common.pages import PIECE, Chunk, locate
from ..common.slots import list_entry
from ..common.widen import Raw, Widener, interleave
from ..signatures.decode import WARPS


class Job(NamedTuple):
    token: Int32  # in [B, T] flattened
    kv_head: Int32
    first_head: Int32  # within the group
    split: Int32


def _this_job(p: Any) -> Job:
    rest, split = ptx.divide(ptx.fresh("ctaid.x"), p.splits)
    rest, strip = ptx.divide(rest, (p.group + 15) >> 4)
    token, kv_head = ptx.divide(rest, p.kv_heads)
    return Job(*map(cute.arch.make_warp_uniform, (token, kv_head, 16 * strip, split)))


class Kernel(Widener):
    threads = 32 * WARPS
    blocks_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.key_channels = 128 // self.bits  # in one load
        self.value_channels = min(self.key_channels, 16)
        self.row_bytes = 4 * self.head_dim + 16  # a warp's sums, then its peak and total
        self.shared_bytes = WARPS * 16 * self.row_bytes

    @cute.jit
    def run(self, p: Any) -> None:
        layout = cute.make_layout(self.shared_bytes)
        shared = ptx.address_of(SmemAllocator().allocate_tensor(Uint8, layout, byte_alignment=16))
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        job = _this_job(p)
        p = self.rescaled(p)
        query, rows = self.load_query(p, job), fragments.empty_rows(self.head_dim)
        stride, total = WARPS * p.splits, p.top_k << (p.block_shift - 4)
        for first in cutlass.range(WARPS * job.split + warp, total, 32 * stride, unroll=1):
            mine = self.find_piece(p, _this_job(p), first + stride * cute.arch.lane_idx(), total)
            self.walk(p, query, rows, mine)
        self.share(rows, shared + warp * 16 * self.row_bytes)
        cute.arch.sync_threads()
        job = _this_job(p)  # again, rather than held in registers all the while
        self.finish(p, job, shared, self.load_sink(p, job))

    def load_sink(self, p: Any, job: Job) -> Float32:
        head = cutlass.min(job.first_head + (cute.arch.thread_idx()[0] >> 3), p.group - 1)
        head += (ptx.divide(job.token, p.queries)[0] * p.kv_heads + job.kv_head) * p.group
        return ptx.load_if(p.has_sinks != 0, p.sinks + 4 * Int64(head), Float32(-ptx.INF))

    def load_query(self, p: Any, job: Job) -> list[Int32]:
        lane, size, halves = cute.arch.lane_idx(), self.key_channels, []
        for half in HALVES:
            head = job.first_head + (lane >> 2) + 8 * half
            row = Int64((job.token * p.kv_heads + job.kv_head) * p.group + head)
            first = p.query + 2 * (row * self.head_dim + (lane & 3) * size)
            offsets = [
                at + i for at in range(0, self.head_dim, 4 * size) for i in range(0, size, 8)
            ]
            halves.append(
                [w for at in offsets for w in ptx.load_words_if(head < p.group, first + 2 * at)]
            )
        words = [word for pair in zip(*halves, strict=True) for word in pair]
        return words if self.format is None else [self.multiply(w, self.sign(p)) for w in words]

    @cute.jit
    def find_piece(self, p: Any, job: Job, piece: Int32, total: Int32) -> Chunk:
        """Where a piece of the list's keys is in memory, with a count of 0 if it does not count."""
        entry, row = cutlass.min(piece, total - 1) >> (p.block_shift - 4), job.token * p.kv_heads
        block = list_entry(p, row + job.kv_head, entry)
        key_start, visible = p.key_start[job.token], p.visible[job.token]
        counts = (piece < total) & (block >= 0) & (block <= (visible - 1) >> p.block_shift)
        for first in cutlass.range(0, p.top_k, 16, unroll=1):
            for i in range_constexpr(16):
                other = list_entry(p, row + job.kv_head, cutlass.min(first + i, p.top_k - 1))
                counts &= (first + i >= entry) | (other != block)
        offset = ((block - entry) << p.block_shift) + PIECE * piece
        count = ptx.select(counts, visible - offset, 0)
        return locate(p, Chunk(key_start + offset, count, job.kv_head), PIECE)

    def take(self, mine: Chunk, lane: Int32) -> Chunk:
        """The piece that a lane has found."""
        first_key, count = (cute.arch.shuffle_sync(x, lane) for x in mine[:2])
        return Chunk(first_key, ptx.select(lane < 32, count, 0), mine.kv_head)

    def _load_row(self, p: Any, name: str, piece: Chunk, key: Int32, at: Int32, lanes: int) -> Any:
        """A row that `lanes` threads share, of which this is number `at`."""
        size = self.key_channels if name == "key" else self.value_channels
        row = Int64(piece.first_key + key) * p.kv_heads + piece.kv_head
        firsts = range(0, self.head_dim, lanes * size)
        return [self.load(p, name, key < piece.count, row, i + at * size, size) for i in firsts]

    def load_keys(self, p: Any, piece: Chunk) -> list[list[Raw]]:
        lane = cute.arch.lane_idx()
        return [self._load_row(p, "key", piece, (lane >> 2) + i, lane & 3, 4) for i in (0, 8)]

    def load_values(self, p: Any, piece: Chunk) -> list[list[Raw]]:
        lane = cute.arch.lane_idx()
        keys = [2 * (lane & 3) + i for i in (0, 1, 8, 9)]
        return [self._load_row(p, "value", piece, key, lane >> 2, 8) for key in keys]

    def prefetch(self, p: Any, mine: Chunk, number: Int32) -> None:
        """Ask L2 for a later piece: lanes 0 to 15 for its keys, and the others for its values."""
        piece, (is_value, key) = self.take(mine, number), ptx.divide(cute.arch.lane_idx(), 16)
        row, size = (
            Int64(piece.first_key + key) * p.kv_heads + piece.kv_head,
            self.head_dim * self.bits // 8,
        )
        live = (key < piece.count) & (p.ahead > 0)
        for offset in range(0, size, 128):
            ptx.prefetch_if(live, ptx.select(is_value != 0, p.value, p.key) + row * size + offset)
        if self.format == "nvfp4":
            scales = ptx.select(is_value != 0, p.value_block_scales, p.key_block_scales)
            ptx.prefetch_if(live, scales + row * (self.head_dim // 16))

    def _widen_row(self, row: list[Raw]) -> list[Int32]:
        return [word for raw in row for word in self.widen(raw)]

    def scores(self, query: list[Int32], keys: list[list[Raw]], count: Int32) -> Any:
        scores, column = fragments.zeros(PIECE), 2 * (cute.arch.lane_idx() & 3)
        rows = [self._widen_row(row) for row in keys]
        for k in range(self.head_dim // 16):
            pairs = [word for row in rows for word in row[2 * k : 2 * k + 2]]
            mma.multiply(scores, 0, query[4 * k : 4 * k + 4], pairs, self.dtype)
        for i in range(cute.size(scores)):
            seen = column + i // 4 * 8 + i % 2 < count
            scores[i] = ptx.select(seen, scores[i], -ptx.INF)
        return scores

    def add_values(self, rows: Rows, weights: list[Int32], values: list[list[Raw]]) -> None:
        for i, (a, b, c, d) in enumerate(zip(*map(self._widen_row, values), strict=True)):
            low, high = interleave(a, b), interleave(c, d)
            mma.multiply(rows.sums, 16 * i, weights, [low[0], high[0], low[1], high[1]], self.dtype)

    @cute.jit
    def walk(self, p: Any, query: list[Int32], rows: Rows, mine: Chunk) -> None:
        piece = self.take(mine, Int32(0))
        keys, values = self.load_keys(p, piece), self.load_values(p, piece)
        for ahead in cutlass.range(p.ahead, unroll=1):
            self.prefetch(p, mine, 1 + ahead)
        end = Int32(cute.arch.bfind(cutlass.Uint32(cute.arch.vote_ballot_sync(mine.count > 0)))) + 1
        for lane in cutlass.range(end, unroll=1):
            scores = self.scores(query, keys, piece.count)
            piece = self.take(mine, lane + 1)
            keys = self.load_keys(p, piece)
            self.prefetch(p, mine, lane + 1 + p.ahead)
            fragments.weigh_scores(rows, scores, [Boolean(True)] * 2, p.scale_log2)
            self.add_values(rows, fragments.round_weights(scores, self.dtype), values)
            values = self.load_values(p, piece)

    def share(self, rows: Rows, strip: Int32) -> None:
        """Write this warp's state to shared memory, with the channels back in order."""
        lane, size = cute.arch.lane_idx(), self.value_channels
        for half in HALVES:
            row = strip + ((lane >> 2) + 8 * half) * self.row_bytes
            sums = fragments.row_values(rows.sums, half)
            for odd in range(2):
                for i in range(0, self.head_dim // 8, 4):
                    channel = i // size * 8 * size + (2 * (lane & 3) + odd) * size + i % size
                    ptx.store_shared(row + 4 * channel, sums[odd::2][i : i + 4])
            state = [rows.peak[half], fragments.quad_sum(rows.total[half])]
            ptx.store_shared(row + 4 * self.head_dim, state)

    @cute.jit
    def finish(self, p: Any, job: Job, shared: Int32, sink: Float32) -> None:
        """Eight threads merge each row."""
        member, part = ptx.divide(cute.arch.thread_idx()[0], 8)
        strips = [shared + (16 * warp + member) * self.row_bytes for warp in range(WARPS)]
        states = [ptx.load_shared(at + 4 * self.head_dim, 2, Float32) for at in strips]
        peak = softmax.largest([Float32(softmax.LOWEST), *(state[0] for state in states)])
        factors = [ptx.exp2(state[0] - peak) for state in states]
        total = sum([factors[i] * states[i][1] for i in range(WARPS)])
        share, lse = softmax.finish_row(peak, total, ptx.select(p.splits > 1, -ptx.INF, sink))
        share *= self.tensor_scale(p, "value")
        live, row = job.first_head + member < p.group, job.token * p.kv_heads + job.kv_head
        row = Int64(row * p.group + job.first_head + member) * p.splits + job.split
        for first in range_constexpr(0, self.head_dim, 32):
            parts = [ptx.load_shared(at + 4 * (first + 4 * part), 4, Float32) for at in strips]
            sums = [share * sum([factors[w] * parts[w][i] for w in range(WARPS)]) for i in range(4)]
            sums = [ptx.select(lse == -ptx.INF, 0.0, x) for x in sums]
            element = row * self.head_dim + first + 4 * part
            ptx.store_if(live & (p.splits > 1), p.partials + 4 * element, sums)
            ptx.store_if(live & (p.splits == 1), p.output + 2 * element, ptx.pack(self.dtype, sums))
        ptx.store_if(
            live & (part == 0), ptx.select(p.splits > 1, p.partial_lse, p.lse) + 4 * row, [lse]
        )
