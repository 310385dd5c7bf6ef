"""Check and time DeepSeek's indexer: token selection, its loss, and a whole training layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings, sampled_tokens
from peers import dense
from suite import Job, implementation, normal, stored
from workloads import Workload

HEADS, HEAD_DIM, INDEX_HEADS, INDEX_DIM, PAGE_SIZE = 128, 576, 64, 128, 64
LAPS = 16  # of the decode steps in one call, to hide the host


def _index_arrays(batch: int, queries: int, keys: int, heads: int = INDEX_HEADS) -> list[Any]:
    weights = normal(12, batch, queries, heads).astype(jnp.float32) * heads**-0.5
    return [
        normal(10, batch, queries, heads, INDEX_DIM),
        normal(11, 1, keys, 1, INDEX_DIM),
        weights,
    ]


def _list_error(got: Any, want: Any) -> float:
    """A near tie may fall either way; more than one entry in a hundred counts as wrong."""
    pairs = zip(*(np.reshape(x, (-1, x.shape[-1])) for x in (got, want)), strict=True)
    return 400 * float(np.mean([~np.isin(ours, exact) for ours, exact in pairs]))


def _selection_job(name: str, arrays: list[Any], top_k: int) -> Job:
    (query, key, weights), select = arrays, partial(jsa.select_tokens, top_k=top_k, is_causal=True)
    (_, queries, heads, _), keys = query.shape, key.shape[1]
    ours: Any = partial(jax.jit(partial(select, **implementation())), *arrays)
    sample = sampled_tokens(queries)[::8]
    exact = partial(
        select, query_positions=sample[None] + keys - queries, implementation="reference"
    )
    error = _list_error(ours()[:, sample], exact(query[:, sample], key, weights[:, sample]))
    description = f"the last {queries:,} of {keys:,} tokens, {heads} heads, top-{top_k}, {name}"
    flops = queries * (2 * keys - queries + 1) * heads * INDEX_DIM
    return Job(description, {"ours": ours}, error, flops)


def selection(
    format: Any, queries: int = 4096, keys: int = 32768, heads: int = INDEX_HEADS, top_k: int = 2048
) -> Job:
    query, key, weights = _index_arrays(1, queries, keys, heads)
    arrays = [stored(query, format), stored(key, format), weights]
    return _selection_job(format or "bfloat16", arrays, top_k)


def _pool(sequences: int, context: int, format: Any) -> Any:
    """Each sequence has the same keys."""
    pages = stored(normal(11, context // PAGE_SIZE, PAGE_SIZE, 1, INDEX_DIM), format)
    return jax.tree.map(lambda x: jnp.tile(x, (sequences, 1, 1, 1)) if x.ndim else x, pages)


def decode(
    batch: int,
    format: Any = "fp8_rows",
    queries: int = 1,
    context: int = 65536,
    top_k: int = 2048,
    steps: int = 16,
) -> Job:
    """Each step waits for the one before it. Together they read far more than L2 holds."""
    sequences, pages = max(batch, steps), context // PAGE_SIZE
    places = np.random.default_rng(0).random((pages, sequences)).argsort().T
    table = np.int32(places * pages + np.arange(pages))
    tables = jax.device_put([np.roll(table, i * batch, 0)[:batch] for i in range(steps)])
    query, _, weights = _index_arrays(batch, queries, 1)
    arrays = stored(query, format), _pool(sequences, context, format), jnp.full(batch, context)

    def select(arrays: Any, weights: jax.Array, table: jax.Array, **options: Any) -> jax.Array:
        options |= dict(page_table=table, key_value_seq_lengths=arrays[2], is_causal=True)
        return jsa.select_tokens(arrays[0], arrays[1], weights, top_k=top_k, **options)

    def lap(arrays: Any, tables: Any, _: Any, state: Any) -> Any:
        weights, results = state[0], []
        for table in tables:
            lists = select(arrays, weights, table, **implementation())
            weights, lists = jax.lax.optimization_barrier((weights, lists))
            results.append(lists)
        return weights, results

    @jax.jit
    def repeated(arrays: Any, weights: jax.Array, tables: Any) -> Any:
        empty = [jnp.zeros((batch, queries, 1, top_k), jnp.int32)] * steps
        return jax.lax.fori_loop(0, LAPS, partial(lap, arrays, tables), (weights, empty))[1]

    ours = partial(repeated, arrays, weights, tables)
    want = select(arrays, weights, tables[-1], implementation="reference")
    size = batch * context * (INDEX_DIM + 4 if format else 2 * INDEX_DIM)
    description = (
        f"a step of {batch} x {queries} queries, context {context:,}, {format or 'bfloat16'}"
    )
    return Job(description, {"ours": ours}, _list_error(ours()[-1], want), 0, size, steps * LAPS)


def hostile(queries: int = 64, keys: int = 65536, top_k: int = 2048, gap: float = 2.0**-23) -> Job:
    """Decode over flat keys that are all alike, so that their scales alone set the scores."""
    rng, place = np.random.default_rng(0), np.arange(keys, dtype=np.float32)
    scales = {
        "ours": np.abs(rng.standard_normal(keys)),
        "equal": np.ones(keys),
        "last bits": 1 + rng.integers(0, 1000, keys) * gap,
        "rising": 1 + place,
        "falling": keys - place,
        "periodic": 1 + place % 64,
        "half inf": np.where(rng.random(keys) < 0.5, np.inf, 1 + place),
        "mostly NaN": np.where(rng.random(keys) < 0.99, np.nan, 1 + place),
    }
    query = jnp.ones((queries, 1, INDEX_HEADS, INDEX_DIM), jnp.float8_e4m3fn)
    data, weights = jnp.ones((queries, keys, 1, INDEX_DIM), query.dtype), jnp.ones(query.shape[:3])
    select = jax.jit(partial(jsa.select_tokens, top_k=top_k, **implementation()))
    functions, errors = {}, []
    for name, row in scales.items():
        row = row.astype(np.float32)
        rows = jnp.asarray(np.tile(row[:, None, None], (queries, 1, 1, 1)))
        functions[name] = partial(select, query, jsa.Quantized(data, rows, jnp.ones(())), weights)
        errors.append(_list_error(functions[name]()[0], np.argsort(-row, kind="stable")[:top_k]))
    return Job(
        f"hostile scores, {queries} x {keys:,}; ours is on random ones", functions, max(errors)
    )


def _loss_step(
    teacher: Any, index: Any, lists: Any, d_loss: jax.Array, **options: Any
) -> list[jax.Array]:
    options |= dict(token_indices=lists, is_causal=True)
    function = partial(jsa.token_indexer_loss, *teacher, **options)
    value, pull_back = jax.vjp(function, *index)
    return [value, *pull_back(d_loss)]


def _loss_error(teacher: Any, index: Any, lists: Any) -> float:
    queries, keys = (x.shape[1] for x in teacher)
    sample = sampled_tokens(queries)[::8]
    d_loss = jnp.zeros((1, queries, 1)).at[:, sample].set(1)
    got = jax.jit(partial(_loss_step, **implementation()))(teacher, index, lists, d_loss)
    wide = [x.astype(jnp.float32) for x in (index[0][:, sample], index[1], index[2][:, sample])]
    want = jax.jit(partial(_loss_step, implementation="reference"))(
        (teacher[0][:, sample], teacher[1]),
        wide,
        None if lists is None else lists[:, sample],
        d_loss[:, sample],
        query_positions=sample[None] + keys - queries,
    )
    got = [x if i == 2 else x[:, sample] for i, x in enumerate(got)]
    pairs = zip(got, want, strict=True)
    return float(np.max([roundings(x.astype(jnp.bfloat16), exact, None) for x, exact in pairs]))


def _teacher(queries: int, keys: int, heads: int) -> tuple[jax.Array, jax.Array]:
    return normal(0, 1, queries, heads, HEAD_DIM), normal(1, 1, keys, 1, HEAD_DIM)


def loss(queries: int = 4096, keys: int = 32768, heads: int = HEADS, top_k: int = 2048) -> Job:
    teacher, index = _teacher(queries, keys, heads), _index_arrays(1, queries, keys)
    lists = jsa.select_tokens(*index, top_k=top_k, is_causal=True, **implementation())
    lse = jsa.token_sparse_attention(*teacher, lists, return_residual=True, **implementation())[1]
    step = partial(jax.jit(partial(_loss_step, **implementation())), teacher, index)
    ones = jnp.ones(lists.shape[:3])
    functions = {
        "ours": partial(step, lists, ones, residual=lse),
        "without residual": partial(step, lists, ones),
        "dense warm-up": partial(step, None, ones),
    }
    description = f"the loss and its gradients, the last {queries:,} of {keys:,}, {heads} heads"
    error = np.max([_loss_error(teacher, index, x) for x in (lists, None)])
    return Job(description, functions, float(error))


def layer(tokens: int = 32768, heads: int = HEADS, top_k: int = 2048) -> Job:
    """The dense heads have 128 channels, so they do less than the model's 192 for a key."""
    teacher, index = _teacher(tokens, tokens, heads), _index_arrays(1, tokens, tokens)
    select = partial(jsa.select_tokens, top_k=top_k, is_causal=True, **implementation())

    @jax.jit
    def step(teacher: Any, index: Any, cotangent: jax.Array) -> Any:
        lists = select(*index)
        attend = partial(jsa.token_sparse_attention, token_indices=lists, **implementation())
        (output, lse), pull_back = jax.vjp(partial(attend, return_residual=True), *teacher)
        d_loss = jnp.ones(lists.shape[:3])
        trained = _loss_step(teacher, index, lists, d_loss, residual=lse, **implementation())
        return output, pull_back((cotangent, jnp.zeros_like(lse))), trained

    ours = partial(step, teacher, index, normal(2, 1, tokens, heads, 512))
    description = f"selection, attention, the loss and all gradients, {tokens:,} tokens"
    workload = Workload(tokens=tokens, heads=heads, kv_heads=heads, backward="fast")
    operands: list[Any] = workload.arrays()
    operands.insert(3, None)
    functions: Any = {"ours": ours, "dense": dense(workload, operands).call}
    return Job(description, functions, _loss_error(teacher, index, select(*index)))


