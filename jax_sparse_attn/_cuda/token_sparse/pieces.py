"""Give every SM the same work, by cutting up the lists that would only partly fill a last wave."""

from ..._kernels.token_sparse.params import CHUNK, FEW_HEADS, HEADS, MAX_PIECES, MERGE_LOADS, Pieces
from ..runtime.workspace import ceil_div

# Times, in chunks: a work item's start and end, the merge, and the least that is worth a piece.
ITEM_COST, MERGE_COST, LEAST_CHUNKS = 3, 3, 2
LEAST_GAIN = 0.02  # of the whole time
# Of the last wave, by a work item's heads. A fuller one is faster whole: pieces leave in float32.
MAX_FILL = {FEW_HEADS: 0.9, HEADS: 0.76}
LEAST_CLAIMED_WAVES = 8


def plan_pieces(lists: int, chunks: int, lanes: int, heads: int) -> Pieces:
    """`lanes` of CTAs run at once. A share with pieces of two lists takes a second work item."""
    waves, rest = divmod(lists, lanes)
    if not 0 < rest <= MAX_FILL[heads] * lanes:
        return Pieces(lists)
    share = ceil_div(chunks, max(1, min(lanes // rest, MAX_PIECES, chunks // LEAST_CHUNKS)))
    parts = ceil_div(chunks, share)
    within = Pieces(waves * lanes, rest * parts, rest * parts, CHUNK * parts * share, CHUNK * share)
    period, places = chunks + ITEM_COST, rest * chunks + (rest - 1) * ITEM_COST
    even = max(ceil_div(places, lanes), ceil_div(chunks, MAX_PIECES - 1), LEAST_CHUNKS)
    across = Pieces(waves * lanes, 2 * lanes, lanes, CHUNK * period, CHUNK * even)
    cost, best = (share, within) if share <= even else (even, across)
    worth_it = chunks - cost - MERGE_COST > LEAST_GAIN * (waves + 1) * chunks
    return best if worth_it else Pieces(lists)


def worth_claiming(pieces: Pieces, lanes: int) -> bool:
    """Whether CTAs should claim their work items. Two pieces of one share must stay together."""
    return pieces.whole >= LEAST_CLAIMED_WAVES * lanes and pieces.count <= pieces.lanes


def merge_vectors(pieces: Pieces, value_dim: int) -> int:
    """As many as let a thread read a list's usual pieces at once."""
    usual = ceil_div(pieces.period, pieces.share)
    most = min(MERGE_LOADS // usual, value_dim // 128)
    return 4 if most >= 4 else 2 if most >= 2 else 1
