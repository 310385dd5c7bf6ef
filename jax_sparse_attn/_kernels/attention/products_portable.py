"""Attention to one chunk of 64 keys, by a CTA of four warps with 16 rows each.

Shared memory is one tile of keys and one of values, which first stages the queries. The
values load while Q @ K.T runs, and the next keys while P @ V does. There is no deeper pipeline:
several CTAs share an SM and hide each other's waits.
"""

from collections.abc import Sequence

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from ..cache import block_copies
from ..cache.pages import PIECE, Chunk, locate
from ..cache.params import Cache
from ..cache.reader import Attends, CacheReader, read_key_scale
from ..hardware import cta, fragments, gather, mma
from ..variant import Variant
from . import online_softmax
from .online_softmax import Rows

CHUNK = 64  # keys
ROWS = 64
uniform = cute.arch.make_warp_uniform  # lets a value live in the warp's uniform registers


class Products(CacheReader):
    """The base of the kernels that walk chunks of keys."""

    threads = 128

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.block_size = variant.block_size or 128
        self.row_bytes = mma.row_bytes(self.head_dim)
        self.tile_bytes = CHUNK * self.row_bytes
        self.shared_bytes = 2 * self.tile_bytes
        self.ctas_per_sm = 2 if self.head_dim == 128 else 3  # what the registers allow

    def allocate(self) -> Int32:
        """The address of the key tile; the value tile follows it."""
        return cta.allocate_bytes(self.shared_bytes, 128)

    def load_chunk(self, cache: Cache, name: str, chunk: Chunk, tile: Int32) -> None:
        """Start filling a tile with keys or values. Here and below, the cache is from `at_head`."""
        place, shape = mma.place(self.head_dim), (CHUNK, self.head_dim)
        chunk = chunk._replace(kv_head=Int32(0))
        if not self.quantized:
            array = getattr(cache, name)
            block_copies.copy_block(
                array, cache.token_rows, cache.pages, chunk, shape, self.threads, place, tile
            )
        else:
            first = PIECE * cta.warp_number()  # a piece each
            piece, start = (
                locate(cache.pages, chunk.after(first), PIECE),
                tile + first * self.row_bytes,
            )
            self.fetch_piece(cache, name, piece, lambda *at: start + place(*at))
            cute.arch.cp_async_commit_group()

    def await_chunk(self, cache: Cache, name: str, tile: Int32) -> None:
        """Finish `load_chunk`. Call once for each, from all threads."""
        cute.arch.cp_async_wait_group(0)
        if self.quantized:
            cute.arch.sync_warp()
            first = PIECE * cta.warp_number()
            rows, scale = (first, first + PIECE, 8), name == "key" and read_key_scale(cache)
            self.dequantize_rows(scale, name, rows, mma.place(self.head_dim), tile)
        cute.arch.sync_threads()

    def begin(
        self, cache: Cache, query: Int64, tiles: Int32, sources: Int32, first: Chunk
    ) -> list[Int32]:
        """Load the first keys and the queries, whose rows lanes 0 to 15 name, and return those."""
        warp_tile = tiles + self.tile_bytes + cta.warp_number() * 16 * self.row_bytes
        cute.arch.sync_threads()  # the previous values have been read
        gather.gather_warp_tile(query, sources, self.head_dim, warp_tile)
        self.load_chunk(cache, "key", first, tiles)
        return gather.read_warp_tile(self.head_dim, warp_tile)

    @cute.jit
    def attend(
        self,
        p: Attends,
        tiles: Int32,
        rows: Rows,
        query: Sequence[Int32],
        chunks: tuple[Chunk, Chunk],
        wanted: Sequence[Boolean],
        limits: Sequence[Int32],
        holes: Int32,
        find_hidden: Constexpr = None,
    ) -> None:
        """Attend to the first chunk, whose keys are on their way, and request the second's keys."""
        busy = cute.arch.vote_any_sync(wanted[0] | wanted[1])
        scores = fragments.zeros(CHUNK)
        self.await_chunk(p.cache, "key", tiles)
        self.load_chunk(p.cache, "value", chunks[0], tiles + self.tile_bytes)
        if busy:
            mma.add_transposed(scores, query, mma.Tile(tiles, self.head_dim, self.dtype))
        self.await_chunk(p.cache, "value", tiles + self.tile_bytes)
        if chunks[1].count > 0:
            self.load_chunk(p.cache, "key", chunks[1], tiles)
        if busy:
            online_softmax.softmax_step(
                rows, scores, wanted, limits, holes, p.scale_log2, find_hidden
            )
            weights = fragments.round_weights(scores, self.values.dtype)
            values = mma.Tile(tiles + self.tile_bytes, self.head_dim, self.values.dtype)
            mma.add_product(rows.acc_o, weights, values)
