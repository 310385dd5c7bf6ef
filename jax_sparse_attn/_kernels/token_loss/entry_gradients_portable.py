"""The gradients of a list's index scores.

A warp multiplies its entries again, and adds their dK to global memory. The tile's dS then goes
through shared memory, and each warp sums dQ for 16 of the heads.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ..attention.relu import relu
from ..gradients import accumulate
from ..hardware import cta, fragments, mma, ptx
from ..hardware.fragments import HALVES
from ..variant import Variant, capability
from .entries import TILE, WARPS, EntryKernel, Query, own_heads
from .params import MAX_HEADS, Entries

PART = 32  # channels of dK in registers at a time


class Kernel(EntryKernel):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.how = "vectors" if capability(variant.arch) >= 90 else "scalars"
        self.d_scores_at = self.shared_bytes
        self.shared_bytes += TILE * mma.row_bytes(MAX_HEADS)

    def d_score_tile(self, query: Query) -> mma.Tile:
        return mma.Tile(query.base + self.d_scores_at, MAX_HEADS, self.dtype)

    @cute.jit
    def run(self, p: Entries) -> None:
        query, first, row = self.hold_query(p), 16 * cta.warp_number(), cute.arch.lane_idx() & 15
        factor = ptx.load_factor(p.factors, query.token)
        d_query, d_weights = fragments.zeros(self.head_dim), fragments.zeros(MAX_HEADS // 2)
        following, current = query.listed(p, first + TILE + row), self.read_entries(p, query, first)
        for start in cutlass.range(0, query.length, TILE, unroll=1):
            entry, (keys, cotangents) = start + first, current
            self.request(p, query, entry + TILE, following)
            following = query.listed(p, entry + 2 * TILE + row)
            current = self.read_entries(p, query, entry + TILE)
            cute.arch.cp_async_wait_group(1)
            cute.arch.sync_warp()
            d_scores = self.d_scores(query, entry, keys, cotangents, d_weights)
            self.d_score_tile(query).at(first).store(d_scores)
            self.add_d_keys(p, query, keys, d_scores, factor)
            cute.arch.sync_threads()
            for other in range_constexpr(0, TILE, 16):
                left = self.d_score_tile(query).at(other, first).across(transposed=True)
                mma.add_product(d_query, left, self.keys(query, start + other))
            cute.arch.sync_threads()
        cute.arch.cp_async_wait_group(0)
        self.write_d_query(p, query, first, d_query, factor)
        self.write_d_weights(p, query, d_weights)

    def read_entries(self, p: Entries, query: Query, first: Int32) -> list[list[Int32]]:
        """The token and the cotangent's bits, for each half of a warp tile."""
        entries = [first + (cute.arch.lane_idx() >> 2) + 8 * half for half in HALVES]
        cotangents = [
            ptx.load_if(entry < query.length, p.d_scores + query.at(p, entry), Int32(0))
            for entry in entries
        ]
        return [[query.listed(p, entry) for entry in entries], cotangents]

    def d_scores(
        self,
        query: Query,
        entry: Int32,
        keys: list[Int32],
        cotangents: list[Int32],
        d_weights: cute.Tensor,
    ) -> list[Int32]:
        """Of the products, as a left operand. It also adds to this thread's `d_weights`."""
        products = self.products(query, entry)
        for half in HALVES:
            cotangent = ptx.select(keys[half] >= 0, cotangents[half], 0).bitcast(Float32)
            for column, i in enumerate(fragments.elements(products, half)):
                d_weights[column] += relu(products[i]) * cotangent
                products[i] = ptx.select(products[i] > 0.0, cotangent * query.weights[column], 0.0)
        return fragments.round_weights(products, self.dtype)

    def add_d_keys(
        self, p: Entries, query: Query, keys: list[Int32], d_scores: list[Int32], factor: Float32
    ) -> None:
        first_slot = ptx.divide(query.token, p.queries)[0] * p.keys
        rows = [ptx.select(key >= 0, first_slot + key, -1) for key in keys]
        for first in range(0, self.head_dim, PART):
            sums = fragments.zeros(PART)
            mma.add_product(sums, d_scores, self.heads(query).at(0, first))
            sums.store(sums.load() * factor)
            accumulate.add_rows(p.key_sums, sums, rows, self.head_dim, first, self.how)

    def write_d_query(
        self, p: Entries, query: Query, first: Int32, d_query: cute.Tensor, factor: Float32
    ) -> None:
        lane = cute.arch.lane_idx()
        for half in HALVES:
            head, values = first + (lane >> 2) + 8 * half, fragments.row_values(d_query, half)
            row = p.d_query + 4 * (
                Int64(query.token * p.heads + head) * self.head_dim + 2 * (lane & 3)
            )
            for i in range(0, len(values), 2):
                ptx.store_if(head < p.heads, row + 16 * i, [x * factor for x in values[i : i + 2]])

    def write_d_weights(self, p: Entries, query: Query, d_weights: cute.Tensor) -> None:
        """They meet where dS was."""
        words, thread = self.d_score_tile(query).address, ptx.fresh("tid.x")
        for column, head in enumerate(own_heads()):
            total = d_weights[column]
            for distance in (4, 8, 16):
                total += cute.arch.shuffle_sync_bfly(total, distance)
            ptx.store_shared(words + 4 * (WARPS * head + cta.warp_number()), [total])
        cute.arch.sync_threads()
        a, b, c, d = ptx.load_shared(words + 4 * WARPS * (thread & MAX_HEADS - 1), WARPS, Float32)
        address = p.d_weights + 4 * Int64(query.token * p.heads + thread)
        ptx.store_if(thread < p.heads, address, [a + b + (c + d)])
