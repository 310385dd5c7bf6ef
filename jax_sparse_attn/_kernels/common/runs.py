"""The producer side of a tile kernel with TMA: claim tiles, announce runs, load their blocks."""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute, range_constexpr

from ..signatures import ROUND_WORDS, RUN_WORDS, AttendTiles
from . import ptx
from .pipeline import Ring, load_block
from .tiles import locate_tile


class Run(NamedTuple):
    """The tokens of one tile that belong to one sequence."""

    steps: Int32  # negative when the kernel is done
    begin: Int32  # tokens, counted from the tile's first
    end: Int32
    batch: Int32
    kv_head: Int32
    first_query: Int32  # of the tile
    first_slot: Int32  # of the tile


class Feed(NamedTuple):
    """What the producer hands to the consumers, and the rings that guard it."""

    run_ring: Ring
    runs: cute.Tensor  # [Run's fields, slot]
    block_ring: Ring  # a step takes two turns: its keys, then its values
    steps: cute.Tensor  # [step_words, slot], written with the keys
    blocks: Int32  # the address of slot 0's tile

    def read_run(self, turn: Int32) -> Run:
        slot = self.run_ring.slot(turn)
        return Run(*(self.runs[i, slot] for i in range(len(Run._fields))))

    def await_steps(self, turn: Int32) -> Int32:
        """Wait for a run, and return its number of steps."""
        self.run_ring.wait_full(turn)
        return cute.arch.make_warp_uniform(self.read_run(turn).steps)


@cute.jit
def _claim_tile(p: AttendTiles) -> Int32:
    """Only lane 0's result counts, so that nobody waits for it until it is broadcast."""
    claimed = Int32(0)
    if cute.arch.lane_idx() == 0:
        claimed = cute.arch.atomic_add(p.tile_counter.iterator, Int32(1))
    return claimed


@cute.jit
def _announce(feed: Feed, turn: Int32, run: Run) -> None:
    feed.run_ring.wait_empty(turn)
    if cute.arch.lane_idx() == 0:
        for i in range_constexpr(len(run)):
            feed.runs[i, feed.run_ring.slot(turn)] = run[i]
    feed.run_ring.publish(turn)


@cute.jit
def _load_steps(
    p: AttendTiles, feed: Feed, run: Run, key_start: Int32, turn: Int32, shape: Constexpr
) -> None:
    """Lane i copies word i of each step, and fetches it one step ahead."""
    lane, words, ring = cute.arch.lane_idx(), feed.steps.shape[0], feed.block_ring
    block_bytes = 2 * shape[0] * shape[1]
    address = ptx.address_of(p.steps, (run.first_slot + run.begin) * p.top_k * words + lane)
    word = ptx.load_if((lane < words) & (run.steps > 0), address, Int32(0))
    for step in cutlass.range(run.steps, unroll=1):
        address += 4 * words
        following = ptx.load_if((lane < words) & (step + 1 < run.steps), address, Int32(0))
        first_key = key_start + cute.arch.shuffle_sync(word, 0) * shape[0]
        count = cute.arch.shuffle_sync(word, 1)
        for i in range_constexpr(2):
            ring.wait_empty(turn + i)
            if cutlass.const_expr(i == 0):
                if lane < words:
                    feed.steps[lane, ring.slot(turn)] = word
                cute.arch.sync_warp()
            with cute.arch.elect_one():
                full, tile = ring.full(turn + i), feed.blocks + ring.slot(turn + i) * block_bytes
                cute.arch.mbarrier_arrive_and_expect_tx(full, block_bytes)
                load_block(
                    (p.key_map, p.value_map)[i], first_key, count, run.kv_head, shape, tile, full
                )
        word = following
        turn += 2


@cute.jit
def produce_runs(p: AttendTiles, feed: Feed, crews: Constexpr, shape: Constexpr) -> None:
    """One warp's whole life. Tiles differ in cost, so blocks claim them from a counter."""
    run_turn, block_turn = Int32(0), Int32(0)
    index = p.this_round[0] + cute.arch.block_idx()[0]
    while index < p.this_round[ROUND_WORDS]:
        claimed = _claim_tile(p)
        tile, begin = locate_tile(p, index, crews), Int32(0)
        while begin < tile.tokens:
            header = (tile.first_slot + begin) * RUN_WORDS
            steps, end, key_start = p.runs[header], p.runs[header + 1], p.runs[header + 2]
            run = Run(
                steps, begin, end, tile.batch, tile.kv_head, tile.first_query, tile.first_slot
            )
            _announce(feed, run_turn, run)
            _load_steps(p, feed, run, key_start, block_turn, shape)
            run_turn += 1
            block_turn += 2 * steps
            begin = end
        index = p.this_round[0] + cute.arch.grid_dim()[0] + cute.arch.shuffle_sync(claimed, 0)
    _announce(feed, run_turn, Run(*[Int32(-1)] * len(Run._fields)))
