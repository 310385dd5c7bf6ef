"""Launch token selection: for each query chunk, all keys' ranks and then the best of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.choose.params import MAX_TOP_K
from .._kernels.select_tokens.params import COLUMNS, CONSUMERS, SPLIT_MULTIPLE, ScoreTokens
from .._kernels.splits.params import LONG, Splits
from .._kernels.variant import PORTABLE
from ..reference.select import empty_lists, list_shapes
from ..reference.views import Views
from .cache import Cache
from .calls import Arrays, check_budget, check_limits, present
from .choose import Choice
from .narrow import IndexQuery, query_shape
from .routing import MAX_QUERIES, route
from .runtime.installed import Kernel
from .runtime.program import Program
from .runtime.target import Target, find_target, multiprocessors
from .runtime.workspace import MAX_SCORE_BYTES, ceil_div, even_share, lay_out
from .splits import SplitPlan, Tiles, even_splits

LEAST_HEADS, MAX_HEADS = 4, 64
MAX_ROUNDS = 16  # work items for each SM, where there is work enough
ROUND_KEYS = 4096  # make a work item long enough to hide the loading of its queries
TURN_COST = 1.3  # of a consumer's step when it has keys of its own, which the producers must copy


class Tiling(NamedTuple):
    tokens: int  # in one
    takes_turns: bool


def _tiling(target: Target, heads: int, sequence_tokens: int) -> Tiling:
    """A tile's columns are wasted past the end of its sequence, so short ones get small tiles."""
    each = COLUMNS // heads
    alone = ceil_div(sequence_tokens, each)
    if target.family == PORTABLE or TURN_COST * alone < CONSUMERS * ceil_div(alone, CONSUMERS):
        return Tiling(even_share(sequence_tokens, each), True)
    return Tiling(even_share(sequence_tokens, CONSUMERS * each), False)


