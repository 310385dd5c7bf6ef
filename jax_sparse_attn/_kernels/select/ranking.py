"""An exact running top-k of block scores, in registers.

Two threads of a quad keep one row's candidates, sorted: the first the better half. Blocks come
in ascending order and must beat a candidate to displace it, so ties go to the lower block.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ..attention import masks, softmax
from ..attention.ranks import EMPTY, FORCED, rank_of
from ..attention.spans import find_span
from ..cache.pages import PIECE, Chunk
from ..hardware import fragments, ptx
from ..hardware.fragments import HALVES
from ..hardware.ptx import NAN
from ..splits.records import Split, find_split
from .params import NARROW, STEP_KEYS, WIDE, ChooseBlocks, ScoreBlocks

INF_BITS = 0x7F800000


class Tile(NamedTuple):
    """Consecutive rows of one batch row."""

    batch_token: Int32  # the batch row's first, in [B, T] flattened
    first_row: Int32  # within the batch row
    end_row: Int32

    def token(self, p: ScoreBlocks, row: Int32) -> Int32:
        return self.batch_token + ptx.divide(row, p.index_heads)[0]

    def tokens(self, p: ScoreBlocks) -> tuple[Int32, Int32]:
        return self.token(p, self.first_row), self.token(p, self.end_row - 1) + 1


def locate_tile(p: ScoreBlocks | ChooseBlocks, index: Int32, rows: Int32 | int) -> Tile:
    batch, position = ptx.divide(p.first_tile + index, p.row_tiles)
    end = cutlass.min((position + 1) * rows, p.queries * p.index_heads)
    return Tile(batch * p.queries, position * rows, end)


def _split_number() -> Int32:
    """Among all tiles' splits. Later tiles see more keys, so they start first."""
    return cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]


def this_split(p: ScoreBlocks) -> Split:
    """Its tile counts from the query chunk's first."""
    return find_split(p.splits, _split_number())


class Sweep(NamedTuple):
    """This split's share of the keys of one span of tokens."""

    end: Int32  # the token after the span
    first_step: Int32
    end_step: Int32
    keys: Chunk  # from the sequence's start


def next_sweep(p: ScoreBlocks, begin: Int32, last: Int32) -> Sweep:
    end, key_start, keys = find_span(p, Int32(0), begin, last)
    split, steps = this_split(p), (keys + STEP_KEYS - 1) >> 7
    units = ptx.divide_by(steps + p.parts - 1, p.per_block)  # `parts` steps end with a block
    each = ptx.divide(units + split.count - 1, split.count)[0]
    first, last = (cutlass.min(each * n, units) * p.parts for n in (split.number, split.number + 1))
    return Sweep(end, first, last, Chunk(key_start, keys, Int32(0)))


