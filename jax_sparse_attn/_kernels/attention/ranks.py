"""Scores as integers in the same order, with room for forced entries above and for NaN below."""

from cutlass import Float32, Int32

from ..hardware import ptx

FORCED, UNSCORED, EMPTY = 2**31 - 1, -(2**31) + 1, -(2**31)


def rank_of(score: Float32) -> Int32:
    """Both zeros have one rank."""
    bits = score.bitcast(Int32)
    return ptx.select(score == score, ptx.select(bits < 0, EMPTY - bits, bits), UNSCORED)


def score_of(rank: Int32) -> Float32:
    """UNSCORED comes out as NaN, FORCED as inf and EMPTY as -inf."""
    score = ptx.select(rank < 0, EMPTY - rank, rank).bitcast(Float32)
    return ptx.select(rank == FORCED, ptx.INF, ptx.select(rank == EMPTY, -ptx.INF, score))
