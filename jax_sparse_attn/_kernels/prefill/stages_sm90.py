"""A consumer's side of the feed on Hopper, for a loop that cannot wait for address arithmetic.

Each instruction in a step delays the consumer's next product by some four clocks. So a step's two
stages are counted as a pair, without division, and every address is a held base plus a multiple of
the pair. A base that went through `uniform` is held; ptxas would derive any other anew each step.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from ..attention.products_sm90 import Products
from ..hardware import ptx, wgmma
from ..hardware.pipeline import Pipeline, arrive_as_warp, barrier_at
from .params import HOLES_SHIFT
from .tile_producer import Feed, uniform

KEYS, VALUES = range(2)  # the stages of a pair


class Place(NamedTuple):
    """Where a step is in the block pipeline."""

    pair: Int32
    phase: Int32


class Stages(ptx.Static):
    def __init__(
        self, feed: Feed, products: Products, consumer: Int32, last_step: Pipeline
    ) -> None:
        words, stages = feed.steps.shape
        self.pairs, self.words_bytes = stages // 2, 8 * words
        self.tiles_bytes = products.key_bytes + products.block_bytes
        self.barriers = uniform(ptx.address_of(feed.block_pipeline.barriers))
        self.words = uniform(ptx.address_of(feed.steps))
        self.masks = uniform(ptx.address_of(feed.steps) + 8 + 8 * consumer)
        self.query_empty = uniform(feed.query_pipeline(consumer).empty(0).toint())
        self.last_step = uniform(last_step.empty(0).toint())
        queries = products.tile(feed.queries + consumer * products.query_bytes, products.rows)
        self.queries = wgmma.describe(queries)
        self.first_keys = wgmma.describe(products.tile(feed.blocks, products.block_size))
        parts = products.value_parts(feed.blocks + products.key_bytes)
        self.first_values = [wgmma.describe(part) for part in parts]

    def following(self, at: Place) -> Place:
        if self.pairs.bit_count() == 1:
            laps = at.pair + 1 >> self.pairs.bit_length() - 1
            return Place(at.pair + 1 & self.pairs - 1, at.phase ^ laps)
        wraps = at.pair == self.pairs - 1
        return Place(ptx.select(wraps, 0, at.pair + 1), at.phase ^ Int32(wraps))

    def wait(self, at: Place, stage: int) -> None:
        cute.arch.mbarrier_wait(barrier_at(self.barriers + 16 * at.pair + 8 * stage), at.phase)

    def release(self, at: Place, stage: int) -> None:
        arrive_as_warp(barrier_at(self.barriers + 16 * at.pair + 8 * (2 * self.pairs + stage)))

    def release_operands(self, at: Place, last: Boolean) -> None:
        """Those of Q @ K.T: the keys, and in a span's last step the queries."""
        self.release(at, KEYS)
        arrive_as_warp(barrier_at(self.query_empty), condition=last)

    def signal_last_step(self, last: Boolean) -> None:
        arrive_as_warp(barrier_at(self.last_step), condition=last)

    def block(self, at: Place) -> tuple[Int32, Int32]:
        """A step's block and its holes."""
        block, extent = ptx.load_shared(self.words + self.words_bytes * at.pair, 2)
        return block, extent >> HOLES_SHIFT

    def mask(self, at: Place) -> list[Int32]:
        """The consumer's tokens that want a step."""
        return ptx.load_shared(self.masks + self.words_bytes * at.pair, 2)

    @cute.jit
    def await_step(self, at: Place, exists: Boolean) -> Boolean:
        """Wait for a step's keys, and return whether this consumer takes it."""
        if exists:
            self.wait(at, KEYS)
        low, high = self.mask(at)
        return cute.arch.vote_any_sync(low | high != 0)

    def start_scores(self, scores: cute.Tensor, at: Place) -> None:
        wgmma.start(scores, self.queries, self.first_keys.moved(at.pair, self.tiles_bytes))

    def values(self, at: Place) -> list[wgmma.Operand]:
        return [part.moved(at.pair, self.tiles_bytes) for part in self.first_values]
