"""Rows of scores that trouble a radix selection, and index arrays that give exactly those."""

import jax.numpy as jnp
import numpy as np


def _last_bits(rng, keys, span):
    return (np.float32(3).view(np.int32) + rng.integers(0, span, keys, np.int32)).view(np.float32)


def _mixed(rng, keys, values, shares):
    """Normal scores, of which these shares are replaced."""
    choice = rng.choice(len(values) + 1, keys, p=[*shares, 1 - sum(shares)])
    return np.choose(choice, [*np.float32(values), rng.standard_normal(keys, np.float32)])


# name: (a generator, the number of keys) -> float32 scores
HOSTILE = {
    "equal": lambda rng, keys: np.full(keys, -7, np.float32),
    "zeros": lambda rng, keys: _mixed(rng, keys, [0, -0.0], [0.49, 0.49]),
    "last-bit": lambda rng, keys: _last_bits(rng, keys, 2),
    "last-bits": lambda rng, keys: _last_bits(rng, keys, 1000),
    "rising": lambda rng, keys: np.arange(keys, dtype=np.float32) - 5000,
    "falling": lambda rng, keys: np.arange(keys, 0, -1, dtype=np.float32) * 1024,
    "periodic": lambda rng, keys: np.float32(np.arange(keys) % 64),
    "wide": lambda rng, keys: np.float32(
        rng.normal(size=keys) * 2.0 ** rng.integers(-60, 99, keys)
    ),
    "few-inf": lambda rng, keys: _mixed(rng, keys, [np.inf, -np.inf, np.nan], [0.01, 0.3, 0.3]),
    "many-inf": lambda rng, keys: _mixed(rng, keys, [np.inf, np.nan], [0.5, 0.1]),
    "mostly-nan": lambda rng, keys: _mixed(rng, keys, [-np.inf, np.nan], [0.005, 0.99]),
}


def arrays_that_score(scores, queries=1, heads=2, head_dim=64):
    """For scores [B, S]. Three channels hold a score's bits, and two heads its two signs."""
    key, left = np.zeros((*scores.shape, 1, head_dim), jnp.bfloat16), scores
    for channel in range(3):
        part = (left.view(np.int32) & -65536).view(np.float32)
        key[..., 0, channel] = part
        left = np.subtract(left, part, where=np.isfinite(left), out=np.zeros_like(left))
    signs = np.broadcast_to(np.resize(np.float32([1, -1]), heads), (len(scores), queries, heads))
    query = signs[..., None] * (np.arange(head_dim) < 3)
    return query.astype(jnp.bfloat16), key, signs * 2 / heads
