"""Send block selection to the sweeps, to the decode kernels, or to both."""

import math

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.select.params import DECODE_ROWS
from ..reference.select import empty_lists, list_shapes
from ..reference.views import Views
from . import select_decode
from .cache import Cache
from .calls import Arrays, check_budget, check_limits, present
from .choose import Choice
from .narrow import IndexQuery, query_shape
from .problem import MAX_TOP_K, kernel_blocks
from .routing import MAX_QUERIES, route
from .runtime.program import Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import MAX_SCORE_BYTES
from .select_sweep import add_sweeps, sweep_target

MAX_BLOCK_SIZE = 1 << 24


def select(
    arrays: Arrays,
    config: Config,
    *,
    top_k: int,
    block_size: int,
    sequences: int,
    local_blocks: int,
    initial_blocks: int,
    return_scores: bool,
    views: Views = (),
) -> list[jax.Array]:
    """Return the lists and any scores, or raise Unsupported."""
    target, cache, query = find_target(config), Cache(arrays, views), IndexQuery(arrays)
    batch, queries, heads, head_dim = query_shape(arrays)
    features = dict(dtype=query.wide_dtype, head_dim=head_dim, cache=cache.format)
    target.kernel("score_blocks", **features)
    longest, tokens = cache.longest(sequences), batch * queries
    kernel_blocks(block_size, longest)
    limits = {
        "entries in a list": (top_k, MAX_TOP_K),
        "keys in a block": (block_size, MAX_BLOCK_SIZE),
    }
    limits |= {"rows (B * T * K)": (tokens * heads, INT32_MAX // 2)}
    check_limits(limits | {"keys in a sequence": (longest, INT32_MAX - 4 * block_size)})
    if cache.has_small_pages and heads > DECODE_ROWS:
        raise Unsupported(f"pages of {cache.page_size} need at most 16 index heads, got {heads}")
    shape = (batch, queries, heads, top_k)
    if 0 in shape or cache.is_empty:
        return empty_lists(shape, return_scores)

    choice = Choice(top_k, local_blocks, initial_blocks, longest, heads, block_size)
    tile_tokens = min(max(DECODE_ROWS // heads, 1), MAX_QUERIES, queries)
    budget = min(config.max_workspace_bytes, MAX_SCORE_BYTES)
    most = select_decode.tiles_within(budget, choice, tile_tokens)
    may_decode = most > 0 and heads <= DECODE_ROWS and not config.batch_invariant
    if cache.has_small_pages:
        check_budget(select_decode.least_bytes(choice, tile_tokens), budget)
    sweeps = not (cache.has_small_pages or (may_decode and queries == tile_tokens))
    is_routed, narrow = sweeps and may_decode and sequences > 1, {"dtype": query.narrow_dtype}
    is_narrow = sweeps and sweep_target(config, top_k, return_scores).has_kernel(
        "score_blocks", **narrow
    )
    # The kernels take only the signs of float32 scales.
    sizes = [] if query.row_scales is None else [jnp.abs(query.row_scales)]
    sizes += present(arrays, "query_scale").values()
    operands = {"query": query.wide_codes(math.prod(map(jnp.sign, sizes)))}
    sizes += present(arrays, "key_scale").values()
    if is_narrow:
        codes = query.narrow_codes(math.prod(map(jnp.sign, sizes)))
        operands |= {"prefill_query" if is_routed else "query": codes.pop("query")} | codes
    operands |= {"position": arrays["position"]} | cache.operands()
    if is_routed:
        routes = route(operands, tile_tokens, most := min(most, batch * sequences, tokens))
        operands |= routes.for_prefill(operands) | {"lengths": routes.lengths}

    results = dict(zip(("lists", "scores"), list_shapes(shape, return_scores), strict=False))
    program = Program(operands, results)
    if sweeps:
        own = features | narrow if is_narrow else features
        add_sweeps(program, config, own, cache, choice, shape[:2], sequences)
    if is_routed or not sweeps:
        select_decode.add_decode(
            program, target, features, cache, choice, tokens, tile_tokens, most
        )
    called = program.call()
    if return_scores and sizes:
        scores, size = called["scores"], jnp.abs(math.prod(sizes))
        called["scores"] = jnp.where(jnp.isfinite(scores), scores * size, scores)
    return [called[name] for name in results]
