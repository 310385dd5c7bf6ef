"""Token-sparse attention, on the warps of chunks_portable.py.

In Q @ K.T a warp has half of the chunk's tokens and half of the channels.
"""

from typing import NamedTuple

from cutlass import Int32, cute, range_constexpr

from ..hardware import cta, fragments
from . import token_softmax
from .chunks_portable import PortableKernel, as_accumulator
from .params import CHUNK, Tokens
from .token_softmax import TokenRows
from .work_items import WorkItem


class State(NamedTuple):
    query: list[Int32]
    rows: TokenRows
    acc_o: list[cute.Tensor]


class Kernel(PortableKernel):
    product_tokens, is_forward = CHUNK // 2, True

    def request_heads(self, p: Tokens, work_item: WorkItem, tile: Int32) -> None:
        self.copy_heads(p, work_item, p.query, self.head_dim, range(self.heads), tile)

    def begin(self, p: Tokens, index: Int32, tile: Int32) -> State:
        query, rows = self.hold(tile, cta.warp_number() & 1), token_softmax.empty_token_rows()
        return State(query, rows, self.empty_sums(self.channels.value_dim))

    def score(self, state: State, base: Int32, tile: Int32) -> cute.Tensor:
        warp = cta.warp_number()
        self.swap_products(base, state.query, tile + 128 * 16 * (warp >> 1), warp & 1)
        return as_accumulator(self.pair_sum(base, 0) + self.pair_sum(base, 1))

    @cute.jit
    def step(
        self,
        p: Tokens,
        state: State,
        base: Int32,
        tile: Int32,
        words: list[Int32],
        scores: cute.Tensor,
    ) -> None:
        factors, acc_o = state.rows.step(p, scores, words[0]), state.acc_o
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            for i in range_constexpr(16 * len(acc_o)):
                acc_o[i // 16][i % 16] *= factors[i // 2 % 2]
        values = tile + 2 * CHUNK * self.channels.value_first
        weights = fragments.round_weights(scores, self.dtype)
        self.add_weighted(acc_o, weights, values, self.channels.value_dim)

    def finish(self, p: Tokens, state: State, work_item: WorkItem) -> None:
        factors = state.rows.finish(p, work_item, Int32(0), cta.warp_number() == 0)
        self.store_sums(p, work_item, state.acc_o, factors, (p.output, self.channels.value_dim))