def load_queries(p: ScoreBlocks, tile: Tile, first_row: Int32, width: int) -> list[Int32]:
    """The warp tile at a tile's `first_row`, as a left operand. `width` is in units of 16 bits."""
    lane, words = cute.arch.lane_idx(), []
    for i in range(width // 4):
        row = tile.first_row + first_row + (lane >> 2) + i % 2 * 8
        element = (Int64(tile.batch_token) * p.index_heads + row) * width + i // 2 * 8
        address = p.query + 2 * element + 4 * (lane & 3)
        words.append(ptx.load_if(row < tile.end_row, address, Int32(0)))
    return words


def times_sign(words: list[Int32], sign: Float32) -> list[Int32]:
    """Each holds four e4m3 values."""
    [both] = ptx.pack(cutlass.Float16, [sign, sign])
    step = "cvt.rn.f16x2.e4m3x2 x, {0}; mul.f16x2 x, x, $2; cvt.rn.satfinite.e4m3x2.f16x2 {0}, x;"
    halves = f"mov.b32 {{a, b}}, $1; {step.format('a')} {step.format('b')} mov.b32 $0, {{a, b}};"
    text = f"{{ .reg .b16 a, b; .reg .b32 x; {halves} }}"
    return [ptx.asm(text, word, both, outputs=[Int32], pure=True)[0] for word in words]


def _my_row(first_row: Int32) -> Int32:
    lane = ptx.fresh("laneid")
    return first_row + (lane >> 2) + 8 * (lane & 1)


class Ranking(NamedTuple):
    """One thread's state."""

    ranks: cute.Tensor
    blocks: cute.Tensor
    so_far: cute.Tensor  # [1]: the rank of a block's earlier parts
    own_block: Int32
    cutoff_rank: Int32
    cutoff_block: Int32


def begin_ranking(p: ScoreBlocks, tile: Tile, first_row: Int32, tile_rows: int) -> Ranking:
    ranks, blocks = (cute.make_rmem_tensor(WIDE // 2, Int32) for _ in range(2))
    ranks.fill(EMPTY)
    blocks.fill(-1)
    so_far = cute.make_rmem_tensor(1, Int32)
    so_far.fill(EMPTY)
    row = _my_row(first_row)
    inside = tile.first_row + row < tile.end_row
    address = ptx.address_of(p.position, tile.token(p, tile.first_row + row))
    position = ptx.load_if(inside, address, Int32(0))
    cutoff = ptx.address_of(p.cutoffs, 2 * (this_split(p).tile * tile_rows + row))
    return Ranking(
        ranks,
        blocks,
        so_far,
        ptx.select(position < 0, -1, ptx.divide_by(position, p.per_position)),
        ptx.load_if(inside & (p.done > 0), cutoff, Int32(FORCED)),
        ptx.load_if(inside & (p.done > 0), cutoff + 4, Int32(-1)),
    )


def visible_keys(p: ScoreBlocks, tile: Tile, first_row: Int32, begin: Int32, end: Int32) -> Int32:
    """For this thread's row; 0 unless its token is from `begin` up to `end`."""
    row = tile.first_row + _my_row(first_row)
    token = tile.token(p, row)
    live = (row < tile.end_row) & (token >= begin) & (token < end)
    return ptx.load_if(live, ptx.address_of(p.visible, token), Int32(0))


@cute.jit
def hide_keys(scores: cute.Tensor, first: Any, limit: Int32, holes: Int32) -> None:
    """Mask a step's keys from `first` on. `offer_step` ignores a row that sees none of the step."""
    if cute.arch.vote_any_sync((limit > 0) & (limit < STEP_KEYS) | (holes != 0)):
        limits = [
            cute.arch.shuffle_sync(limit, ptx.fresh("laneid") & ~1 | h) - first for h in HALVES
        ]
        masks.hide_columns(scores, limits, holes >> (first // PIECE), NAN)


def largest(scores: cute.Tensor, first: int) -> list[Float32]:
    """This thread's share of each half's maximum over 64 columns from `first` on."""
    columns = slice(first // 4, first // 4 + 16)
    return [softmax.largest(fragments.row_values(scores, half)[columns]) for half in HALVES]


def _over_quad(own: list[Any], larger: Any) -> Any:
    """Given this thread's maximum for each half, that of its row."""
    odd = cute.arch.lane_idx() & 1 != 0
    other = cute.arch.shuffle_sync_bfly(ptx.select(odd, own[0], own[1]), 1)
    best = larger(ptx.select(odd, own[1], own[0]), other)
    return larger(best, cute.arch.shuffle_sync_bfly(best, 2))


def _rank(scores: list[Float32], gain: float) -> Int32:
    return rank_of(_over_quad(scores, cute.arch.fmax) * gain)


def first_usual_step(p: ScoreBlocks) -> Int32:
    """A *usual* step is one whole block that is not forced, in the first sweep."""
    return ptx.select(
        (p.part_shift == 7) & (p.parts == 1) & (p.done == 0), p.initial_blocks, FORCED
    )


def is_local(p: ScoreBlocks, ranking: Ranking, block: Int32) -> Boolean:
    return (block <= ranking.own_block) & (block > ranking.own_block - p.local_blocks)


def usual_ranks(scores: cute.Tensor, gain: float) -> tuple[list[Int32], Boolean]:
    """This thread's best rank in each half, and whether one is negative or NaN, and so wrong."""
    maxima = [softmax.integer_max(fragments.row_values(scores, half)) for half in HALVES]
    ranks = [(x if gain == 1 else x * gain).bitcast(Int32) for x in maxima]
    return ranks, cutlass.max(Uint32(ranks[0]), Uint32(ranks[1])) > INF_BITS


def offer_usual(
    ranking: Ranking, ranks: list[Int32], step: Int32, live: Boolean, capacity: int
) -> None:
    _insert(ranking, ptx.select(live, _over_quad(ranks, cutlass.max), EMPTY), step, capacity // 2)


def _join_parts(p: ScoreBlocks, ranking: Ranking, rank: Int32, part: Int32) -> tuple[Int32, Int32]:
    """A part's block, with its rank if this is its last part, and else EMPTY."""
    block, best = ptx.divide_by(part, p.per_block), cutlass.max(rank, ranking.so_far[0])
    ends = part + 1 == (block + 1) * p.parts
    ranking.so_far[0] = ptx.select(ends, EMPTY, best)
    return ptx.select(ends, best, EMPTY), block


def _as_candidate(
    p: ScoreBlocks, ranking: Ranking, rank: Int32, block: Int32, seen: Boolean
) -> Int32:
    rank = ptx.select(is_local(p, ranking, block) | (block < p.initial_blocks), FORCED, rank)
    later = (rank == ranking.cutoff_rank) & (block > ranking.cutoff_block)
    return ptx.select(seen & ((rank < ranking.cutoff_rank) | later), rank, EMPTY)


def _shift_in(ranking: Ranking, rank: Int32, block: Int32, size: int) -> None:
    ranks, blocks, second = ranking.ranks, ranking.blocks, cute.arch.lane_idx() & 2 != 0
    above = [ptx.select(second, cute.arch.shuffle_sync_bfly(ranks[size - 1], 2), FORCED)]
    above_blocks = [cute.arch.shuffle_sync_bfly(blocks[size - 1], 2)]
    above += [ranks[i] for i in range(size - 1)]
    above_blocks += [blocks[i] for i in range(size - 1)]
    for i in range(size):
        blocks[i] = ptx.select(
            rank > above[i], above_blocks[i], ptx.select(rank > ranks[i], block, blocks[i])
        )
        ranks[i] = cutlass.max(ranks[i], cutlass.min(rank, above[i]))


@cute.jit
def _insert(ranking: Ranking, rank: Int32, block: Int32, size: cutlass.Constexpr) -> None:
    if cute.arch.vote_any_sync(rank > ranking.ranks[size - 1]):
        _shift_in(ranking, rank, block, size)


@cute.jit
def offer_step(
    p: ScoreBlocks,
    ranking: Ranking,
    maxima: list[list[Float32]],
    step: Int32,
    limit: Int32,
    holes: Int32,
    gain: cutlass.Constexpr,
) -> None:
    """Offer one part of 128 keys or two of 64, given `largest` of the step's two halves."""
    whole = p.part_shift == 7
    for part in cutlass.range(8 - p.part_shift, unroll=1):
        first, second = [
            [ptx.select(taken, maximum, NAN) for maximum in maxima[i]]
            for i, taken in enumerate((part == 0, whole | (part == 1)))
        ]
        scores = [cute.arch.fmax(first[half], second[half]) for half in HALVES]
        pieces = ~holes & ptx.select(whole, 0xFF, Int32(15) << 4 * part)
        seen = (pieces != 0) & (PIECE * Int32(cute.arch.bfind(pieces & -pieces)) < limit)
        number = (step << (7 - p.part_shift)) + part
        if p.parts == 1:
            _offer_block(p, ranking, _rank(scores, gain), number, seen)
        else:
            rank = ptx.select(seen, _rank(scores, gain), EMPTY)
            rank, block = _join_parts(p, ranking, rank, number)
            _offer_block(p, ranking, rank, block, rank != EMPTY)


@cute.jit
def _offer_block(
    p: ScoreBlocks, ranking: Ranking, rank: Int32, block: Int32, seen: Boolean
) -> None:
    rank = _as_candidate(p, ranking, rank, block, seen)
    if p.capacity == NARROW:
        _insert(ranking, rank, block, NARROW // 2)
    else:
        _insert(ranking, rank, block, WIDE // 2)


def write_candidates(p: ScoreBlocks, ranking: Ranking, first_row: Int32, tile_rows: int) -> None:
    first, size = (_split_number() * tile_rows + _my_row(first_row)) * p.capacity, p.capacity >> 1
    address = ptx.address_of(p.candidates, 2 * (first + (ptx.fresh("laneid") >> 1 & 1) * size))
    for i in range(0, WIDE // 2, 2):
        words = [ranking.ranks[i], ranking.blocks[i], ranking.ranks[i + 1], ranking.blocks[i + 1]]
        ptx.store_if(i < size, address + 8 * i, words)
