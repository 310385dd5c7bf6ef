"""Every operation under JAX's transformations, meshes and settings, through its primitives."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_sparse_attn as jsa
from support.comparisons import assert_alike, stacked
from support.lowering import cuda_text, launch_sizes, partitioned_cuda_text
from support.meshes import collectives, make_mesh
from support.operations import CACHES, OPERATIONS, axes_of, every_operation, sliced
from support.processes import export

pytestmark = pytest.mark.usefixtures("on_cpu")
ON_HOPPER = {"implementation": "cuda", "config": jsa.Config(arch="sm_90")}
MESH_AXES = {"b": "x", "t": "y", "h": "z"}


@functools.cache
def on_one_device(operation):
    return jax.jit(operation.step(implementation="reference"))(operation.arrays())


def spec(axes, split="bth"):
    return P(*(MESH_AXES[letter] if letter in split else None for letter in axes))


def placed(arrays, mesh):
    shardings = jax.tree.map(lambda axes: jax.NamedSharding(mesh, spec(axes)), axes_of(arrays))
    return jax.device_put(arrays, shardings)


def in_shard_map(operation, split, manual="xyz", **options):
    def function(**arrays):
        in_specs = jax.tree.map(lambda axes: spec(axes, split), axes_of(arrays))
        return jax.shard_map(
            functools.partial(operation, **options),
            in_specs=(in_specs,),
            out_specs=spec(operation.result_axes, split),
            axis_names=set(manual),
        )(arrays)

    return dataclasses.replace(operation, function=function)


@every_operation()
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_meshes_gather_nothing(operation, kind):
    mesh, want = make_mesh(kind), on_one_device(operation)
    step, arrays = jax.jit(operation.step()), placed(operation.arrays(), mesh)
    with jax.set_mesh(mesh):
        assert_alike(step(arrays), want)
        assert collectives(step, arrays) <= {"all-reduce"}
        text = partitioned_cuda_text(operation.step(**ON_HOPPER), arrays)
    assert launch_sizes(text)
    assert " all-gather(" not in text


@every_operation()
def test_shard_map(operation):
    """Lengths would count each device's own queries, so only calls without them split those."""
    arrays, want = operation.arrays(), on_one_device(operation)
    split = "bh" if "query_seq_lengths" in arrays else "bth"
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        assert_alike(jax.jit(in_shard_map(operation, split).step())(arrays), want)


@every_operation(having=["packing", "token_indices", "outputs"])
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_explicit_axes_inside_shard_map(operation, implementation):
    mesh, want = make_mesh(AxisType.Explicit), on_one_device(operation)
    arrays = placed(operation.arrays(), mesh)
    with jax.set_mesh(mesh):
        step = in_shard_map(operation, "b", "x", implementation=implementation).step()
        assert_alike(jax.jit(step)(arrays), want)
        text = cuda_text(in_shard_map(operation, "b", "x", **ON_HOPPER).step(), arrays)
    assert "custom_call @jax_sparse_attn" in text


@every_operation(having=["packing", "token_indices", "outputs"])
def test_meshes_with_auto_and_explicit_axes(operation):
    kinds = AxisType.Explicit, AxisType.Auto, AxisType.Explicit
    mesh, want = make_mesh(*kinds), on_one_device(operation)
    with jax.set_mesh(mesh):
        assert_alike(jax.jit(operation.step())(placed(operation.arrays(), mesh)), want)


@every_operation()
def test_vmap_equals_a_loop(operation):
    check_vmap(operation, shared=())


@every_operation(having=CACHES)
def test_vmap_over_shared_keys_equals_a_loop(operation):
    check_vmap(operation, shared=CACHES)


def check_vmap(operation, shared):
    step, first = operation.step(), operation.arrays(filler=0)
    axes = {name: None if name in shared else 0 for name in first}
    second = operation.arrays(1, filler=0) | {n: x for n, x in first.items() if n in shared}
    both = stacked([first, second])
    both |= {name: x for name, x in first.items() if name in shared}
    want = stacked(map(jax.jit(step), (first, second)))
    assert_alike(jax.jit(jax.vmap(step, (axes,)))(both), want)
    text = cuda_text(jax.vmap(operation.step(**ON_HOPPER), (axes,)), both)
    assert "custom_call @jax_sparse_attn" in text


@every_operation()
@pytest.mark.usefixtures("frozen_heap")
def test_strict_settings_change_nothing(operation):
    arrays, want = operation.arrays(), on_one_device(operation)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.checking_leaks(),
    ):
        assert_alike(jax.jit(operation.step())(operation.arrays()), want)
        assert "custom_call @jax_sparse_attn" in cuda_text(operation.step(**ON_HOPPER), arrays)


@every_operation()
def test_exports_for_two_platforms_round_trip(operation):
    """`Packing` and `Quantized` are among the arguments."""
    step, arrays = operation.step(config=ON_HOPPER["config"]), operation.arrays()
    exported = export(step, arrays, platforms=["cpu", "cuda"])
    assert "custom_call @jax_sparse_attn" in exported.mlir_module()
    assert_alike(jax.jit(exported.call)(arrays), on_one_device(operation))


