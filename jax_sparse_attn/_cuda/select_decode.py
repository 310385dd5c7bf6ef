"""Launch block selection for sequences with few rows: all blocks' ranks, then the best."""

from typing import Any

from .._kernels.select.params import DECODE_RESIDENT, DECODE_WARPS, ScoreDecode
from .cache import Cache
from .choose import Choice
from .runtime.program import Program
from .runtime.target import Target, multiprocessors
from .runtime.workspace import ceil_div, even_share, lay_out
from .splits import SplitPlan, Tiles, even_splits

WAVES = 4
SPARE_BYTES = 1 << 17  # hold the tables of any GPU's waves


def _tile_bytes(choice: Choice, tile_tokens: int) -> int:
    return 4 * tile_tokens * choice.heads * choice.stride


def least_bytes(choice: Choice, tile_tokens: int) -> int:
    return SPARE_BYTES + _tile_bytes(choice, tile_tokens) + 32


def tiles_within(budget: int, choice: Choice, tile_tokens: int) -> int:
    return max(budget - SPARE_BYTES, 0) // (least_bytes(choice, tile_tokens) - SPARE_BYTES)


def add_decode(
    program: Program,
    target: Target,
    features: dict[str, Any],
    cache: Cache,
    choice: Choice,
    tokens: int,
    tile_tokens: int,
    most: int,
) -> None:
    """For `most` tiles at a time. If routed, those are all that the operand "lengths" has."""
    score, at = target.kernel("score_decode", **features), program.places
    lengths, wave = at.get("lengths"), DECODE_RESIDENT * multiprocessors()
    tiles = most if lengths else ceil_div(tokens, tile_tokens)
    chunk_tiles, least_keys = even_share(tiles, most), DECODE_WARPS * min(choice.rank_keys, 4096)
    plan = SplitPlan(chunk_tiles, choice.longest, least_keys, wave, WAVES, spans=tile_tokens)
    ranks = chunk_tiles * _tile_bytes(choice, tile_tokens)
    program.add_workspace(lay_out(ranks=ranks, **plan.table_bytes()))
    for first in range(0, tiles, chunk_tiles):
        count, ctas = min(chunk_tiles, tiles - first), plan.records
        first_token = first * tile_tokens
        if lengths:
            splits = plan.launch(program, target, Tiles(tokens, 1, tokens), at, lengths)
        elif count > 1:
            chunk = Tiles(count, tile_tokens, tokens, first=first)
            splits = plan.launch(program, target, chunk, at)
        else:
            splits = even_splits(ctas := min(wave, ceil_div(choice.longest, least_keys)))
        params = ScoreDecode(
            cache=cache.params(at),
            splits=splits,
            query=at["query"],
            key_start=at["key_start"],
            visible=at["visible"],
            ranks=at["ranks"],
            stride=choice.stride,
            first_token=first_token,
            end_token=tokens,
            tile_tokens=tile_tokens,
            index_heads=choice.heads,
            block_size=choice.rank_keys,
        )
        program.launch(score, ctas, params)
        chosen = count * tile_tokens if lengths else min(count * tile_tokens, tokens - first_token)
        choice.launch(program, target, chosen, choice.params(at, first_token, tile_tokens, splits))
