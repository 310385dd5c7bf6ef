"""Check and time decode steps, and prefill, over paged and quantized caches."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings, sampled_error
from suite import Job, implementation, normal, stored
from workloads import Workload

HEADS, KV_HEADS, HEAD_DIM, TOP_K, BLOCK = 64, 4, 128, 16, 128
LAPS = 32  # of the steps in one call, to hide the host; even at batch 1 a lap far exceeds L2
BYTES = {None: 2, "fp8": 1, "nvfp4": 9 / 16}


# How an engine may keep keys and values [pages, page_size, K, H] in one pool, and their views.
LAYOUTS: dict[str, Any] = {
    "interleaved": (
        lambda k, v: jnp.stack([k, v], 3).reshape(*k.shape[:2], -1, k.shape[3]),
        lambda pool: (pool[:, :, 0::2], pool[:, :, 1::2]),
    ),
    "fused": (
        lambda k, v: jnp.concatenate([k, v], 3).swapaxes(1, 2),
        lambda pool: [pool.swapaxes(1, 2)[..., at : at + HEAD_DIM] for at in (0, HEAD_DIM)],
    ),
    "head-major": (
        lambda k, v: jnp.stack([k, v]).swapaxes(2, 3),
        lambda pool: [pool[i].swapaxes(1, 2) for i in range(2)],
    ),
    "stacked": (lambda k, v: jnp.stack([k, v], 1), lambda pool: (pool[:, 0], pool[:, 1])),
}


def decode(
    batch: int,
    format: Any,
    layout: str | None = None,
    context: int = 65536,
    sequences: int = 64,
    steps: int = 32,
    invariant: bool = False,
    page_size: int = BLOCK,
) -> Job:
    """Each step's output is the next one's query. Each has fresh lists and other sequences."""
    rng, pages, blocks = np.random.default_rng(0), context // page_size, context // BLOCK
    repeat = jax.jit(
        partial(jax.tree.map, lambda x: jnp.tile(x, (sequences, 1, 1, 1)) if x.ndim else x)
    )
    pools = [
        repeat(stored(normal(seed, pages, page_size, KV_HEADS, HEAD_DIM), format))
        for seed in (1, 2)
    ]
    if layout:
        join = partial(jax.tree.map, lambda k, v: LAYOUTS[layout][0](k, v) if k.ndim else k)
        pools = LAYOUTS[layout][1](jsa.View(jax.jit(join)(*pools)))
    table = rng.permutation(sequences * pages).astype(np.int32).reshape(sequences, pages)
    shape = (steps, batch, 1, KV_HEADS, blocks)
    lists = np.sort(rng.random(shape).argsort()[..., :TOP_K]).astype(np.int32)
    inputs = jax.device_put(
        [(lists[i], np.roll(table, i * batch, 0)[:batch]) for i in range(steps)]
    )
    lengths, query = jnp.full(batch, context), normal(0, batch, 1, HEADS, HEAD_DIM)

    def run(
        query: jax.Array, pools: Any, lengths: jax.Array, inputs: Any, **options: Any
    ) -> jax.Array:
        for chosen, rows in inputs:
            query = jsa.block_sparse_attention(
                query,
                pools[0],
                pools[1],
                chosen,
                page_table=rows,
                key_value_seq_lengths=lengths,
                is_causal=True,
                **options,
            )
        return query

    ours: Any = partial(run, **implementation())
    first = query, pools, lengths, inputs[:1]
    want = jax.jit(partial(run, implementation="reference"))(*first).astype(jnp.float32)

    def repeated(**config: Any) -> Any:
        def laps(query: jax.Array, *others: Any) -> jax.Array:
            lap = partial(ours, config=jsa.Config(**config))
            return jax.lax.fori_loop(0, LAPS, lambda _, x: lap(x, *others), query)

        return partial(jax.jit(laps), query, pools, lengths, inputs)

    size = 2 * batch * KV_HEADS * min(TOP_K, blocks) * BLOCK * HEAD_DIM * BYTES[format]
    description = f"a step at batch {batch}, context {context:,}, pages of {page_size}, "
    description += (format or "bfloat16") + f", {layout}" * bool(layout)
    functions = {"ours": repeated()}
    functions |= {"batch_invariant": repeated(batch_invariant=True)} if invariant else {}
    return Job(
        description, functions, roundings(jax.jit(ours)(*first), want), 0, size, steps * LAPS
    )


def prefill(workload: Workload) -> Job:
    query, *flat = workload.arrays()
    lists, rng = jnp.asarray(workload.lists()), np.random.default_rng(0)
    call: Any = partial(jsa.block_sparse_attention, is_causal=True, **implementation())
    attend = jax.jit(call)

    def paged(page_size: int, format: Any = None, query: Any = query) -> Any:
        order = rng.permutation(workload.tokens // page_size)
        pools = [stored(x.reshape(-1, page_size, *x.shape[2:])[order], format) for x in flat]
        return partial(
            attend, query, *pools, lists, page_table=jnp.asarray(order.argsort()[None], "i4")
        )

    functions = {"ours": paged(BLOCK), "flat": partial(attend, query, *flat, lists)}
    functions |= {f"pages of {size}": paged(size) for size in (16, 64)}
    functions |= {format: paged(BLOCK, format) for format in ("fp8", "nvfp4")}
    functions["all in fp8"] = paged(BLOCK, "fp8", jsa.quantize(query, "fp8"))
    invariant = jax.jit(partial(call, config=jsa.Config(batch_invariant=True)))
    functions["flat, batch_invariant"] = partial(invariant, query, *flat, lists)
    want = functions["flat"]()
    error = np.max([float(jnp.abs(functions[n]() - want).sum()) for n in ("ours", "pages of 16")])
    wide = [jsa.quantize(x, "fp8").dequantize() for x in (query, *flat)]
    # In roundings of its weights: e4m3 has four bits fewer than bfloat16.
    narrow_error = sampled_error(functions["all in fp8"](), *wide, lists) / 2**4
    description = f"prefill from pages of {BLOCK}, {workload.tokens:,} tokens, {workload.pattern}"
    return Job(description, functions, narrow_error if error == 0 else np.inf)


CASES = {
    **{f"batch{n}": partial(decode, n, None, invariant=True) for n in (1, 4, 16, 64)},
    **{f"batch64-{format}": partial(decode, 64, format) for format in ("fp8", "nvfp4")},
    **{f"batch64-{layout}": partial(decode, 64, None, layout) for layout in LAYOUTS},
    "batch64-pages1": partial(decode, 64, None, page_size=1, steps=8),
    "batch64-head-major-nvfp4": partial(decode, 64, "nvfp4", "head-major"),
    **{f"prefill-{p}": partial(prefill, Workload(p)) for p in ("window", "correlated", "sink")},
    "tiny": partial(decode, 2, "nvfp4", "fused", context=512, sequences=2, steps=2),
    "tiny-prefill": partial(prefill, Workload(tokens=256, heads=2, kv_heads=1, top_k=1)),
}

if __name__ == "__main__":
    suite.main(
        __doc__, CASES, ("batch1", "batch64", "batch64-fp8", "batch64-nvfp4", "prefill-correlated")
    )
