"""The model in examples/ learns, and serves the logits that it was trained to give."""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import generate
import train
from jax_sparse_attn._cuda.runtime.target import local_arch
from model import Model, Sizes
from support.backends import every_native

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:flax|optax")
every_layer = pytest.mark.parametrize("layer", train.LAYERS)
# With single tokens, the model may give one of the four answers by finding nothing.
LEAST_RECALL = {"msa": 0.75, "deepseek": 0.6}


@every_layer
@pytest.mark.usefixtures("optimized")
def test_the_indexer_learns_to_find_the_fact(layer):
    model, plan = train.setting(layer, tiny=True, implementation="reference")
    curve = list(train.train(model, **plan))
    before, after = (train.Progress(*np.mean(part, 0)) for part in (curve[:5], curve[-10:]))
    assert before.accuracy < 0.3
    assert before.recall < 0.4
    assert after.accuracy > 0.85
    assert after.recall > LEAST_RECALL[layer]


@pytest.mark.gpu
@pytest.mark.skipif(not local_arch(), reason="needs a GPU")
@every_layer
def test_the_kernels_follow_the_references_loss_curve(layer):
    curves = []
    for implementation, steps in (("cuda", None), ("reference", 60)):
        model, plan = train.setting(layer, tiny=False, implementation=implementation)
        curves.append(
            np.array(list(itertools.islice(train.train(model, **plan | {"batch": 32}), steps)))
        )
    ours, reference = (curve[:60, :2].reshape(-1, 10, 2).mean(1) for curve in curves)
    np.testing.assert_allclose(ours, reference, rtol=0.1, atol=0.02)
    assert curves[0][-10:, 2:].mean() > LEAST_RECALL[layer]


@every_native
@every_layer
def test_generation_reproduces_a_full_prefill(backend, monkeypatch, layer):
    monkeypatch.setenv("JAX_SPARSE_ATTN_PORTABLE", str(int(backend.name == "portable")))
    implementation, dtype = ("cuda", jnp.float16) if backend.family else ("reference", jnp.float32)
    sizes = Sizes(50, heads=4, kv_heads=2, dtype=dtype, implementation=implementation)
    model = Model(train.LAYERS[layer], sizes, nnx.Rngs(0))
    rng, logits = np.random.default_rng(0), collections.defaultdict(list)
    prompts = [rng.integers(0, 50, size).tolist() for size in (250, 3, 140, 1, 200)]
    generate.extend.clear_cache()
    for number, own in generate.generate(model, prompts, steps=6, sequences=3, budget=96):
        logits[number].append(own)
    assert generate.extend._cache_size() == 1
    whole = [prompt + np.argmax(logits[i], -1).tolist() for i, prompt in enumerate(prompts)]
    padded = jnp.array([tokens + [0] * (256 - len(tokens)) for tokens in whole])
    want = np.asarray(nnx.jit(lambda model: model(padded)[0])(model))
    tolerance = 100 * float(jnp.finfo(dtype).eps) + 5e-3 * bool(local_arch())
    for i, prompt in enumerate(prompts):
        np.testing.assert_allclose(logits[i], want[i, len(prompt) - 1 :][:6], atol=tolerance)
