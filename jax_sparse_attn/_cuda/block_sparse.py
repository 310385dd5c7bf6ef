"""Launch block-sparse attention: planning, then the strays and the tiles of each round."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._checks import INT32_MAX
from .._config import Config
from .._kernels.signatures import ROUND_WORDS
from .installed import Kernel
from .program import Place, Program, TensorMap
from .schedule import ZEROED_TABLES, Problem, Schedule, ceil_div, make_schedule
from .target import Unsupported, find_target

MAX_GROUP = 64
MAX_TOP_K = 128
_PANEL = 64  # channels in a 128-byte swizzled row
BUFFERS = (
    *("query", "key", "value", "sinks", "block_indices", "key_start", "visible"),
    *("output", "lse", "workspace"),
)


def choose(
    avals: Sequence[Any], config: Config, block_size: int
) -> tuple[dict[str, Kernel], Problem]:
    """The kernels for the primitive's operands, by name, and the call's sizes."""
    query, key, _, _, indices, *_ = avals
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = query.shape, key.shape
    target = find_target(config)
    features = dict(dtype=query.dtype.name, head_dim=head_dim, block_size=block_size)
    kernels = {name: target.kernel(name, **features) for name in ("attend_strays", "attend_tiles")}
    for name in ("plan_tiles", "plan_buckets", "plan_rounds", "plan_slabs"):
        kernels[name] = target.kernel(name)

    group, top_k = heads // kv_heads, indices.shape[-1]
    limits = {
        "query heads for each key-value head": (group, MAX_GROUP),
        "entries in a list": (top_k, MAX_TOP_K),
        "query rows (B * T * N)": (batch * queries * heads, INT32_MAX // 2),
    }
    for what, (size, limit) in limits.items():
        if size > limit:
            raise Unsupported(f"the kernels take at most {limit} {what}, got {size}")
    partial = jnp.dtype(config.partial_dtype or query.dtype)
    if partial not in (query.dtype, jnp.float32):
        raise Unsupported(f"partial_dtype must be query's {query.dtype} or float32, got {partial}")
    sizes = (batch, queries, keys, kv_heads, group, head_dim, top_k, block_size, partial.itemsize)
    return kernels, Problem(*sizes, target.family.tiling)


def _tensor_maps(problem: Problem, key_rows: int, places: dict[str, Place]) -> dict[str, TensorMap]:
    """`load_block` in _kernels/common/pipeline.py explains the keys' two row axes."""
    heads, head_bytes = problem.kv_heads * problem.group, 2 * problem.head_dim
    maps = {
        "query_map": TensorMap(
            places["query"],
            dims=(problem.head_dim, heads, problem.batch * problem.queries),
            box=(_PANEL, problem.group, problem.crew_tokens),
            strides=(head_bytes, heads * head_bytes),
        )
    }
    row_bytes, panels = problem.kv_heads * head_bytes, problem.head_dim // _PANEL
    for name in ("key", "value"):
        maps[f"{name}_map"] = TensorMap(
            places[name].plus(-problem.block_size * row_bytes),
            dims=(_PANEL, problem.block_size, problem.kv_heads * panels, key_rows + 1),
            box=(_PANEL, problem.block_size, panels, 1),
            strides=(row_bytes, 2 * _PANEL, row_bytes),
        )
    return maps


def _shared_values(schedule: Schedule, key_rows: int, scale: float) -> dict[str, Any]:
    """The kernel parameters that are the same in every launch, by name."""
    problem = schedule.problem
    places = {name: Place(index) for index, name in enumerate(BUFFERS)}
    tables = {name: places["workspace"].plus(at) for name, at in schedule.offsets().items()}
    # A stray costs about as much as half a crew's step. A step that few crews take idles the rest.
    half = ceil_div(problem.crew_tokens, 2)
    quorums = (half, problem.crew_tokens if problem.tiling.crews > 1 else half)
    return {
        **problem._asdict(),
        **places,
        **tables,
        **_tensor_maps(problem, key_rows, places),
        "block_shift": problem.block_size.bit_length() - 1,
        "crew_tokens": problem.crew_tokens,
        "crew_quorum": quorums[0] if schedule.has_strays else 1,
        "tile_quorum": quorums[1] if schedule.has_strays else 1,
        "head_tiles": schedule.head_tiles,
        "segment_tiles": schedule.segment_tiles,
        "buckets": schedule.buckets,
        "round_slabs": schedule.round_slabs,
        "wide_partials": problem.partial_bytes == 4,
        "scale_log2": scale * math.log2(math.e),
    }


def _add_pass(
    program: Program,
    kernels: dict[str, Kernel],
    schedule: Schedule,
    first_segment: int,
    shared: dict[str, Any],
) -> None:
    problem = schedule.problem
    segments = min(schedule.pass_segments, schedule.segments - first_segment)
    tiles, rounds = segments * schedule.segment_tiles, schedule.rounds(segments)
    values: dict[str, Any] = shared | {
        "first_tile": first_segment * schedule.segment_tiles,
        "segments": segments,
        "tokens": tiles * problem.tile_tokens,
        "round_count": rounds,
    }

    def launch(name: str, blocks: int, **extra: Place) -> None:
        program.launch(kernels[name], blocks, values | extra)

    program.zero(values[ZEROED_TABLES[0]], list(schedule.offsets().values())[len(ZEROED_TABLES)])
    launch("plan_tiles", tiles)
    launch("plan_buckets", segments)
    launch("plan_rounds", 1)
    if schedule.has_strays:
        threads = kernels["plan_slabs"].manifest["threads"]
        launch("plan_slabs", ceil_div(values["tokens"] * problem.top_k, threads))
    for index in range(rounds):
        this_round = values["rounds"].plus(4 * ROUND_WORDS * index)
        if schedule.has_strays:
            launch("attend_strays", segments * schedule.segment_slabs, this_round=this_round)
        counter = values["tile_counter"].plus(4 * index)
        launch("attend_tiles", tiles, this_round=this_round, tile_counter=counter)


def plan_attention(
    avals: Sequence[Any], config: Config, *, block_size: int, scale: float
) -> Callable[..., Sequence[jax.Array]]:
    """Return a function of the primitive's operands, or raise Unsupported."""
    kernels, problem = choose(avals, config, block_size)
    shape, dtype = avals[0].shape, avals[0].dtype
    if any(0 in aval.shape for aval in avals):
        return lambda *_: (jnp.zeros(shape, dtype), jnp.full(shape[:3], -jnp.inf, jnp.float32))

    # The kernels take a positive normal float32 as the scale. The query carries the rest.
    if abs(scale) > 1e38:
        raise Unsupported(f"the kernels take a scale that fits float32, got {scale}")
    sign = 0 if abs(scale) < 1e-37 else int(math.copysign(1, scale))
    schedule, program = make_schedule(problem, config.max_workspace_bytes), Program()
    shared = _shared_values(schedule, math.prod(avals[1].shape[:2]), abs(scale) if sign else 1.0)
    for first_segment in range(0, schedule.segments, schedule.pass_segments):
        _add_pass(program, kernels, schedule, first_segment, shared)
    results = [
        jax.ShapeDtypeStruct(shape, dtype),
        jax.ShapeDtypeStruct(shape[:3], jnp.float32),
        jax.ShapeDtypeStruct((schedule.workspace_bytes // 256, 256), jnp.uint8),
    ]

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array, *rest: jax.Array
    ) -> Sequence[jax.Array]:
        query = query if sign == 1 else query * sign
        return program.call([query, key, value, sinks.astype(jnp.float32), *rest], results)[:2]

    return attend
