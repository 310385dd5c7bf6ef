"""Lower for a GPU that is not there."""

import functools

import jax

import jax_sparse_attn as jsa
from jax_sparse_attn._kernels.catalog import PORTABLE, capability


def abstract_operands(
    *,
    batch=1,
    queries=300,
    keys=5000,
    kv_heads=2,
    group=16,
    head_dim=128,
    top_k=16,
    dtype="bfloat16",
):
    key = jax.ShapeDtypeStruct((batch, keys, kv_heads, head_dim), dtype)
    query = jax.ShapeDtypeStruct((batch, queries, kv_heads * group, head_dim), dtype)
    return query, key, key, jax.ShapeDtypeStruct((batch, queries, kv_heads, top_k), "int32")


def on_gpu(function, arch="sm_90", implementation="cuda", config=None, **options):
    config = jsa.Config(arch=arch, **config or {})
    return functools.partial(function, implementation=implementation, config=config, **options)


def cuda_text(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def attention_text(sizes=None, **options):
    return cuda_text(
        on_gpu(jsa.block_sparse_attention, **options), *abstract_operands(**sizes or {})
    )


def gradient_of(attend):
    return jax.grad(lambda *operands: attend(*operands).astype("float32").sum(), (0, 1, 2))


def gradient_text(sizes=None, **options):
    attend = on_gpu(jsa.block_sparse_attention, **options)
    return cuda_text(gradient_of(attend), *abstract_operands(**sizes or {}))


def text_that_uses(variant):
    """The lowering of a call that needs a variant."""
    config = {"portable": variant.family == PORTABLE}
    options = {"arch": f"sm_{capability(variant.arch)}", "config": config}
    sizes = {"dtype": variant.dtype or "bfloat16", "head_dim": variant.head_dim or 64}
    kernel, size = variant.kernel, {"block_size": variant.block_size or 64}
    queries = 1 if kernel in ("attend_decode", "merge_splits") else 300
    query, key, _, indices = abstract_operands(kv_heads=1, queries=queries, **sizes)
    cache = jax.eval_shape(lambda x: jsa.quantize(x, variant.cache), key) if variant.cache else key
    if kernel == "combine":
        return cuda_text(on_gpu(jsa.combine, **options), query, query.update(shape=query.shape[:3]))
    if kernel in ("score_blocks", "choose_blocks"):
        return cuda_text(on_gpu(jsa.select_blocks, top_k=4, **options), query, cache)
    if kernel == "index_loss":
        index = [x.update(shape=(*x.shape[:2], 1, variant.index_dim)) for x in (query, key)]
        return cuda_text(on_gpu(jsa.indexer_loss, **size, **options), query, key, *index, indices)
    if kernel == "attend_tokens":
        return cuda_text(on_gpu(jsa.token_sparse_attention, **options), query, key, indices)
    if kernel.startswith("token_"):
        attend = on_gpu(jsa.token_sparse_attention, **options)
        return cuda_text(jax.grad(lambda *operands: attend(*operands).sum()), query, key, indices)
    config["deterministic_backward"] = True
    attend = on_gpu(jsa.block_sparse_attention, **size, **options)
    if variant.cache or queries == 1:
        return cuda_text(attend, query, cache, cache, indices)
    return cuda_text(gradient_of(attend), query, key, key, indices)