def _split_keys(keys: int, tiles: int) -> int:
    """So that the work items nearly fill a whole number of rounds."""
    sms = multiprocessors()
    rounds = min(ceil_div(tiles * keys, sms * ROUND_KEYS), MAX_ROUNDS)
    return SPLIT_MULTIPLE * ceil_div(keys, SPLIT_MULTIPLE * max(sms * rounds // tiles, 1))


def _plan(tiles: int, longest: int) -> SplitPlan:
    least_keys = ROUND_KEYS // LONG
    return SplitPlan(tiles, longest, least_keys, multiprocessors(), MAX_ROUNDS, spans=COLUMNS)


def _padded_heads(arrays: Arrays) -> Arrays:
    """Up to a power of two. Heads are repeated at half their weight: 0 would make NaN of inf."""
    heads = arrays["query"].shape[2]
    wanted = max(1 << (heads - 1).bit_length(), LEAST_HEADS)
    while heads < wanted:
        added = min(heads, wanted - heads)
        arrays["weights"] *= jnp.where(jnp.arange(heads) < added, 0.5, 1).astype(jnp.float32)
        arrays = {name: jnp.concatenate([x, x[:, :, :added]], 2) for name, x in arrays.items()}
        heads += added
    return arrays


def _score(
    program: Program,
    target: Target,
    kernel: Kernel,
    base: ScoreTokens,
    tiling: Tiling,
    longest: int,
    is_planned: bool,
) -> None:
    """Launch the scoring of `base`'s query chunk."""
    tiles = ceil_div(base.tokens, tiling.tokens)
    if is_planned and tiles > 1:
        plan = _plan(tiles, longest)
        ranges = {n: getattr(base, n).plus(4 * base.first_token) for n in ("key_start", "visible")}
        splits = plan.launch(program, target, Tiles(tiles, tiling.tokens, base.tokens), ranges)
        work_items, least_keys = plan.records, SPLIT_MULTIPLE
    else:
        split_keys = _split_keys(longest, tiles)
        splits = even_splits(ceil_div(longest, split_keys))
        work_items = tiles * splits.each
        least_keys = min(split_keys, ROUND_KEYS if tiles > 1 else 4 * SPLIT_MULTIPLE)
    params = base._replace(tile_tokens=tiling.tokens, tiles=tiles, takes_turns=tiling.takes_turns)
    params = params._replace(splits=splits, work_items=work_items, least_keys=least_keys)
    program.launch(kernel, work_items, params)


def select(
    arrays: Arrays,
    config: Config,
    *,
    top_k: int,
    sequences: int,
    local_tokens: int,
    initial_tokens: int,
    return_scores: bool,
    views: Views = (),
) -> list[jax.Array]:
    """Return the lists and any scores, or raise Unsupported."""
    target, cache = find_target(config), Cache(arrays, views)
    (batch, queries, heads, head_dim), query = query_shape(arrays), IndexQuery(arrays)
    format = "fp8" if cache.format == "fp8_rows" else cache.format
    is_narrow = target.has_kernel("score_tokens", dtype=query.narrow_dtype)
    dtype = query.narrow_dtype if is_narrow else query.wide_dtype
    score = target.kernel("score_tokens", cache=format, dtype=dtype, head_dim=head_dim)
    tokens, longest = batch * queries, cache.longest(sequences)
    limits = {"index heads": (heads, MAX_HEADS), "entries in a list": (top_k, MAX_TOP_K)}
    limits |= {"queries (B * T)": (tokens, INT32_MAX // (2 * MAX_HEADS))}
    check_limits(limits | {"keys in a sequence": (longest, 1 << 30)})
    shape = (batch, queries, 1, top_k)
    if 0 in shape or cache.is_empty:
        return empty_lists(shape, return_scores)

    operands = query.narrow_codes() if is_narrow else {"query": query.wide_codes()}
    operands |= {} if query.row_scales is None else {"query_scales": query.row_scales}
    operands = _padded_heads(operands | {"weights": arrays["weights"]})
    operands |= present(arrays, "query_scale", "position") | cache.operands()
    heads, choice = operands["query"].shape[2], Choice(top_k, local_tokens, initial_tokens, longest)
    check_budget(4 * choice.stride, config.max_workspace_bytes)
    average = ceil_div(queries, sequences)
    tilings = {"visible": _tiling(target, heads, average)}  # by the operand with their keys
    is_routed = cache.paged and sequences > 1 and queries > MAX_QUERIES
    if is_routed and not (chunks := _tiling(target, heads, queries)).takes_turns:
        routes = route(operands, min(2 * COLUMNS // heads, MAX_QUERIES), tokens)
        operands["short"] = jnp.where(routes.decodes, operands["visible"], 0)
        operands["long"] = operands["visible"] - operands["short"]
        tilings = {"long": chunks, "short": _tiling(target, heads, min(average, COLUMNS // heads))}
    budget = min(config.max_workspace_bytes, MAX_SCORE_BYTES)
    most = max(budget // (4 * choice.stride), 1)
    unit = min(next(iter(tilings.values())).tokens, most)
    chunk_tokens = min(unit * even_share(ceil_div(tokens, unit), most // unit), tokens)
    tables = {"ranks": 4 * choice.stride * chunk_tokens}
    planned = tables | _plan(chunk_tokens, longest).table_bytes()
    is_planned = is_routed or (average <= MAX_QUERIES and batch * sequences > 1)
    is_planned &= lay_out(**planned)["end"] <= config.max_workspace_bytes
    results = dict(zip(("lists", "scores"), list_shapes(shape, return_scores), strict=False))
    program = Program(operands, results)
    program.add_workspace(lay_out(**planned if is_planned else tables))
    at = program.places
    keys = cache.params(at)
    for first in range(0, tokens, chunk_tokens):
        count = min(chunk_tokens, tokens - first)
        for visible, tiling in tilings.items():
            base = ScoreTokens(
                query=at["query"],
                weights=at["weights"],
                query_scales=at.get("query_scales"),
                query_block_scales=at.get("query_block_scales"),
                query_scale=at.get("query_scale"),
                key=keys.key,
                key_scales=keys.key_block_scales if cache.format == "fp8_rows" else None,
                key_block_scales=keys.key_block_scales,
                key_scale=keys.key_scale,
                pages=keys.pages,
                token_rows=keys.token_rows,
                heads=keys.heads,
                key_start=at["key_start"],
                visible=at[visible],
                ranks=at["ranks"],
                stride=choice.stride,
                first_token=first,
                tokens=count,
                head_shift=heads.bit_length() - 1,
            )
            _score(program, target, score, base, tiling, longest, is_planned)
        choice.launch(program, target, count, choice.params(at, first, 1, Splits()))
    called = program.call()
    return [called[name] for name in results]
