"""Launch the forward pass, and the teacher."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..._base.config import Config
from ..._kernels.token_sparse.params import (
    ANY_FORMAT,
    CHUNK,
    MAX_HEADS,
    SPAN_BYTES,
    VALUE_DIM,
    MergePieces,
    Pieces,
    Tokens,
)
from ..._kernels.variant import SM90
from ...reference.cache import PARTS
from ..calls import Arrays, attention_results, no_attention, positive_scale, present
from ..runtime.installed import Kernel
from ..runtime.program import Program
from ..runtime.target import Unsupported, find_target, multiprocessors
from ..runtime.workspace import ceil_div, lay_out
from .pieces import merge_vectors, plan_pieces, worth_claiming
from .problem import Problem


def _operands(problem: Problem, query: jax.Array, *others: str) -> Arrays:
    given = present(problem.arrays, "scale_factor", *others)
    return {"query": query} | problem.operands() | given


def _launch(program: Program, kernel: Kernel, lanes: int, params: Tokens) -> None:
    """Hopper's CTAs come in pairs."""
    program.launch(kernel, 2 * ceil_div(lanes * params.head_groups, 2), params)


def attend(arrays: Arrays, config: Config, *, scale: float, **options: Any) -> list[jax.Array]:
    """Return the output, the lse and the largest logits, or raise Unsupported."""
    query, positive = positive_scale(arrays["query"], scale)
    problem = Problem(arrays, scale=positive, **options)
    target, shape = problem.target(config), (*query.shape[:3], problem.value_dim)
    cache = ANY_FORMAT if problem.quantized or "value" in arrays else None
    kernel = target.kernel("attend_tokens", cache=cache, **problem.features())
    if problem.is_empty:
        output, lse = no_attention(shape, query.dtype)
        return [output, lse, lse]

    heads = problem.group_heads(target)
    groups = problem.head_groups(heads)
    lanes = max(multiprocessors() * kernel.manifest["ctas_per_sm"] // groups, 1)
    pieces = plan_pieces(problem.lists, problem.padded_top_k // CHUNK, lanes, heads)
    merged = problem.lists - pieces.whole
    rows = 4 * (pieces.lanes + merged) * problem.group
    offsets = lay_out(piece_outputs=rows * problem.value_dim, piece_lse=rows, piece_logits=rows)
    if config.batch_invariant or offsets["end"] > config.max_workspace_bytes:
        pieces, merged = Pieces(problem.lists), 0
    claims = target.family == SM90 and not problem.quantized and worth_claiming(pieces, lanes)

    operands = _operands(problem, query, *(f"value{part}" for part in PARTS))
    operands |= {name: x.astype(jnp.float32) for name, x in present(arrays, "sinks").items()}
    if claims:  # XLA zeroes the counter as it writes the spans, which saves a launch
        operands["spans"] = jnp.pad(operands["spans"].reshape(problem.lists, -1), ((0, 1), (0, 0)))
    results = attention_results(shape, query.dtype)
    program = Program(operands, results | {"max_logits": results["lse"]})
    at = program.places
    params = problem.params(at, heads)._replace(
        output=at["output"], lse=at["lse"], max_logits=at["max_logits"]
    )
    if claims:
        program.overwrite("spans")
        params = params._replace(counter=at["spans"].plus(SPAN_BYTES * problem.lists))
    if not merged:
        _launch(program, kernel, problem.lists, params)
    else:
        program.add_workspace(offsets)
        places = (at[f"piece_{name}"] for name in ("outputs", "lse", "logits"))
        params = params._replace(pieces=Pieces(*pieces[:5], *places))
        _launch(program, kernel, min(pieces.whole + pieces.count, lanes), params)
        vectors = merge_vectors(pieces, problem.value_dim)
        program.launch_threads(
            target.kernel("merge_pieces", dtype=problem.dtype),
            merged * problem.group * problem.value_dim // (4 * vectors),
            MergePieces(params, problem.value_dim, vectors),
        )
    called = program.call()
    return [called[name] for name in ("output", "lse", "max_logits")]


def teach(arrays: Arrays, config: Config, *, scale: float) -> list[jax.Array]:
    """Return each entry's weights summed over the heads; or where there is no "lse", that."""
    query, positive = positive_scale(arrays["query"], scale)
    features = {"dtype": query.dtype.name, "head_dim": query.shape[3]}
    kernel = find_target(config).kernel("token_teacher", **features)
    problem, weighs = Problem(arrays, value_dim=VALUE_DIM, scale=positive), "lse" in arrays
    if problem.kv_heads > 1:
        raise Unsupported(f"the kernels take one key-value head, got {problem.kv_heads}")
    shape = arrays["token_indices"].shape if weighs else query.shape[:3]
    if problem.is_empty:
        return [jnp.full(shape, 0 if weighs else -jnp.inf, jnp.float32)]
    names = ["weights"] if weighs else ["lse", "max_logits"]
    results = dict.fromkeys(names, jax.ShapeDtypeStruct(shape, jnp.float32))
    program = Program(_operands(problem, query, "lse"), results)
    at = program.places
    params = problem.params(at, MAX_HEADS)._replace(
        lse=at["lse"], max_logits=at.get("max_logits"), weights=at.get("weights")
    )
    if weighs:
        program.zero(at["weights"], 4 * math.prod(shape))
    program.launch(kernel, params.slots, params)
    return [program.call()[names[0]]]
