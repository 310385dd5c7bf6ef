"""Attention to one chunk of 64 keys, by a block of four warps with 16 rows each.

Shared memory is one padded tile of keys and one of values, which first stages the queries. The
values load while Q @ K.T runs, and the next keys while P @ V does. There is no deeper pipeline:
several blocks share an SM and hide each other's waits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint8, cute
from cutlass.memory import SmemAllocator

from ..catalog import Variant
from ..common import fragments, gather, ptx
from ..common.fragments import Rows

CHUNK = 64  # keys
ROWS = 64
uniform = cute.arch.make_warp_uniform  # lets a value live in the warp's uniform registers


class Chunk(NamedTuple):
    """Where some keys or values are."""

    first_key: Int32  # in the keys flattened to [rows, K, H]
    count: Int32  # those past it are zeroed, not read; not positive for no chunk at all
    kv_head: Int32


class Products(ptx.Static):
    """The base of both portable kernels."""

    threads = 128

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim and variant.block_size
        self.dtype = ptx.DTYPES[variant.dtype]
        self.head_dim, self.block_size = variant.head_dim, variant.block_size
        self.row_bytes = gather.padded_row_bytes(self.head_dim)
        self.tile_bytes = CHUNK * self.row_bytes
        self.shared_bytes = 2 * self.tile_bytes
        self.blocks_per_sm = 2 if self.head_dim == 128 else 3  # what the registers allow

    def allocate(self) -> Int32:
        """The address of the key tile; the value tile follows it."""
        layout = cute.make_layout(self.shared_bytes)
        return ptx.address_of(SmemAllocator().allocate_tensor(Uint8, layout, byte_alignment=128))

    def warp(self) -> Int32:
        return uniform(cute.arch.warp_idx())

    def _load(self, p: Any, source: Int64, chunk: Chunk, tile: Int32) -> None:
        vectors, head_bytes = self.head_dim // 8, 2 * self.head_dim
        thread_row, vector = ptx.divide(ptx.fresh("tid.x"), vectors)
        head = Int64(chunk.first_key + thread_row) * p.kv_heads + chunk.kv_head
        source += head * head_bytes + 16 * vector
        tile += thread_row * self.row_bytes + 16 * vector
        for row in range(0, CHUNK, stride := self.threads // vectors):
            ptx.copy_async_if(thread_row < chunk.count - row, tile + row * self.row_bytes, source)
            source = ptx.step_address(source, p.kv_heads, stride * head_bytes)
        cute.arch.cp_async_commit_group()

    def begin(self, p: Any, tiles: Int32, sources: Int32, first: Chunk) -> list[Int32]:
        """Load the first keys and the queries, whose rows lanes 0 to 15 name, and return those."""
        strip = tiles + self.tile_bytes + self.warp() * 16 * self.row_bytes
        cute.arch.sync_threads()  # the previous values have been read
        gather.gather_strip(p.query, sources, self.head_dim, strip)
        self._load(p, p.key, first, tiles)
        return gather.read_strip(self.head_dim, strip)

    def _multiply(
        self, result: cute.Tensor, n: int, a: Sequence[Int32], b: Sequence[Int32]
    ) -> None:
        """Add a 16 x 16 x 16 product to columns 16n to 16n + 15."""
        kind = ptx.SUFFIXES[self.dtype]
        operands = ", ".join(ptx.operands(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
        for half in range(2):
            at = range(8 * n + 4 * half, 8 * n + 4 * half + 4)
            inputs = (*a, *b[2 * half : 2 * half + 2], *(result[i] for i in at))
            for i, value in zip(at, ptx.asm(text, *inputs, outputs=[Float32] * 4), strict=True):
                result[i] = value

    def _add_scores(self, scores: cute.Tensor, query: Sequence[Int32], tile: Int32) -> None:
        lane = cute.arch.lane_idx()
        tile += ((lane & 7) + (lane >> 4) * 8) * self.row_bytes + (lane >> 3 & 1) * 16
        for k in range(self.head_dim // 16):
            for n in range(CHUNK // 16):
                keys = ptx.load_matrices(tile + 16 * n * self.row_bytes + 32 * k)
                self._multiply(scores, n, query[4 * k : 4 * k + 4], keys)

    def _add_values(self, sums: cute.Tensor, weights: Sequence[Int32], tile: Int32) -> None:
        lane = cute.arch.lane_idx()
        tile += (lane & 15) * self.row_bytes + (lane >> 4) * 16
        for k in range(CHUNK // 16):
            for n in range(self.head_dim // 16):
                values = ptx.load_matrices(tile + 16 * k * self.row_bytes + 32 * n, transposed=True)
                self._multiply(sums, n, weights[4 * k : 4 * k + 4], values)

    @cute.jit
    def attend(
        self,
        p: Any,
        tiles: Int32,
        rows: Rows,
        query: Sequence[Int32],
        chunks: tuple[Chunk, Chunk],
        wanted: Sequence[Boolean],
        limits: Sequence[Int32],
    ) -> None:
        """Attend to the first chunk, whose keys are on their way, and request the second's keys."""
        busy = cute.arch.vote_any_sync(wanted[0] | wanted[1])
        scores = fragments.accumulator(CHUNK)
        scores.fill(0.0)
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        self._load(p, p.value, chunks[0], tiles + self.tile_bytes)
        if busy:
            self._add_scores(scores, query, tiles)
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        if chunks[1].count > 0:
            self._load(p, p.key, chunks[1], tiles)
        if busy:
            fragments.softmax_step(rows, scores, wanted, limits, p.scale_log2)
            weights = fragments.round_weights(scores, self.dtype)
            self._add_values(rows.sums, weights, tiles + self.tile_bytes)