CASES: dict[str, Callable[[], Job]] = {
    "select-fp8": partial(selection, "fp8_rows"),
    "select-nvfp4": partial(selection, "nvfp4"),
    "select": partial(selection, None),
    "select-fp8-heads32": partial(selection, "fp8_rows", heads=32),
    "select-heads4": partial(selection, None, heads=4),
    "select-fp8-1024k": partial(selection, "fp8_rows", keys=2**20),
    **{f"decode{n}": partial(decode, n) for n in (1, 8, 64)},
    **{f"decode64x{n}": partial(decode, 64, queries=n) for n in (2, 4, 8)},
    "decode64-bfloat16": partial(decode, 64, None),
    "hostile": hostile,
    "loss": loss,
    "layer": layer,
    "tiny": partial(selection, "fp8_rows", 8, 300, top_k=20),
    "tiny-decode": partial(decode, 2, context=256, top_k=20, steps=2),
    "tiny-hostile": partial(hostile, 1, 300, 20, 2.0**-13),  # the reference would round to ties
    "tiny-loss": partial(loss, 8, 64, 2, 16),
    "tiny-layer": partial(layer, 32, 2, 8),
}

if __name__ == "__main__":
    suite.main(__doc__, CASES, ("select-fp8", "select", "decode1", "decode64", "loss", "layer"))
