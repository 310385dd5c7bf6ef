"""Blackwell's two rules for tensor maps, on every map that lowering makes, through the handler.

A map lies inside its buffer, and bit 85 is clear unless 128 KiB of that buffer follow its base.
"""

import functools
import itertools
from unittest import mock

import jax
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.cache import Cache
from jax_sparse_attn._cuda.runtime.program import Program, _encode
from jax_sparse_attn._kernels.catalog import CATALOG, FP4, FP8
from jax_sparse_attn._kernels.variant import capability
from support import handler
from support.launches import bytes_after, check_tensor_maps, tensor_maps
from support.lowering import abstract_operands, cuda_text, gradient_of, on_gpu

PAGE_SIZES = (16, 32, 64, 128, 256)  # smaller ones need no maps
WINDOW = 128 << 10
WITH_MAPS = [v for v in CATALOG if "tensor_map" in v.parameters.values()]


def calls(variant):
    """Caches from one row up, and at 256 bytes a row, on both sides of the window's size."""
    paging = () if variant.kernel == "attend_backward" else PAGE_SIZES[:: 1 + bool(variant.cache)]
    flat = [(None, keys) for keys in (1, 63, 511, 512, 2**21)]
    dtype = "bfloat16" if variant.dtype in (FP8, FP4) else variant.dtype
    for page_size, keys in flat + list(itertools.product(paging, (256, 2**21))):
        sizes = dict(dtype=dtype, head_dim=variant.head_dim, keys=keys, top_k=1)
        query, key, _, lists = abstract_operands(kv_heads=1, queries=9 + keys % 300, **sizes)
        options = {"block_size": variant.block_size or 64}
        if page_size:
            key = key.update(shape=(keys // page_size, page_size, *key.shape[2:]))
            options["page_table"] = [[0] * 40]
        if variant.cache:
            key = jax.eval_shape(functools.partial(jsa.quantize, format=variant.cache), key)
        if dtype != variant.dtype:
            query = jax.eval_shape(functools.partial(jsa.quantize, format=variant.cache), query)
        served = functools.partial(on_gpu, arch=f"sm_{capability(variant.arch)}", **options)
        attend = served(jsa.block_sparse_attention)
        if variant.kernel == "score_blocks":
            yield served(jsa.select_blocks, top_k=2), query, key
        else:
            function = gradient_of(attend) if variant.kernel == "attend_backward" else attend
            yield function, query, key, key, lists
            if page_size == 16:
                yield functools.partial(on_a_view, attend), query, key, lists


def on_a_view(attend, query, pages, lists):
    pool = jax.tree.map(lambda x: jax.numpy.stack([x] * 3, 1) if x.ndim else x, pages)
    return attend(query, jsa.View(pool)[:, 0], jsa.View(pool)[:, 2], lists)


def lowered_maps(variants):
    """Check each map. Return the variants that had one, and each with the bytes of its buffer."""
    seen, maps, launch = set(), {}, Program._add_launch

    def record(program, kernel, ctas, values):
        check_tensor_maps(program, kernel, values)
        for found in tensor_maps(kernel, values):
            seen.add(kernel.variant)
            maps[found._replace(base=found.base._replace(buffer=0))] = bytes_after(
                program, found.base
            )
        launch(program, kernel, ctas, values)

    jax.clear_caches()
    with mock.patch.object(Program, "_add_launch", record):
        for variant in variants:
            for call in calls(variant) if variant not in seen else ():
                cuda_text(*call)
    return seen, maps


@pytest.fixture(scope="module")
def maps():
    seen, maps = lowered_maps(WITH_MAPS)
    assert seen == set(WITH_MAPS)
    assert {WINDOW - 256, WINDOW} <= set(maps.values())
    return maps


def cleared_bits(run, maps, major):
    launch = 1, 0, 1, 2, 0, 2, 0  # of one block, with two zeros before the map
    lines = [
        (0, "known", size, *launch, *map(int, _encode("tensor_map", x))) for x, size in maps.items()
    ]
    reports = "\n".join(run(*lines, MAJOR=major)).split("done")[:-1]
    assert len(reports) == len(maps)
    return [[line for line in report.splitlines() if "map bit" in line] for report in reports]


def test_the_window_is_closed_on_blackwell_for_small_buffers(maps, tmp_path):
    run = handler.build(tmp_path / "as it is")
    want = [["map bit 85 is clear"] * (size < WINDOW) for size in maps.values()]
    assert cleared_bits(run, maps, 10) == cleared_bits(run, maps, 12) == want
    assert not any(cleared_bits(run, maps, 9))
    planted = handler.build(tmp_path / "planted", ("program.cc", "128 << 10", "127 << 10"))
    assert cleared_bits(planted, maps, 10) != want


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x._replace(base=x.base.plus(-x.strides[0])), "starts before its buffer"),
        (lambda x: x._replace(dims=(*x.dims[:3], x.dims[3] + 1)), "does not end with its buffer"),
    ],
)
def test_a_map_that_leaves_its_buffer_is_found(monkeypatch, fault, message):
    make = Cache._map
    monkeypatch.setattr(Cache, "_map", lambda *arguments: fault(make(*arguments)))
    with pytest.raises(AssertionError, match=message):
        lowered_maps(WITH_MAPS[:1])
