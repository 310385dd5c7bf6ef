"""How a stray kernel with TMA shares out a round's slabs, and loads their blocks.

A *lap* is one slab for each crew. A block takes bursts of consecutive laps in turn with the other
blocks, so that all work on the same segment and its queries stay in L2. One ring guards the slots
of keys and values; a new slot begins with each burst and each bucket. Every crew passes through
every slot, whether or not it has a slab there.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from ..cache import block_loads
from ..cache.block_loads import locate_parts
from ..cache.pages import Chunk
from ..cache.tiles import SwizzledTiles
from ..hardware import ptx
from ..hardware.pipeline import Ring
from .params import ROUND_WORDS, SLAB_WORDS, AttendStrays

MAX_BURST = 8  # laps; longer bursts reload fewer blocks but balance worse


class Lookup(NamedTuple):
    """What a thread reads about a lap, ahead of time."""

    starts: Int32  # lane i: whether crew i's slab needs a new slot
    pairs: Int32  # in this crew's slab
    query: Int32  # the first query row of the pair that holds this lane's row

    def source(self, p: Any, row: Int32) -> Int32:
        """The query row behind a slab's row. Padding gets -1."""
        place, head = ptx.divide(row, p.group)
        return ptx.select(place < self.pairs, self.query + head, -1)


def slot_count(block_bytes: int) -> int:
    """As many as fit 128 KB, each with a block's keys and values."""
    return min(4, 64 * 1024 // block_bytes)


def read_slab(p: Any, slab: Int32, end_slab: Int32, row: Int32, starts: Int32) -> Lookup:
    """`-row` serves as no pairs. With 0, ptxas would see a uniform value and wait for it here."""
    inside = slab < end_slab
    place = cutlass.min(ptx.divide(row, p.group)[0], p.crew_tokens - 1)
    return Lookup(
        starts,
        ptx.load_if(inside, ptx.address_of(p.slabs, slab * SLAB_WORDS + 2), -row),
        ptx.load_if(inside, ptx.address_of(p.slab_queries, slab * p.crew_tokens + place), Int32(0)),
    )


class Share(NamedTuple):
    """This block's laps."""

    first_slab: Int32  # of the round
    end_slab: Int32
    crews: Int32
    burst_shift: Int32  # log2 of the laps in a burst

    def slab(self, lap: Int32) -> Int32:
        """Crew 0's slab in a lap."""
        burst = lap >> self.burst_shift
        within = lap - (burst << self.burst_shift)
        burst = burst * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        return self.first_slab + ((burst << self.burst_shift) + within) * self.crews

    def starts(self, p: AttendStrays, lap: Int32) -> Int32:
        lane, first = cute.arch.lane_idx(), self.slab(lap)
        in_lap = (lane < self.crews) & (first + lane < self.end_slab)
        opens_burst = (lane == 0) & (lap & ((Int32(1) << self.burst_shift) - 1) == 0)
        begins = ptx.address_of(p.slabs, (first + lane) * SLAB_WORDS + 3)
        return ptx.load_if(in_lap & ~opens_burst, begins, Int32(opens_burst))

    def look_up(self, p: AttendStrays, lap: Int32, crew: Int32, row: Int32) -> Lookup:
        return read_slab(p, self.slab(lap) + crew, self.end_slab, row, self.starts(p, lap))


def make_share(p: AttendStrays, crews: int) -> Share:
    first, end = p.this_round[1], p.this_round[ROUND_WORDS + 1]
    laps = ptx.divide(end - first, crews * cute.arch.grid_dim()[0])[0]
    burst = cutlass.max(1, cutlass.min(laps >> 3, MAX_BURST))
    return Share(first, end, crews, cute.arch.make_warp_uniform(Int32(cute.arch.bfind(burst))))


def slots_around(starts: Int32, crew: Int32) -> tuple[Int32, Int32]:
    """How many slots a crew moves on before its slab of a lap, and how many after."""
    mask = cute.arch.vote_ballot_sync(starts != 0)
    return cute.arch.popc(mask & ((2 << crew) - 1)), cute.arch.popc(mask >> (crew + 1))


@cute.jit
def advance(ring: Ring, turn: Int32, slots: Int32, arrive: Constexpr) -> Int32:
    """Move on by some slots, from turn -1 at first. `arrive` signals for this consumer."""
    for _ in cutlass.range(slots, unroll=1):
        if turn >= 0:
            arrive(ring.empty(turn))
        turn += 1
        ring.wait_full(turn)
    return turn


def _load_slot(
    p: Any,
    tiles: SwizzledTiles,
    chunk: Chunk,
    targets: block_loads.Targets,
    ring: Ring,
    turn: Int32,
) -> None:
    parts = locate_parts(p, chunk, tiles.block_size)
    ring.wait_empty(turn)
    block_loads.load(p, tiles, parts, targets, ring, turn)


@cute.jit
def load_blocks(
    p: AttendStrays,
    share: Share,
    ring: Ring,
    first_tile: Int32,
    tiles: Constexpr,
    warp: Int32,
    warps: Constexpr,
) -> None:
    """The whole life of one warp, or of several that all widen. Lane i reads slab i of a burst."""
    lane = cute.arch.lane_idx()
    lap, turn = Int32(0), Int32(0)
    while share.slab(lap) < share.end_slab:
        slab = share.slab(lap) + lane
        inside = (lane < Int32(share.crews) << share.burst_shift) & (slab < share.end_slab)
        first_keys, heads, begins = [
            ptx.load_if(inside, ptx.address_of(p.slabs, slab * SLAB_WORDS + i), Int32(0))
            for i in (0, 1, 3)
        ]
        starts = cute.arch.vote_ballot_sync(begins != 0) | 1
        while starts != 0:
            source = Int32(cute.arch.bfind(starts & -starts))
            starts &= starts - 1
            first_key = cute.arch.make_warp_uniform(cute.arch.shuffle_sync(first_keys, source))
            head = cute.arch.make_warp_uniform(cute.arch.shuffle_sync(heads, source))
            chunk = Chunk(first_key, Int32(tiles.block_size), head)
            key = first_tile + ring.slot(turn) * 2 * tiles.block_bytes
            targets = {"key": key, "value": key + tiles.block_bytes}
            if const_expr(tiles.format is None):
                _load_slot(p, tiles, chunk, targets, ring, turn)
            else:
                if warp == 0:
                    _load_slot(p, tiles, chunk, targets, ring, turn)
                block_loads.widen(p, tiles, targets, ring, turn, warp, warps)
            turn += 1
        lap += Int32(1) << share.burst_shift
