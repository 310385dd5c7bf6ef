"""Check and time an engine's steps: selection, attention or both, over ragged and mixed batches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings
from suite import Job, implementation, normal, on_gpu

HEADS, KV_HEADS, HEAD_DIM, TOP_K, PAGE = 64, 4, 128, 16, 128
DRAWN_PAGES = 509  # a pool repeats them
K = 1024


def drifting(tokens: int) -> jax.Array:
    """Index queries whose lists overlap like the pattern `correlated`."""
    rng, memory, noise = np.random.default_rng(0), 0.9992, 0.14
    drift, rows = rng.standard_normal((KV_HEADS, HEAD_DIM)), []
    for _ in range(tokens):
        drift = memory * drift + np.sqrt(1 - memory**2) * rng.standard_normal(drift.shape)
        rows.append(drift + noise * rng.standard_normal(drift.shape))
    return jnp.asarray(np.stack(rows), jnp.bfloat16)


def make_pool(seed: int, pages: int, heads: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    drawn = normal(seed, min(pages, DRAWN_PAGES), PAGE, heads, HEAD_DIM).astype(dtype)
    return jax.jit(lambda x: x[jnp.arange(pages) % len(x)])(drawn)


def make_tables(contexts: Sequence[int], shape: tuple[int, int], count: int) -> np.ndarray:
    """Each with pages of its own."""
    used = np.arange(shape[1]) * PAGE < np.pad(contexts, (0, shape[0] - len(contexts)))[:, None]
    tables = np.full((count, *shape), -1, np.int32)
    tables[:, used] = np.random.default_rng(0).permutation(count * used.sum()).reshape(count, -1)
    return tables


def step(
    sequences: Sequence[tuple[int, int]],
    what: str,
    packed: bool = False,
    table: tuple[int, int] | None = None,
    fp8: bool = False,
) -> Job:
    """Each sequence has its queries and its keys. A step's lengths wait for the last step."""
    (queries, contexts), selects = zip(*sequences, strict=True), what != "dense"
    rows, entries = table or (len(contexts), max(contexts) // PAGE)
    size = sum(contexts) * HEAD_DIM * ((2 - fp8) if selects else 4 * KV_HEADS)
    # A lap of steps reads far more than L2 holds, and a call has laps enough to hide the host.
    count = min(-(-(1 << 28) // size), 8) if on_gpu() else 1
    laps, lap_steps = (max(min((1 << 32) // size, 32), 2), 8) if on_gpu() else (1, 1)
    tables, repeats = make_tables(contexts, (rows, entries), count), max(lap_steps // count, 1)
    pages, tokens = tables.max() + 1, sum(queries)
    index_type = jnp.float8_e4m3fn if fp8 else jnp.bfloat16
    pools = {"index": make_pool(0, pages, 1, index_type)} if selects else {}
    pools |= {
        name: make_pool(1 + i, pages, KV_HEADS) for i, name in enumerate("kv") if what != "select"
    }
    shape = (1, tokens) if packed else (len(contexts), queries[0])
    arrays = {"query": normal(3, *shape, HEADS, HEAD_DIM)}
    arrays["index"] = drifting(tokens).reshape(*shape, KV_HEADS, HEAD_DIM)
    layout: dict[str, Any] = {"key_value_seq_lengths": jnp.array(contexts)}
    if packed:
        offsets = [np.cumsum([0, *x, *[0] * (rows - len(x))]) for x in (queries, contexts)]
        layout = {"packing": jsa.Packing.from_offsets(offsets[0], offsets[1], num_queries=tokens)}

    def run(arrays: Any, pools: Any, layout: Any, table: Any, lists: Any = None, **how: Any) -> Any:
        options: Any = dict(layout, page_table=table, is_causal=True, **how)
        if selects and lists is None:
            counts: Any = dict(top_k=TOP_K, initial_blocks=1)
            lists = jsa.select_blocks(arrays["index"], pools["index"], **counts, **options)
        if what == "select":
            return lists, lists
        return jsa.block_sparse_attention(
            arrays["query"], pools["k"], pools["v"], lists, **options
        ), lists

    @jax.jit
    def repeated(arrays: Any, pools: Any, layout: Any, tables: Any) -> Any:
        def lap(_: Any, zero: jax.Array) -> jax.Array:
            for table in tables * repeats:
                waiting = jax.tree.map(partial(jnp.add, zero), layout)
                result = run(arrays, pools, waiting, table, **implementation())[0]
                zero = (result.ravel()[0] == -(2**20)).astype(jnp.int32)
            return zero

        return jax.lax.fori_loop(0, laps, lap, jnp.int32(0))

    first = jnp.asarray(tables[0])
    got, lists = jax.jit(partial(run, **implementation()))(arrays, pools, layout, first)
    sample = np.unique(np.linspace(shape[1] - 1, 0, 4 if packed else 1).astype(int))
    few = jax.tree.map(lambda x: x[:, sample], arrays)
    own = jax.tree.map(lambda x: x[..., sample], layout) if packed else layout
    exact = jax.jit(partial(run, implementation="reference"))
    want, want_lists = exact(few, pools, own, first)
    error = 0.0
    if selects:  # a near tie may fall either way; more than one entry in 25 counts as wrong
        error = 100 * float(
            np.mean(~(lists[:, sample, :, :, None] == want_lists[..., None, :]).any(-1))
        )
    if what != "select":
        want = exact(few, pools, own, first, lists[:, sample])[0] if selects else want
        error = max(error, roundings(got[:, sample], want.astype(jnp.float32)))
    counts = {pair: sequences.count(pair) for pair in sequences}
    batch = " and ".join(f"{n} x {q:,} queries at {keys:,}" for (q, keys), n in counts.items())
    description = f"{what}, {batch}" + ", packed" * packed + ", fp8 index" * fp8
    description += f", a table of {rows} x {entries * PAGE:,}" * bool(table)
    steps = laps * count * repeats
    ours = partial(repeated, arrays, pools, layout, list(jnp.asarray(tables)))
    return Job(description, {"ours": ours}, error, 0, size, steps)


MIXED = [(2048, 64 * K)] + [(1, 64 * K)] * 63
RAGGED = [(1, K * K)] + [(1, 16 * K)] * 63
CASES = {
    "mixed": partial(step, MIXED, "select and attend", packed=True),
    "mixed-roomy": partial(step, MIXED, "select and attend", packed=True, table=(256, 8 * K)),
    "batch1": partial(step, [(1, 128 * K)], "select and attend"),
    "batch64": partial(step, [(1, 64 * K)] * 64, "select and attend"),
    "select1m": partial(step, RAGGED[:1], "select"),
    "select1m-fp8": partial(step, RAGGED[:1], "select", fp8=True),
    "select-ragged": partial(step, RAGGED, "select"),
    "select-ragged-fp8": partial(step, RAGGED, "select", fp8=True),
    "select-packed": partial(step, [(1, 128 * K)] * 64, "select", packed=True),
    "dense16": partial(step, [(1, 128 * K)] * 16, "dense"),
    "dense64": partial(step, [(1, 64 * K)] * 64, "dense"),
    "dense-chunk": partial(step, [(64, 128 * K)], "dense"),
    "dense-ragged": partial(step, RAGGED, "dense"),
    "tiny": partial(step, [(9, 256), (1, 384)], "select and attend", packed=True),
}

if __name__ == "__main__":
    suite.main(__doc__, CASES, list(CASES)[:-1])
