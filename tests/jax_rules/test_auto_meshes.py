"""Meshes whose splits only the compiler knows. test_shared_rules.py has every operation on one."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_sparse_attn as jsa
from jax_sparse_attn._primitives import partitioner, placeholder
from support.cases import make_case
from support.comparisons import assert_close
from support.lowering import (
    abstract_operands,
    cuda_text,
    launch_sizes,
    on_gpu,
    partitioned_cuda_text,
)
from support.meshes import (
    CASE,
    OPERANDS,
    attend,
    collectives,
    make_mesh,
    on_one_device,
    place,
    specs,
    with_gradients,
)
from support.processes import export

pytestmark = pytest.mark.usefixtures("on_cpu")
ON_HOPPER = on_gpu(jsa.block_sparse_attention)


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Auto)


def abstract(mesh, spec, **sizes):
    return [x.update(sharding=NamedSharding(mesh, spec)) for x in abstract_operands(**sizes)]


@pytest.mark.parametrize(
    "split",
    [
        ("x", "y", "z", "z"),
        (None, ("z", "x"), "y", "y"),
        ("z", None, ("y", "x"), "y"),  # more devices than key-value heads
        (None, None, ("x", "y", "z"), None),
    ],
    ids=str,
)
def test_any_order_of_axes(mesh, split):
    step, operands = with_gradients(attend), place(mesh, specs(*split))
    gradients, results = step(*operands)
    assert_close((gradients, results), on_one_device(), 1e-4)
    assert results[0].sharding.is_equivalent_to(operands[0].sharding, 4)
    assert collectives(step, *operands) == {"all-reduce"}


@pytest.mark.parametrize(
    "partition",
    [
        [*[P(None, "x")] * 4, P(), P(None, "x")],
        [P("y", None, None, "z"), P(None, "y", "x"), P("z"), P(None, "x"), P("y"), P("x")],
        [P()] * 6,
    ],
    ids=["keys like queries", "at odds", "whole"],
)
def test_operands_that_are_split_otherwise_are_brought_in_line(mesh, partition):
    assert_close(with_gradients(attend)(*place(mesh, partition)), on_one_device(), 1e-4)


def test_a_mapped_axis_that_only_the_keys_have(mesh):
    stacked = (CASE.query, *(np.stack([x] * 2) for x in OPERANDS[1:3]), *OPERANDS[3:])
    partition = specs("y", "z", None, None)
    operands = place(mesh, [partition[0], *[P("x", "y")] * 2, *partition[3:]], stacked)
    step = with_gradients(jax.vmap(attend, (None, 0, 0, None, None, None)))
    (d_query, d_key, d_value, d_sinks), _ = jax.device_get(step(*operands))
    assert_close((d_query / 2, d_key[0], d_value[1], d_sinks / 2), on_one_device()[0], 1e-4)
    assert collectives(step, *operands) == {"all-reduce"}


@pytest.mark.parametrize("kinds", ["AAA", "EAE", "AEA"])
@pytest.mark.parametrize("split", [("y", "z", "x", "x"), ("z", ("y", "x"), None, None)], ids=str)
def test_inside_shard_map_over_some_axes(kinds, split):
    mesh = make_mesh(*({"A": AxisType.Auto, "E": AxisType.Explicit}[kind] for kind in kinds))
    rows, want = specs(split[0], None, None, None), on_one_device()
    mapped = jax.shard_map(attend, in_specs=rows, out_specs=rows[0], axis_names={split[0]})
    with jax.set_mesh(mesh):
        step, operands = with_gradients(mapped), place(mesh, specs(*split))
        assert_close(step(*operands), want, 1e-4)
        assert kinds != "AAA" or collectives(step, *operands) == {"all-reduce"}


def three_heads(mesh, queries):
    """Their twelve query heads are split in four."""
    case = make_case(queries=queries, kv_heads=3, group=4, head_dim=8, dtype="f4", filler=None)
    return case.arrays, place(mesh, [P(None, None, ("x", "y")), P(), P(), P()], case.arrays)


def test_heads_that_cannot_be_split_give_way_to_the_queries(mesh):
    whole, split = three_heads(mesh, queries=8)
    assert_close(jsa.block_sparse_attention(*split), jsa.block_sparse_attention(*whole), 1e-4)


def test_work_that_cannot_be_split_is_repeated_with_a_warning(mesh):
    whole, split = three_heads(mesh, queries=6)
    with pytest.warns(jsa.ShardingWarning, match="^block_sparse_attention .* 2 devices do the"):
        assert_close(jsa.block_sparse_attention(*split), jsa.block_sparse_attention(*whole), 1e-4)


def test_shardings_that_only_jit_knows(mesh):
    function = jax.jit(ON_HOPPER, in_shardings=NamedSharding(mesh, P("x", "y", "z")))
    text = partitioned_cuda_text(function, *abstract_operands(batch=2))
    assert launch_sizes(text) == [150 * 16 * 128]


def test_a_program_with_two_meshes_or_an_abstract_one(mesh):
    other = jax.make_mesh((8,), ("all",), (AxisType.Auto,), devices=jax.devices("cpu"))
    operands = [*place(mesh, specs("x", "y", "z", "z"))]
    operands[4] = jax.device_put(operands[4], NamedSharding(other, P("all")))
    assert_close(jax.jit(attend)(*operands), on_one_device()[1], 1e-4)
    text = cuda_text(ON_HOPPER, *abstract(mesh.abstract_mesh, P("x"), batch=2))
    assert partitioner.PLACEHOLDER in text


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="Shardy is the only partitioner")
def test_without_shardy(mesh):
    want = on_one_device()
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        step, operands = with_gradients(attend), place(mesh, specs("x", "y", "z", "z"))
        assert_close(step(*operands), want, 1e-4)
        assert collectives(step, *operands) == {"all-reduce"}
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def test_float64_under_a_local_setting(mesh):
    with jax.enable_x64(True):
        whole = [np.float64(x) if x.dtype == np.float32 else x for x in OPERANDS]
        got, want = (attend(*x)[0] for x in (place(mesh, specs("x", "y", "z", "z"), whole), whole))
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-12)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "top_k"])
def test_zero_sizes(mesh, empty):
    shapes = abstract_operands(**{"batch": 2, "queries": 4, "keys": 64, "group": 2, empty: 0})
    operands = place(mesh, [P(None, None, "z")] * 4, [np.ones(x.shape, x.dtype) for x in shapes])
    gradient = jax.grad(lambda *x: jsa.block_sparse_attention(*x).sum(), (0, 1))(*operands)
    assert [x.shape for x in gradient] == [x.shape for x in shapes[:2]]
    assert not any(np.any(x) for x in jax.device_get(gradient))


def test_errors_keep_their_type_and_limits_are_those_of_a_share(mesh):
    with pytest.raises(ValueError, match="the kernels take head_dim 64 or 128, got 32"):
        cuda_text(ON_HOPPER, *abstract(mesh, P("x"), batch=2, head_dim=32))
    huge = {"batch": 8, "keys": 2**29}
    with pytest.raises(ValueError, match="the kernels take at most"):
        cuda_text(ON_HOPPER, *abstract_operands(**huge))
    text = partitioned_cuda_text(ON_HOPPER, *abstract(mesh, P(("x", "y", "z")), **huge))
    assert launch_sizes(text) == [300 * 32 * 128]
    query, *rest = abstract(mesh, P(), kv_heads=1, group=128)
    query = query.update(sharding=NamedSharding(mesh, P(None, None, "x")))
    assert launch_sizes(partitioned_cuda_text(ON_HOPPER, query, *rest)) == [300 * 64 * 128]


def test_a_call_that_no_kernel_serves_warns_before_it_is_compiled(mesh):
    function = on_gpu(jsa.block_sparse_attention, implementation=None)
    with pytest.warns(jsa.FallbackWarning, match="head_dim"):
        cuda_text(function, *abstract(mesh, P("x"), batch=2, head_dim=32))


def test_exports_stand_alone(mesh):
    operands = place(mesh, specs("x", "y", "z", "z"))
    exported = jax.export.export(jax.jit(attend), platforms=["cpu"])(*operands)
    assert_close(exported.call(*operands), on_one_device()[1])
    with pytest.warns(jsa.ShardingWarning, match="8 devices do the same work: an export"):
        exported = export(ON_HOPPER, *abstract(mesh, P("x"), batch=2), platforms=["cuda"])
    assert "custom_call @jax_sparse_attn_launch" in exported.mlir_module()


def test_whatever_changes_a_share_s_program_changes_the_compile_cache_s_key(mesh, monkeypatch):
    def name(**options):
        function = on_gpu(jsa.block_sparse_attention, **options)
        text = cuda_text(function, *abstract(mesh, P("x"), batch=2))
        return re.search(r'backend_config = "(\w{64})"', text)[1]

    names = [name(), name(scale=0.5), name(arch="sm_100"), name(config={"partial_dtype": "f4"})]
    assert name() == names[0]
    monkeypatch.setenv("JAX_SPARSE_ATTN_PORTABLE", "1")
    names.append(name())
    monkeypatch.setattr(placeholder, "build_digest", functools.partial(str, "another build"))
    names.append(name())
    assert len(set(names)) == len(names)
