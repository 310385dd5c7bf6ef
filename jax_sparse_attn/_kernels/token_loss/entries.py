"""What both kernels do: hold a query's index heads, and multiply its listed keys with them.

Heads are padded to 64. Each of four warps copies its own 16 entries of a tile, a tile ahead.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ..hardware import cta, fragments, gather, mma, ptx
from ..variant import Variant
from .params import MAX_HEADS, Entries

WARPS = 4
TILE = 16 * WARPS  # entries


class Query(NamedTuple):
    base: Int32  # of shared memory
    token: Int32
    first_key: Int32  # of its batch row
    length: Int32
    weights: list[Float32]  # of this thread's columns

    def at(self, p: Entries, entry: Int32) -> Int64:
        """The offset of an entry's word, in arrays like the lists."""
        return 4 * (Int64(self.token) * p.top_k + entry)

    def listed(self, p: Entries, entry: Int32) -> Int32:
        return ptx.load_if(entry < self.length, p.token_indices + self.at(p, entry), Int32(-1))


def own_heads() -> list[Int32]:
    """This thread's columns."""
    return [8 * (i // 2) + 2 * (cute.arch.lane_idx() & 3) + i % 2 for i in range(MAX_HEADS // 4)]


class EntryKernel(ptx.Static):
    """Shared memory: the heads, and two tiles of keys."""

    threads = 32 * WARPS
    ctas_per_sm = 0

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.shared_bytes = (MAX_HEADS + 2 * TILE) * mma.row_bytes(self.head_dim)

    def heads(self, query: Query) -> mma.Tile:
        return mma.Tile(query.base, self.head_dim, self.dtype)

    def keys(self, query: Query, entry: Int32) -> mma.Tile:
        """From a multiple of 16 on."""
        return self.heads(query).at(MAX_HEADS + (entry & 2 * TILE - 1))

    def hold_query(self, p: Entries) -> Query:
        """It also requests the first tile."""
        base, token = cta.allocate_bytes(self.shared_bytes, 128), cute.arch.block_idx()[0]
        first, row = 16 * cta.warp_number(), cute.arch.lane_idx() & 15
        weights = [
            ptx.load_if(head < p.heads, p.weights + 4 * Int64(token * p.heads + head), Float32(0))
            for head in own_heads()
        ]
        first_key = p.key_row[ptx.divide(token, p.queries)[0]] * p.keys
        length = cute.arch.make_warp_uniform(p.top_k_lengths[token])
        query = Query(base, token, first_key, length, weights)
        source = ptx.select(first + row < p.heads, token * p.heads + first + row, -1)
        gather.gather_warp_tile(p.query, source, self.head_dim, self.heads(query).at(first).address)
        self.request(p, query, first, query.listed(p, first + row))
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        return query

    def request(self, p: Entries, query: Query, entry: Int32, listed: Int32) -> None:
        """Start copying a warp tile. Lanes i and 16 + i give its entry i."""
        source = ptx.select(listed >= 0, query.first_key + listed, -1)
        gather.gather_warp_tile(p.key, source, self.head_dim, self.keys(query, entry).address)

    def products(self, query: Query, entry: Int32) -> cute.Tensor:
        """A warp tile of entries against the heads."""
        products = fragments.accumulator(MAX_HEADS)
        mma.tile_times_transposed(
            products, self.keys(query, entry), self.heads(query), self.head_dim
        )
        return products
