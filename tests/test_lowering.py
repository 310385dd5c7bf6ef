"""Dispatch and the CUDA lowering, which need no GPU."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda import installed, target
from jax_sparse_attn._kernels.catalog import CATALOG, PORTABLE, capability
from lowering import abstract_operands, attention_text, cuda_text, on_gpu


@pytest.mark.parametrize("variant", CATALOG, ids=lambda variant: variant.name)
def test_every_variant_lowers(variant):
    arch, dtype = f"sm_{capability(variant.arch)}", variant.dtype or "bfloat16"
    if variant.kernel == "combine":
        parts = jax.ShapeDtypeStruct((3, 9, 4, 64), dtype), jax.ShapeDtypeStruct((3, 9, 4), "f4")
        text = cuda_text(on_gpu(jsa.combine, arch), *parts)
    else:
        sizes = {"dtype": dtype, "head_dim": variant.head_dim or 64}
        config = {"portable": variant.family == PORTABLE}
        text = attention_text(sizes, arch=arch, config=config, block_size=variant.block_size or 64)
    assert installed.KERNELS[variant].handle in text
    assert text.count("custom_call") == 1
    assert "while" not in text  # nothing of the reference


@pytest.mark.parametrize(
    ("gpu", "default", "portable"),
    [
        ("sm_80", "sm_80/portable", "sm_80/portable"),
        ("sm_89", "sm_80/portable", "sm_80/portable"),
        ("sm_90", "sm_90a/sm90", "sm_90a/portable"),
        ("sm_100", "sm_100f/sm100", "sm_100f/portable"),
        ("sm_103", "sm_100f/sm100", "sm_100f/portable"),
        ("sm_121", "sm_120/portable", "sm_120/portable"),
    ],
)
def test_dispatch_by_compute_capability(monkeypatch, gpu, default, portable):
    def chosen(**config):
        found = target.find_target(jsa.Config(**config))
        return f"{found.arch}/{found.family.name}"

    monkeypatch.setattr(target, "local_arch", lambda: gpu)
    assert (chosen(), chosen(portable=True)) == (default, portable)
    monkeypatch.setenv("JAX_SPARSE_ATTN_PORTABLE", "1")
    assert chosen() == portable
    monkeypatch.setenv("JAX_SPARSE_ATTN_PORTABLE", "please")
    with pytest.raises(ValueError, match="JAX_SPARSE_ATTN_PORTABLE must be 0 or 1, got 'please'"):
        chosen()


UNSUPPORTED = [
    ({"sizes": {"dtype": "float32"}}, "dtype bfloat16 or float16, got float32"),
    ({"sizes": {"head_dim": 96}}, "head_dim 64 or 128, got 96"),
    ({"block_size": 32}, "block_size 64 or 128, got 32"),
    ({"sizes": {"group": 65}}, "at most 64 query heads for each key-value head, got 65"),
    ({"sizes": {"top_k": 192}}, "at most 128 entries in a list, got 192"),
    ({"sizes": {"top_k": 2049}}, "at most 128 entries in a list, got 2049"),
    ({"sizes": {"queries": 2**25}}, r"at most \d+ query rows"),
    ({"arch": "sm_75"}, "there are kernels for .*sm_90.*, but none for sm_75"),
    ({"config": {"partial_dtype": "float16"}}, "query's bfloat16 or float32, got float16"),
    ({"config": {"max_workspace_bytes": 999}}, r"max_workspace_bytes of at least \d+, got 999"),
    ({"scale": 1e300}, "a scale that fits float32"),
]


@pytest.mark.parametrize(("options", "reason"), UNSUPPORTED)
def test_kernels_refuse_by_name(options, reason):
    with pytest.raises(ValueError, match=reason):
        attention_text(**options)


@pytest.mark.parametrize(("options", "reason"), UNSUPPORTED[:4])
def test_default_falls_back_with_one_warning(options, reason):
    with pytest.warns(jsa.FallbackWarning, match=reason) as caught:
        assert installed.FFI_TARGET not in attention_text(implementation=None, **options)
    assert len(caught) == 1


def test_the_workspace_that_an_error_asks_for_is_enough():
    with pytest.raises(ValueError, match="at least") as refusal:
        attention_text(config={"max_workspace_bytes": 1})
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert installed.FFI_TARGET in attention_text(config={"max_workspace_bytes": least})


def test_kernels_are_refused_on_other_platforms():
    traced = jax.jit(on_gpu(jsa.block_sparse_attention)).trace(*abstract_operands())
    with pytest.raises(ValueError, match="need an NVIDIA GPU, not cpu"):
        traced.lower(lowering_platforms=("cpu",))


def test_without_a_gpu_the_error_says_how_to_name_one(monkeypatch):
    monkeypatch.setattr(target, "local_arch", lambda: None)
    with pytest.raises(ValueError, match=r"Config\(arch="):
        attention_text(arch=None)


def test_gradients_say_that_they_come_from_the_reference():
    def gradient(implementation):
        attend = on_gpu(jsa.block_sparse_attention, implementation=implementation)
        loss = jax.grad(lambda *operands: attend(*operands).astype(jnp.float32).sum())
        return cuda_text(loss, *abstract_operands())

    with pytest.raises(ValueError, match="no backward kernel"):
        gradient("cuda")
    with pytest.warns(jsa.FallbackWarning, match="no backward kernel"):
        gradient(None)


def test_combine_refuses_rows_that_are_not_whole_vectors():
    with pytest.raises(ValueError, match="H a multiple of 8 in bfloat16, got 12"):
        cuda_text(on_gpu(jsa.combine), jnp.zeros((2, 4, 12), jnp.bfloat16), jnp.zeros((2, 4)))


@pytest.mark.parametrize("tokens", [1000, 32768, 327_680, 2**22])
@pytest.mark.parametrize("budget", [2 << 30, 200 << 20])
def test_workspace_stays_within_its_limit(tokens, budget):
    sizes = {"queries": tokens, "keys": tokens, "kv_heads": 4}
    text = attention_text(sizes, config={"max_workspace_bytes": budget})
    [rows] = set(re.findall(r"tensor<(\d+)x256xui8>", text))
    assert 0 < 256 * int(rows) <= budget


def test_vmap_is_one_call_and_does_not_copy_shared_keys():
    query, key, value, indices = abstract_operands()
    queries = jax.ShapeDtypeStruct((7, *query.shape), query.dtype)
    mapped = jax.vmap(on_gpu(jsa.block_sparse_attention), (0, None, None, None))
    text = cuda_text(mapped, queries, key, value, indices)
    assert text.count("custom_call") == 1
    assert "7x5000" not in text
    assert "7x1x5000" not in text
