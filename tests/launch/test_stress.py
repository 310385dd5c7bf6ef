"""Many mixed launches from several threads: no hang, no drift and no growth in memory."""

import functools
import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jax_sparse_attn as jsa
from support.backends import NATIVE
from support.cases import make_case
from support.lowering import gradient_of
from support.token_oracle import make_token_case

THREADS, CALLS = 4, 10_000


@pytest.mark.full
@pytest.mark.parametrize(
    "kernels", [b.as_param() for b in NATIVE if b.name == "sm90"], indirect=True
)
def test_mixed_launches(kernels):
    options = kernels.options(deterministic_backward=True)
    attend = functools.partial(jsa.block_sparse_attention, **options)
    prefill, decode = (make_case(queries=n, group=16, keys=3000, filler=None) for n in (200, 1))
    tokens, index_key = make_token_case(top_k=300), prefill.key[:, :, :1]
    jobs = [
        (attend, prefill.arrays),
        (attend, decode.arrays),
        (functools.partial(attend, config=jsa.Config(portable=True)), prefill.arrays),
        (gradient_of(attend), prefill.arrays),
        (functools.partial(jsa.select_blocks, top_k=5, **options), (prefill.query, index_key)),
        (functools.partial(tokens.attend, **options), tokens.floats),
    ]
    calls = [functools.partial(jax.jit(f), *jax.device_put(arrays)) for f, arrays in jobs]
    first = [call() for call in calls]
    equal = jax.jit(
        lambda a, b: jax.tree.reduce(jax.lax.bitwise_and, jax.tree.map(jax.numpy.array_equal, a, b))
    )

    def work(thread, count):
        order = [(thread + i) % len(calls) for i in range(count)]
        return all(jax.device_get([equal(calls[i](), first[i]) for i in order]))

    def memory_after(count):
        with ThreadPoolExecutor(THREADS) as pool:
            for _ in range(count // (THREADS * 250)):
                assert all(pool.map(work, range(THREADS), [250] * THREADS, timeout=300))
        host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return host, jax.devices()[0].memory_stats()["bytes_in_use"]

    before, after = memory_after(1000), memory_after(CALLS)
    assert after[0] - before[0] < 32 << 20
    assert after[1] - before[1] < 1 << 20
