"""The indexer's loss and its gradients against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_sparse_attn as jsa
from jax_sparse_attn._kernels.catalog import matching
from support import oracle
from support.cases import LAYOUTS, make_case
from support.comparisons import assert_alike, assert_close, assert_close_gradients
from support.loss_oracle import check_loss, index_arrays
from support.lowering import abstract_operands, on_gpu, partitioned_cuda_text


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(
            v,
            id=v.name[23:],
            marks=[pytest.mark.full] * (i.bit_count() % 2 == 1 or i in (3, 5, 10)),
        )
        for i, v in enumerate(matching("index_loss.sm90"))
    ],
)
def test_catalog(backend, variant):
    sizes = {"head_dim": variant.head_dim, "block_size": variant.block_size, "queries": 129}
    case = make_case(dtype=jnp.dtype(variant.dtype), keys=641, group=16, is_causal=True, **sizes)
    check_loss(backend, case, variant.index_dim)


@pytest.mark.parametrize(
    "layout", ["padded causal", "positions", "packed", "more queries than keys"]
)
def test_layouts(backend, layout):
    check_loss(backend, make_case(**LAYOUTS[layout]))


@pytest.mark.parametrize(("group", "temperature"), [(1, 0.5), (7, 3.0)])
def test_groups_temperatures_and_small_workspaces(backend, group, temperature):
    case = make_case(group=group, batch=2, head_dim=128)
    check_loss(backend, case, 128, temperature=temperature, config={"max_workspace_bytes": 60_000})


def test_a_residual_replaces_the_teachers_pass(backend):
    case = make_case(is_causal=True)
    check_loss(backend, case, residual=np.float32(oracle.attention(case)[1]))


@pytest.mark.parametrize("blocks", [64, 4])
def test_dense_warm_up(backend, monkeypatch, blocks):
    monkeypatch.setattr("jax_sparse_attn._api.indexer_loss.DENSE_RANGE", blocks)
    jax.clear_caches()
    check_loss(
        backend,
        make_case(indices=np.arange(15), block_size=64, **LAYOUTS["padded causal"]),
        dense=True,
    )


@pytest.mark.parametrize("zero", ["queries", "keys", "top_k"])
def test_zero_sizes(backend, zero):
    check_loss(backend, make_case(**{zero: 0}, filler=None))


def test_only_the_indexer_gets_gradients_under_vmap_and_checkpoint(options):
    case = make_case(filler=None)
    index_query, index_key = index_arrays(case)

    def total(*floats):
        return jsa.indexer_loss(*floats, case.indices, **options).sum()

    queries, gradient = np.stack([index_query, -index_query]), jax.jit(jax.grad(total, range(4)))
    mapped = jax.vmap(jax.grad(jax.checkpoint(total), range(4)), (None, None, 0, None))
    got = jax.jit(mapped)(case.query, case.key, queries, index_key)
    assert not any(x.any() for x in got[:2])
    for i, query in enumerate(queries):
        assert_close_gradients(
            [x[i] for x in got[2:]], gradient(case.query, case.key, query, index_key)[2:]
        )


def test_the_reference_has_second_derivatives():
    case = make_case(dtype=np.float32, filler=None)
    query, key = index_arrays(case)

    def total(query):
        return jsa.indexer_loss(
            *case.arrays[:2], query, key, case.indices, implementation="reference"
        ).sum()

    gradient, direction = jax.jit(jax.grad(total)), np.cos(query)
    up, down = (gradient(query + step * direction) for step in (1e-2, -1e-2))
    assert_close(jax.jvp(gradient, (query,), (direction,))[1], (up - down) / 2e-2, 2e-3)


def dense_step(tokens, **options):
    query, key, *_ = abstract_operands(queries=tokens, keys=tokens, group=2, head_dim=64)
    index = key, key.update(shape=(1, tokens, 1, 64))
    loss = on_gpu(jsa.indexer_loss, block_indices=None, is_causal=True, **options)
    return jax.value_and_grad(lambda *floats: loss(*floats).sum(), (2, 3)), (query, key, *index)


def test_dense_memory_grows_linearly():
    def scratch_bytes(tokens):
        step, operands = dense_step(tokens, implementation=None)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*operands).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**20) <= 4.1 * scratch_bytes(2**18)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("padded causal", {}),
        ("packed", {"config": {"deterministic_backward": True, "max_workspace_bytes": 200_000}}),
        ("causal", {"dense": True}),
        ("no queries", {}),
    ],
)
def test_a_weighted_sum(backend, monkeypatch, layout, options):
    monkeypatch.setattr("jax_sparse_attn._api.indexer_loss.DENSE_RANGE", 3)
    jax.clear_caches()
    sizes = LAYOUTS.get(layout, {"queries": 0, "filler": None})
    case = make_case(indices=np.arange(8) if "dense" in options else None, **sizes)
    check_loss(backend, case, weighted=True, **options)


def test_small_weights_survive_float16_until_the_loss_is_scaled(options):
    case = make_case(dtype=jnp.float16)

    def gradients(weight, factor):
        loss = functools.partial(jsa.indexer_loss, *case.arrays[:2], loss_weights=weight, **options)
        return jax.jit(jax.grad(lambda x: factor * loss(*x, case.indices)))(index_arrays(case))

    assert_close_gradients(gradients(2.0**-24, 2.0**24), gradients(1.0, 1.0), 2e-3)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_weighted_sum_passes_over_the_teacher_once(checkpointed):
    query, key, _, lists = abstract_operands(head_dim=64)
    shapes = key.update(shape=(1, 300, 2, 64)), key.update(shape=(1, 5000, 1, 64))
    loss = on_gpu(jsa.indexer_loss, config={"residual_name": "saved"})

    def passes(**weights):
        def total(index, query, key, lists):
            return loss(query, key, *index, lists, **weights).sum()

        policy = jax.checkpoint_policies.save_only_these_names("saved")
        step = jax.value_and_grad(jax.checkpoint(total, policy=policy) if checkpointed else total)
        return partitioned_cuda_text(step, shapes, query, key, lists).count("/index_loss.")

    assert (passes(), passes(loss_weights=0.5)) == (2, 1)


@pytest.mark.parametrize("how", ["vmap", "Auto", "Explicit", "shard_map"])
def test_a_weighted_sum_when_mapped_or_split(on_cpu, how):
    """Each device or example scales its own sum by another factor."""
    case, factors = make_case(batch=2, filler=None), np.float32([1, -3])
    (query, key), weights = index_arrays(case), np.linspace(0, 1, 50, dtype="f4")[:, None]

    def loss(query, key, teacher, teacher_key, lists, **options):
        return jsa.indexer_loss(teacher, teacher_key, query, key, lists, **options)

    def part(key, factor, query, *others):
        return factor * loss(query, key, *others, loss_weights=weights)

    def total(query, key):
        others = case.query, case.key, case.indices
        if how == "vmap":
            return jax.vmap(part, (None, 0, 0, 0, 0, 0))(key[0], factors, query, *others).sum()
        if how == "shard_map":
            split = jax.shard_map(part, mesh=mesh, in_specs=(P(), *[P("x")] * 5), out_specs=P("x"))
            return split(key, factors, query, *others).sum()
        place = jax.sharding.reshard if how == "Explicit" else jax.lax.with_sharding_constraint
        arrays = place((query, key.repeat(2, 0), *others), jax.NamedSharding(mesh, P("x")))
        return loss(*arrays, loss_weights=weights * factors[:, None, None])

    def plain(query, key):
        losses = loss(query, key.repeat(2, 0), case.query, case.key, case.indices)
        return (losses * weights * factors[:, None, None]).sum()

    kind = AxisType.Explicit if how == "Explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    want = jax.jit(jax.value_and_grad(plain, (0, 1)))(query, key[:1])
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(total, (0, 1)))(query, key[:1])
    assert_alike(got, want)


@pytest.mark.parametrize("block_size", [64, 128])
def test_deterministic_gradients_repeat(kernels, block_size):
    """Hundreds of pairs of both heads name the first blocks."""
    case = make_case(queries=700, keys=700, group=2, block_size=block_size, is_causal=True)
    runs = [check_loss(kernels, case, config={"deterministic_backward": True}) for _ in range(2)]
    oracle.assert_bit_equal(*runs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": 2, "residual": np.ones((1, 9, 4))}, "residual needs a temperature of 1"),
        ({"loss_weights": np.ones(9)}, r"loss_weights must broadcast to \[1, 9, 2\]"),
        ({"residual": np.ones((1, 9, 2))}, "residual must have shape"),
        ({"index_query": np.ones((1, 9, 4, 8))}, "index_query must have shape .*K=2"),
        ({"index_key": np.ones((1, 9, 2, 8))}, "index_key must have shape .*K=1"),
    ],
)
def test_bad_arguments(changes, message):
    heads = {"query": 4, "key": 2, "index_query": 2, "index_key": 1}
    good = {name: np.ones((1, 9, count, 8)) for name, count in heads.items()}
    with pytest.raises(ValueError, match=message):
        jsa.indexer_loss(**good | changes, block_indices=None)
