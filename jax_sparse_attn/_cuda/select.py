"""Send block selection to the sweeps, to the decode kernels, or to both."""

import jax
import jax.numpy as jnp

from .._base.checks import INT32_MAX
from .._base.config import Config
from .._kernels.select.params import DECODE_ROWS
from ..reference.select import empty_lists, list_shapes
from ..reference.views import Views
from . import select_decode
from .cache import Cache
from .calls import Arrays, check_budget, check_limits
from .choose import Choice
from .problem import MAX_TOP_K, kernel_blocks
from .routing import MAX_QUERIES, route
from .runtime.program import Program
from .runtime.target import Unsupported, find_target
from .runtime.workspace import MAX_SCORE_BYTES
from .select_sweep import add_sweeps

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
    target, cache, query = find_target(config), Cache(arrays, views), arrays["query"]
    batch, queries, heads, head_dim = query.shape
    features = dict(dtype=query.dtype.name, head_dim=head_dim, cache=cache.format)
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
    operands = {"query": query, "position": arrays["position"]} | cache.operands()
    if is_routed := sweeps and may_decode and sequences > 1:
        routes = route(operands, tile_tokens, most := min(most, batch * sequences, tokens))
        operands |= routes.for_prefill(operands) | {"lengths": routes.lengths}

    results = dict(zip(("lists", "scores"), list_shapes(shape, return_scores), strict=False))
    program = Program(operands, results)
    if sweeps:
        add_sweeps(program, config, features, cache, choice, shape[:2], sequences)
    if is_routed or not sweeps:
        select_decode.add_decode(
            program, target, features, cache, choice, tokens, tile_tokens, most
        )
    called = program.call()
    if return_scores and cache.format:  # the kernels take only the tensor scale's sign
        scores, size = called["scores"], jnp.abs(operands["key_scale"])
        called["scores"] = jnp.where(jnp.isfinite(scores), scores * size, scores)
    return [called[name] for name in results]
