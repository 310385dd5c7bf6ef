"""P and dS into the workspace, on the warps of chunks_portable.py. It also takes dQ = dS @ K.

Warps 0 and 1 have half of the channels of Q @ K.T each, and warps 2 and 3 of dO @ V.T.
"""

from typing import NamedTuple

from cutlass import Int32, cute

from ..hardware import cta, fragments, ptx
from . import d_scores
from .chunks_portable import PortableKernel, as_accumulator
from .d_scores import Statistics
from .params import CHUNK, Tokens
from .work_items import WorkItem


class State(NamedTuple):
    held: list[Int32]
    statistics: Statistics
    index: Int32
    d_query: list[cute.Tensor]


class Kernel(PortableKernel):
    product_tokens = CHUNK

    def request_heads(self, p: Tokens, work_item: WorkItem, tile: Int32) -> None:
        self.copy_heads(p, work_item, p.query, self.head_dim, range(16), tile)
        self.copy_heads(
            p, work_item, p.d_output, self.channels.value_dim, range(16), tile + 128 * 16
        )

    def begin(self, p: Tokens, index: Int32, tile: Int32) -> State:
        """Zeros fill the output gradients up to the queries' width."""
        warp, width = cta.warp_number(), self.channels.value_dim // 8
        held = self.hold(tile + 128 * 16 * (warp >> 1), warp & 1)
        held[width:] = [ptx.select(warp < 2, word, 0) for word in held[width:]]
        statistics = d_scores.read_statistics(p, self.locate(p, index), Int32(0), self.dtype)
        return State(held, statistics, index, self.empty_sums(self.head_dim))

    def score(self, state: State, base: Int32, tile: Int32) -> cute.Tensor:
        warp = cta.warp_number()
        mine = tile + 2 * CHUNK * self.channels.value_first * (warp >> 1)
        self.swap_products(base, state.held, mine, warp & 1)
        return as_accumulator(self.pair_sum(base, 0))

    def step(
        self,
        p: Tokens,
        state: State,
        base: Int32,
        tile: Int32,
        words: list[Int32],
        scores: cute.Tensor,
    ) -> None:
        warp, (counted, first), rows = cta.warp_number(), words, state.statistics
        d_scores.recompute_weights(p, scores, counted, rows)
        weights = fragments.round_weights(scores, self.dtype)
        d_scores.share_weights(scores, rows)
        shared = fragments.round_weights(scores, self.dtype)
        slopes = as_accumulator(self.pair_sum(base, 1))
        d_scores.find_d_scores(p, ptx.unpack(self.dtype, weights), slopes, rows)
        both = [fragments.round_weights(slopes, self.dtype), shared]
        self.workspace.write_quarter(self.workspace.address(p, state.index, first), both, warp)
        self.add_weighted(state.d_query, both[0], tile, self.head_dim)

    def finish(self, p: Tokens, state: State, work_item: WorkItem) -> None:
        factors = [ptx.load_factor(p.row_factors, work_item.batch(p))] * 2
        self.store_sums(p, work_item, state.d_query, factors, (p.d_query, self.head_dim))
