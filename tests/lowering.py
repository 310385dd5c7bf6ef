"""Lower for a GPU that is not there."""

import functools

import jax

import jax_sparse_attn as jsa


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
