"""Each cubin for the local GPU runs once, so that a memory checker sees them all."""

import jax
import numpy as np
import pytest

from jax_sparse_attn._cuda.runtime.target import local_arch
from jax_sparse_attn._kernels.catalog import matching
from support.comparisons import assert_alike
from support.lowering import call_that_uses

GPU = local_arch()


def filled(rng, like):
    """Halves are exact in every format, and so are the scores that selection compares."""
    if like is None:
        return None
    if like.dtype == np.int32:
        return rng.integers(-1, 45, like.shape, np.int32)
    return (rng.integers(-3, 4, like.shape) / 2).astype(like.dtype)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("variant", matching(f"for:{GPU or 'sm_90'}"), ids=lambda v: v.name)
def test_every_variant_runs(variant):
    (function, shapes), rng = call_that_uses(variant), np.random.default_rng(0)
    operands, reference = [filled(rng, x) for x in shapes], call_that_uses(variant, "reference")[0]
    assert_alike(jax.jit(function)(*operands), jax.jit(reference)(*operands))