@every_operation(differentiable=True)
def test_a_named_residual_spares_every_second_forward(operation):
    arrays, config = operation.arrays(), jsa.Config(arch="sm_90", residual_name="saved")
    floats = {name: arrays[name] for name in operation.floats}

    def total(floats):
        return jnp.sin(operation(arrays | floats, implementation="cuda", config=config)[0]).sum()

    policy = jax.checkpoint_policies.save_only_these_names("saved")
    recomputing, saving, plain = (
        cuda_text(jax.value_and_grad(function), floats).count("custom_call @jax_sparse_attn")
        for function in (jax.checkpoint(total), jax.checkpoint(total, policy=policy), total)
    )
    assert recomputing > saving == plain > 0


def emptied(arrays, what):
    if what in ("b", "t"):
        return sliced(arrays, what, slice(0))
    if what == "lists":
        return {name: x[..., :0] if "indices" in name else x for name, x in arrays.items()}
    none = np.s_[:0] if "page_table" in arrays else np.s_[:, :0]
    caches = {name: x for name, x in arrays.items() if name in CACHES}
    return arrays | jax.tree.map(lambda x: x[none] if x.ndim else x, caches)


def has_empty_array(arrays):
    return any(x.size == 0 for x in jax.tree.leaves(arrays))


@pytest.mark.parametrize(
    ("operation", "what"),
    [
        pytest.param(operation, what, id=f"{what}-{operation.name}")
        for operation, what in itertools.product(OPERATIONS, ["b", "t", "lists", "keys"])
        if has_empty_array(emptied(operation.arrays(), what))
    ],
)
def test_zero_sizes_lower_to_the_shapes_that_were_promised(operation, what):
    arrays = emptied(operation.arrays(), what)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        traced = [
            jax.jit(operation.step(**options)).trace(placed(arrays, jax.sharding.get_mesh()))
            for options in ({"implementation": "reference"}, {}, ON_HOPPER)
        ]
        platforms = ("cpu",), ("cpu",), ("cuda",)
        lowered = [x.lower(lowering_platforms=p) for x, p in zip(traced, platforms, strict=True)]
    shapes = [[(x.shape, x.dtype) for x in jax.tree.leaves(y.out_info)] for y in lowered]
    assert shapes[0] == shapes[1] == shapes[2]


@pytest.mark.parametrize("split", [P("x"), P("x", "y"), P(None, ("x", "y"))], ids=str)
@pytest.mark.parametrize("positions", [None, "whole", "split"])
def test_packing_from_sharded_ids(split, positions):
    ids = np.int32([[1, 1, 1, 2, 2, 2, 2, 0], [3, 3, 3, 3, 3, 4, 4, 4]])
    places = positions and np.int32([[0, 1, 2, 0, 1, 2, 3, 0], [0, 1, 2, 3, 4, 0, 1, 2]])
    pack = functools.partial(jsa.Packing.from_segment_ids, padding_id=0)
    want = pack(ids)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        places = jax.device_put(places, split) if positions == "split" else places
        got = jax.jit(pack)(jax.device_put(ids, split), positions=places)
    assert_alike(got, want)
    assert jax.typeof(jax.tree.leaves(got)[0]).sharding.spec[0] == split[0]


@every_operation(having=["page_table"])
def test_a_page_table_that_is_split_finer_than_the_batch(operation):
    arrays, want = operation.arrays(), on_one_device(operation)
    rows = P(("x", "y")) if len(arrays["page_table"]) == 4 else P("x")
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arrays["page_table"] = jax.device_put(arrays["page_table"], rows)
        assert_alike(jax.jit(operation.step())(arrays), want)


@pytest.mark.parametrize("format", ["fp8", "fp8_rows", "nvfp4"])
def test_quantized_pools_keep_their_sharding(format):
    pool = np.random.default_rng(0).standard_normal((4, 16, 2, 64), np.float32)

    @jax.jit
    def appended(pool):
        return jsa.quantize(pool, format).at[:, 3].set(pool[:, 0]).dequantize()

    want, split = appended(pool), P("x", None, "z", None)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        got = appended(jax.device_put(pool, split))
    np.testing.assert_array_equal(got, want)
    assert got.sharding.spec == split


@every_operation(having=["block_indices", "token_indices", "query_seq_lengths"])
def test_lists_lengths_and_positions_broadcast(operation):
    arrays, shared = operation.arrays(filler=0), {}
    for name, x in arrays.items():
        if name.endswith("indices"):
            shared[name] = x[:1, :, :1]
        elif name.endswith(("lengths", "positions")):
            shared[name] = x[0] if len(shared) % 2 else x[:1]
    whole = {name: np.broadcast_to(x, arrays[name].shape) for name, x in shared.items()}
    want = jax.jit(operation.step(implementation="reference"))(arrays | whole)
    mesh = make_mesh(AxisType.Explicit)
    arrays = placed(arrays, mesh) | shared
    with jax.set_mesh(mesh):
        assert_alike(jax.jit(operation.step())(arrays), want)
        assert "custom_call @jax_sparse_attn" in cuda_text(operation.step(**ON_HOPPER), arrays)
