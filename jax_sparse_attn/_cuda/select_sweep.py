"""Launch block selection for many rows: sweeps over the keys, each followed by a merge."""

import itertools
from typing import Any

from .._base.config import Config
from .._kernels.params import reciprocal
from .._kernels.select.params import MAX_SPLITS, NARROW, STEP_KEYS, WIDE, ChooseBlocks, ScoreBlocks
from .cache import Cache
from .calls import check_budget
from .choose import Choice
from .problem import kernel_blocks
from .runtime.program import Program
from .runtime.target import Target, find_target, multiprocessors
from .runtime.workspace import ALIGNMENT, MAX_SCORE_BYTES, ceil_div, lay_out
from .splits import SplitPlan, Tiles, even_splits, prefill_places

WAVES = 4  # of splits, where the tiles alone are fewer
LEAST_STEPS = 4  # in a split


def _tile_rows(target: Target) -> int:
    return target.family.tiling.consumers * target.family.tiling.rows


def _sizes(top_k: int, scored: bool) -> tuple[int, int, int]:
    """A sweep's capacity, a row's bytes beside its candidates, and the tables' padding."""
    return (
        NARROW if top_k <= NARROW else WIDE,
        8 + 4 * top_k * (1 + scored),
        (3 + scored) * ALIGNMENT,
    )


def sweep_target(config: Config, top_k: int, scored: bool) -> Target:
    """With little workspace the portable one, whose tiles are smaller."""
    target, (capacity, row_bytes, padding) = find_target(config), _sizes(top_k, scored)
    fits = _tile_rows(target) * (8 * capacity + row_bytes) + padding <= config.max_workspace_bytes
    return target if fits else target.portable()


def add_sweeps(
    program: Program,
    config: Config,
    features: dict[str, Any],
    cache: Cache,
    choice: Choice,
    shape: tuple[int, ...],
    sequences: int,
) -> None:
    """For queries of `shape` [B, T]. A routed call's decode tokens get empty lists."""
    (batch, queries), top_k, at = shape, choice.top_k, program.places
    scored = "scores" in at
    target, (capacity, row_bytes, padding) = (
        sweep_target(config, top_k, scored),
        _sizes(top_k, scored),
    )
    score, choose = target.kernel("score_blocks", **features), target.kernel("choose_blocks")
    tile_rows, (part_size, parts) = (
        _tile_rows(target),
        kernel_blocks(choice.rank_keys, choice.longest),
    )
    row_tiles = ceil_div(queries * choice.heads, tile_rows)
    tiles, budget = batch * row_tiles, min(config.max_workspace_bytes, MAX_SCORE_BYTES) - padding
    split_bytes, other_bytes = 8 * capacity * tile_rows, row_bytes * tile_rows
    check_budget(split_bytes + other_bytes + padding, config.max_workspace_bytes)

    least_keys, wave = STEP_KEYS * max(LEAST_STEPS, parts), multiprocessors()
    wanted = min(WAVES * wave // tiles, choice.longest // least_keys, MAX_SPLITS)
    plan = SplitPlan(tiles, choice.longest, least_keys, wave, WAVES, MAX_SPLITS, spans=tile_rows)
    tables = plan.table_bytes()
    planned_bytes = plan.records * split_bytes + tiles * other_bytes + lay_out(**tables)["end"]
    is_uneven = wanted > 1 or ("prefill_visible" in at and tiles <= 2 * WAVES * wave)
    if is_planned := min(tiles, batch * sequences) > 1 and is_uneven and planned_bytes <= budget:
        chunk_tiles, ctas = tiles, plan.records
    else:
        each = max(1, min(wanted, wave, (budget // tiles - other_bytes) // split_bytes))
        chunk_tiles = min(tiles, budget // (each * split_bytes + other_bytes))
        splits, ctas, tables = even_splits(each), chunk_tiles * each, {}
    offsets = lay_out(
        candidates=ctas * split_bytes,
        cutoffs=8 * chunk_tiles * tile_rows,
        chosen=4 * top_k * chunk_tiles * tile_rows,
        chosen_ranks=4 * top_k * chunk_tiles * tile_rows * scored,
        **tables,
    )
    program.add_workspace(offsets)
    at = prefill_places(at)
    if is_planned:
        splits = plan.launch(program, target, Tiles(tiles, tile_rows, queries, choice.heads), at)
    for first, done in itertools.product(range(0, tiles, chunk_tiles), range(0, top_k, capacity)):
        count = min(chunk_tiles, tiles - first)
        shared = dict(candidates=at["candidates"], cutoffs=at["cutoffs"], splits=splits)
        sizes = dict(queries=queries, index_heads=choice.heads, first_tile=first)
        sizes |= dict(row_tiles=row_tiles, capacity=capacity, done=done)
        common: dict[str, Any] = shared | sizes
        sweep = ScoreBlocks(
            cache=cache.params(at, STEP_KEYS),
            query=at["query"],
            query_sign=at.get("query_sign"),
            query_block_scales=at.get("query_block_scales"),
            key_start=at["key_start"],
            visible=at["visible"],
            position=at["position"],
            part_shift=part_size.bit_length() - 1,
            parts=parts,
            per_block=reciprocal(parts),
            per_position=reciprocal(choice.rank_keys),
            local_blocks=choice.local,
            initial_blocks=choice.initial,
            **common,
        )
        merge = ChooseBlocks(
            chosen=at["chosen"],
            chosen_ranks=at["chosen_ranks"] if scored else None,
            block_indices=at["lists"],
            scores=at.get("scores"),
            rows=count * tile_rows,
            tile_rows=tile_rows,
            top_k=top_k,
            **common,
        )
        program.launch(score, ctas if is_planned else count * splits.each, sweep)
        program.launch_threads(choose, 32 * merge.rows, merge)
