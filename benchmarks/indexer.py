"""Check and time block selection, the whole MSA layer beside dense attention, and the loss."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings, sampled_error, sampled_tokens
from suite import Job, implementation, normal, stored
from workloads import Workload

HEADS, KV_HEADS, HEAD_DIM = 64, 4, 128
LONGEST_REPEATED = 2**17  # beyond it, dense attention runs once ...
LONG_HEADS = 8  # ... on this many heads, which keeps its arrays below 2**31 elements


def _index_arrays(tokens: int, format: Any = None) -> list[Any]:
    arrays = normal(10, 1, tokens, KV_HEADS, HEAD_DIM), normal(11, 1, tokens, 1, HEAD_DIM)
    return [stored(x, format) for x in arrays]


def selection(tokens: int, top_k: int = 16, format: Any = None) -> Job:
    query, key = _index_arrays(tokens, format)
    select = partial(jsa.select_blocks, top_k=top_k, is_causal=True)
    ours, sample = jax.jit(partial(select, **implementation())), sampled_tokens(tokens)
    exact = partial(select, query_positions=sample[None], implementation="reference")
    want, scores = exact(query[:, sample], key, top_k=top_k + 1, return_scores=True)
    # Only a near tie with the next best may fall either way. Hopper sums fp8 with fewer bits.
    least = np.sort(scores)[..., :2]
    is_tie = np.isclose(least[..., 0], least[..., 1], 2**-11 if format == "fp8" else 2**-20, 0)
    got = np.asarray(ours(query, key))[:, sample]
    wrong = (got != exact(query[:, sample], key)).any(-1) & ~(is_tie & (want >= 0).all(-1))
    description = f"{tokens:,} tokens, {KV_HEADS} index heads of size {HEAD_DIM}, top-{top_k}"
    description += f", {format}" * bool(format)
    flops = tokens * (tokens + 1) * KV_HEADS * HEAD_DIM
    return Job(
        description, {"ours": partial(ours, query, key)}, np.inf if wrong.any() else 0, flops
    )


def layer(tokens: int, format: Any = None) -> Job:
    """Random index vectors give lists with as little overlap as the pattern `sink`."""
    arrays = [
        normal(seed, 1, tokens, n, HEAD_DIM) for seed, n in enumerate((HEADS, KV_HEADS, KV_HEADS))
    ]
    options, index = dict(is_causal=True, **implementation()), _index_arrays(tokens, format)

    @jax.jit
    def ours(arrays: Any, index: Any) -> tuple[jax.Array, jax.Array]:
        lists = jsa.select_blocks(*index, top_k=16, **options)
        query, key, value = arrays
        return jsa.block_sparse_attention(query, key, value, lists, **options), lists

    output, lists = ours(arrays, index)
    error, functions = sampled_error(output, *arrays, lists), {"ours": partial(ours, arrays, index)}
    del output
    backend: Any = "cudnn" if suite.on_gpu() else "xla"
    attend = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend))
    description = f"selection and attention, {tokens:,} tokens, {HEADS} / {KV_HEADS} heads, top-16"
    description += f", {format} index" * bool(format)
    if tokens <= LONGEST_REPEATED:
        return Job(description, functions | {"dense": partial(attend, *arrays)}, error)
    parts = [x[:, :, :n] for x, n in zip(arrays, (LONG_HEADS, 1, 1), strict=True)]
    compiled = attend.lower(*jax.block_until_ready(parts)).compile()
    start = time.perf_counter()
    compiled(*parts).block_until_ready()
    seconds = (time.perf_counter() - start) * HEADS / LONG_HEADS
    description += f"; dense is scaled from one run of {LONG_HEADS} heads"
    return Job(description, functions, error, once={"dense": seconds})


def loss(workload: Workload) -> Job:
    query, key, value, cotangent = workload.arrays()
    lists, index = jnp.asarray(workload.lists()), _index_arrays(workload.tokens)
    options, sample = dict(is_causal=True, **implementation()), sampled_tokens(workload.tokens)
    attend = partial(jsa.block_sparse_attention, **options)
    lse = attend(query, key, value, lists, return_residual=True)[1]

    @partial(jax.jit, static_argnames="exact")
    def step(arrays: Any, index: Any, d_loss: jax.Array, exact: bool = False, **extra: Any) -> Any:
        extra |= options | ({"implementation": "reference"} if exact else {})
        function = partial(jsa.indexer_loss, arrays[0], arrays[1], block_indices=arrays[2], **extra)
        value, pull_back = jax.vjp(function, *index)
        return value, *pull_back(d_loss)

    arrays, ones = (query, key, lists), jnp.ones(lists.shape[:3])
    got = step(arrays, index, jnp.zeros_like(ones).at[:, sample].set(1))
    want = step(
        (query[:, sample], key, lists[:, sample]),
        [index[0][:, sample].astype(jnp.float32), index[1].astype(jnp.float32)],
        ones[:, sample],
        exact=True,
        query_positions=sample[None],
    )
    pairs = zip(
        (got[0][:, sample].astype(query.dtype), got[1][:, sample], got[2]), want, strict=True
    )
    functions = {
        "ours": partial(step, arrays, index, ones),
        "ours with residual": partial(step, arrays, index, ones, residual=lse),
        "attention and its vjp": partial(
            workload.timed(attend), query, key, value, lists, cotangent
        ),
    }
    description = f"the loss and its gradients, {workload.tokens:,} tokens, {workload.pattern}"
    return Job(description, functions, float(np.max([roundings(*pair, None) for pair in pairs])))


def training(tokens: int, deterministic: bool = False) -> Job:
    """Selection, attention, the loss and all gradients, on random index vectors."""
    workload, index = Workload(tokens=tokens, backward="fast"), _index_arrays(tokens)
    config = jsa.Config(deterministic_backward=deterministic)
    options: Any = dict(is_causal=True, config=config, **implementation())

    @partial(jax.jit, static_argnames="weighted")
    def step(arrays: Any, index: Any, weighted: bool) -> Any:
        (*floats, cotangent), lists = arrays, jsa.select_blocks(*index, top_k=16, **options)
        attend = partial(jsa.block_sparse_attention, block_indices=lists, **options)
        (output, lse), pull_back = jax.vjp(partial(attend, return_residual=True), *floats)
        extra = options | {"residual": lse} | ({"loss_weights": 1 / tokens} if weighted else {})

        def loss(index: Any) -> jax.Array:
            losses = jsa.indexer_loss(floats[0], floats[1], index[0], index[1], lists, **extra)
            return losses if weighted else losses.sum() / tokens

        gradients = pull_back((cotangent, jnp.zeros_like(lse)))
        return jax.value_and_grad(loss)(index), output, lists, gradients

    arrays = workload.arrays()
    functions = {"ours": partial(step, arrays, index, True)}
    functions["without loss_weights"] = partial(step, arrays, index, False)
    (one, output, lists, _), (two, *_) = (function() for function in functions.values())
    errors = [
        roundings(a, b.astype(jnp.float32), None) for a, b in zip(one[1], two[1], strict=True)
    ]
    errors += [1e4 * abs(one[0] / two[0] - 1), sampled_error(output, *arrays[:3], lists)]
    description = f"selection, attention, the loss and all gradients, {tokens:,} tokens"
    return Job(description + ", deterministic" * deterministic, functions, float(np.max(errors)))


CASES = {
    **{f"select{n}k": partial(selection, 1024 * n) for n in (32, 128, 1024)},
    **{f"select{n}k-fp8": partial(selection, 1024 * n, format="fp8") for n in (32, 128)},
    "select32k-nvfp4": partial(selection, 32768, format="nvfp4"),
    "layer1024k-fp8": partial(layer, 2**20, "fp8"),
    "training": partial(training, 32768),
    "training-deterministic": partial(training, 32768, True),
    "select32k-top32": partial(selection, 32768, 32),
    **{f"layer{n}k": partial(layer, 1024 * n) for n in (2, 8, 32, 128, 512, 1024)},
    **{f"loss-{p}": partial(loss, Workload(p, backward="fast")) for p in ("correlated", "sink")},
    "tiny": partial(loss, Workload(tokens=256, heads=4, top_k=2, backward="fast")),
    "tiny-select": partial(selection, 600, 2, "fp8"),
    "tiny-training": partial(training, 8),
    "tiny-layer": partial(layer, 40),
}

if __name__ == "__main__":
    suite.main(
        __doc__,
        CASES,
        ("select32k", "select32k-fp8", "layer32k", "layer128k", "loss-correlated", "training"),
    )
