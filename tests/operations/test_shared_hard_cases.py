"""The hard cases that every operation shares, on every implementation.

Results must be bit-equal. Gradients are summed in any order, so they need only be alike.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.backends import kernels_only
from support.cases import INT_MAX, INT_MIN
from support.comparisons import assert_alike
from support.operations import CACHES, KEYS, PAGE_SIZE, every_operation, sliced
from support.oracle import assert_bit_equal
from support.poison import poisoned_results

LENGTHS = ("query_seq_lengths", "key_value_seq_lengths", "top_k_lengths")


def assert_same(got, want):
    assert_bit_equal(got[0], want[0])
    assert_alike(got[1], want[1])


@every_operation()
def test_unused_memory_is_not_multiplied_by_zero(backend, operation):
    step, hostile = jax.jit(operation.step(backend)), operation.arrays()
    assert any(np.isnan(np.float32(x)).any() for x in jax.tree.leaves(hostile))
    clean = step(operation.arrays(filler=0))
    assert_same(step(hostile), clean)
    assert_same(step(operation.arrays(filler=np.inf)), clean)


@every_operation()
@pytest.mark.parametrize("fill", [0xFF, pytest.param(0x01, marks=pytest.mark.full)])
def test_dirty_memory(kernels, operation, fill):
    step, arrays = jax.jit(operation.step(kernels)), operation.arrays()
    clean = step(arrays)
    assert_alike(clean[0], operation(arrays, implementation="reference"))
    with poisoned_results(fill):
        assert_same(step(arrays), clean)


@every_operation(having=LENGTHS)
def test_stale_lengths_are_clamped(backend, operation):
    step, arrays = jax.jit(operation.step(backend)), operation.arrays(filler=0)
    queries = arrays.get("query", arrays.get("index_query")).shape[1]
    keys = PAGE_SIZE * arrays["page_table"].shape[1] if "page_table" in arrays else KEYS
    top_k = arrays["token_indices"].shape[-1] if "token_indices" in arrays else None
    for name, size in zip(LENGTHS, (queries, keys, top_k), strict=True):
        if name in arrays:
            clamped, *stale = (
                step(arrays | {name: np.resize(np.int32(pair), arrays[name].shape)})
                for pair in ([size, 0], [size + 1000, -3], [INT_MAX, INT_MIN])
            )
            for got in stale:
                assert_same(got, clamped)


@every_operation(having=["query_seq_lengths"])
def test_one_query_is_the_last_row_of_a_longer_call(backend, operation):
    """Only the second batch row has no padding among its queries."""
    run = functools.partial(operation, **backend.options())
    arrays = operation.arrays()
    got, want = run(sliced(arrays, "t", slice(-1, None))), run(arrays)
    assert_alike([x[1] for x in got], [x[1, -1:] for x in want])


@every_operation()
def test_replays_in_two_threads_while_the_lists_change(backend, operation):
    """The first call is already in a command buffer. All results are alive, so buffers differ."""
    capturing = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    capturing["xla_gpu_graph_min_graph_size"] = 1
    step, inputs = operation.step(backend), jax.device_put([operation.arrays(i) for i in (0, 1)])
    captured = jax.jit(step, compiler_options=capturing)
    plain = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
    first, want = captured(inputs[0]), [plain(arrays) for arrays in inputs]
    assert_same(first, want[0])
    repeats = 100 if backend.family and not backend.schedule else 3

    def repeat(thread):
        order = [(i + thread) % 2 for i in range(repeats)]
        for which, got in [(which, captured(inputs[which])) for which in order]:
            assert_same(got, want[which])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, range(2)))


@pytest.mark.large
@kernels_only
@every_operation()
def test_a_batch_of_70000(kernels, operation):
    """Mapped axes join the batch. Only the last example has the queries that `want` has."""
    run, arrays = functools.partial(operation, **kernels.options()), operation.arrays()
    plain = [name for name, x in arrays.items() if isinstance(x, np.ndarray)]
    names = [x for x in ("index_query", "index_weights", "query", "outputs") if x in arrays]
    name = min(names, key=lambda x: x not in plain)

    def after_zeros(leaf):
        return jnp.zeros((35_000, *leaf.shape), leaf.dtype).at[-1].set(leaf) if leaf.ndim else leaf

    @jax.jit
    def last(array):
        leaves, tree = jax.tree.flatten(array)
        call = jax.vmap(
            lambda *own: run(arrays | {name: tree.unflatten(own)}),
            [0 if leaf.ndim else None for leaf in leaves],
        )
        return [x[-1] for x in call(*map(after_zeros, leaves))]

    assert_alike(last(arrays[name]), run(arrays))


@pytest.mark.large
@every_operation(having=CACHES, but="dense packed loss")
def test_keys_past_4_gib(kernels, operation):
    """Unused pages go before a pool, and unused keys after each batch row of flat ones."""
    run, arrays = functools.partial(operation, **kernels.options()), operation.arrays()
    paged = "page_table" in arrays
    caches = {name: arrays[name] for name in CACHES if name in arrays}
    widest = max(jax.tree.leaves(caches), key=lambda x: x.nbytes)
    extra = 2**32 // widest.strides[0 if paged else 1]
    padding = [(extra, 0), (0, 0)] if paged else [(0, 0), (0, extra)]
    grow = jax.jit(lambda x: jnp.pad(x, [*padding, (0, 0), (0, 0)]) if x.ndim else x)
    large = arrays | jax.tree.map(grow, caches)
    if paged:
        table = arrays["page_table"]
        large["page_table"] = np.where((table >= 0) & (table < len(widest)), table + extra, -1)
    assert_alike(run(large), run(arrays))
