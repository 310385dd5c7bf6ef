"""Check and time token-sparse attention, on random unsorted tokens."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
import suite
from jax_sparse_attn._diagnostics.accuracy import roundings, sampled_tokens
from suite import Job, implementation, normal

VALUE_DIM = 512


def attention(
    heads: int,
    top_k: int = 2048,
    head_dim: int = 576,
    backward: bool = False,
    shape: tuple[int, int, int] = (1, 4096, 32768),
) -> Job:
    batch, queries, keys = shape
    floats = normal(0, batch, queries, heads, head_dim), normal(1, batch, keys, 1, head_dim)
    rng, sample = np.random.default_rng(0), sampled_tokens(queries)
    drawn = [rng.choice(keys, top_k, replace=False) for _ in range(batch * queries)]
    lists = jnp.asarray(np.reshape(drawn, (batch, queries, 1, top_k)), jnp.int32)
    cotangent = normal(2, batch, queries, heads, VALUE_DIM)

    def run(floats: Any, lists: jax.Array, cotangent: jax.Array, **options: Any) -> Any:
        attend = partial(jsa.token_sparse_attention, token_indices=lists, **options)
        if not backward:
            return [attend(*floats)]
        output, pull_back = jax.vjp(attend, *floats)
        return [output, *pull_back(cotangent)]

    ours = partial(jax.jit(partial(run, **implementation())), floats, lists)
    got = ours(jnp.zeros_like(cotangent).at[:, sample].set(cotangent[:, sample]))
    exact = [x.astype(jnp.float32) for x in (floats[0][:, sample], floats[1], cotangent[:, sample])]
    want = jax.jit(partial(run, implementation="reference"))(exact[:2], lists[:, sample], exact[2])
    pairs = zip([x[:, sample] for x in got[:2]] + got[2:], want, strict=True)
    channels = head_dim + VALUE_DIM + backward * (3 * head_dim + 2 * VALUE_DIM)
    description = (
        f"{batch} x {queries:,} queries, {keys:,} keys, {heads} heads of size {head_dim}, "
        + f"top-{top_k}"
        + ", forward and backward" * backward
    )
    error = float(np.max([roundings(*pair, None) for pair in pairs]))
    return Job(
        description, {"ours": partial(ours, cotangent)}, error, 2 * lists.size * heads * channels
    )


CASES = {
    "heads128": partial(attention, 128),
    "heads64": partial(attention, 64),
    "backward128": partial(attention, 128, backward=True),
    "backward128-long": partial(attention, 128, backward=True, shape=(1, 4096, 131072)),
    "top512": partial(attention, 64, 512, 512),
    "top1024": partial(attention, 128, 1024, 512),
    "top128": partial(attention, 64, 128, 512),
    "decode64": partial(attention, 128, shape=(64, 1, 32768)),
    "tiny": partial(attention, 8, 16, backward=True, shape=(1, 4, 64)),
}

if __name__ == "__main__":
    suite.main(__doc__, CASES, ("heads128", "heads64", "backward128"))
