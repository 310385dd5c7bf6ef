"""Train the model to recall facts that lie far outside the local block.

Every block but the last hides one fact, a token that pairs a name with a value, among filler. The
last block asks for names. A list has room for the query's own block and one more, so the model can
answer only if the indexer finds the fact's block. With DeepSeek's layers, a list has room for a
few of the tokens, and the indexer must find the fact itself.
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from deepseek import LatentAttention
from generate import generate
from model import Model, Sizes
from msa import BlockAttention

NAMES, VALUES, FILLERS = 8, 4, 4  # the vocabulary: values, filler, questions, and then facts
QUESTIONS = VALUES + FILLERS
FACTS = QUESTIONS + NAMES
VOCABULARY = FACTS + NAMES * VALUES
LAYERS = {"msa": BlockAttention, "deepseek": LatentAttention}


class Batch(NamedTuple):
    tokens: Any  # [B, T]
    answers: Any  # [B, block_size], for the last block
    places: Any  # of each answer's fact


class Progress(NamedTuple):
    loss: float
    index_loss: float
    accuracy: float
    recall: float  # how often the last layer's indexer chose the fact


def make_batch(rng: np.random.Generator, batch: int, blocks: int, block_size: int) -> Batch:
    tokens = rng.integers(VALUES, QUESTIONS, (batch, blocks, block_size))
    names = rng.random((batch, NAMES)).argsort()[:, : blocks - 1]
    values, row = rng.integers(0, VALUES, names.shape), np.arange(batch)[:, None]
    places = rng.integers(0, block_size, names.shape)
    tokens[row, np.arange(blocks - 1), places] = FACTS + names * VALUES + values
    asked = rng.integers(0, blocks - 1, (batch, block_size))
    tokens[:, -1] = QUESTIONS + names[row, asked]
    return Batch(
        tokens.reshape(batch, -1), values[row, asked], asked * block_size + places[row, asked]
    )


@nnx.jit(static_argnames="dense")
def train_step(model: Model, optimizer: nnx.Optimizer, batch: Batch, dense: bool) -> Any:
    def objective(model: Model) -> Any:
        logits, reports = model(batch.tokens, dense=dense)
        asking = np.s_[:, -model.sizes.block_size :]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits[asking], batch.answers).mean()
        index_loss = jnp.stack([report.index_loss for report in reports]).sum()  # type: ignore[misc]
        wanted = batch.places[..., None, None] // reports[-1].entry_tokens
        found = (reports[-1].lists[asking] == wanted).any((-2, -1))
        right = logits[asking].argmax(-1) == batch.answers
        return loss + index_loss, (loss, index_loss, right.mean(), found.mean())

    gradients, figures = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, gradients)
    return figures


def train(model: Model, steps: int, batch: int, blocks: int) -> Iterator[Progress]:
    """Attention is dense for the first two thirds, while the indexer learns to imitate it."""
    rng = np.random.default_rng(0)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps, 1e-3)
    optimizer = nnx.Optimizer(model, optax.adam(rate, b2=0.95), wrt=nnx.Param)
    for step in range(steps):
        data = make_batch(rng, batch, blocks, model.sizes.block_size)
        yield Progress(*map(float, train_step(model, optimizer, data, dense=3 * step < 2 * steps)))


def setting(layer: str, tiny: bool, **sizes: Any) -> tuple[Model, dict[str, int]]:
    """A fresh model, and the arguments for `train`."""
    small: dict[str, Any] = dict(head_dim=32, block_size=8, top_tokens=6, latent_dim=32, dtype="f4")
    sizes = {"layers": 1} | (small if tiny else {}) | sizes
    model = Model(LAYERS[layer], Sizes(VOCABULARY, **sizes), nnx.Rngs(0))
    return model, dict(steps=300 if tiny else 900, batch=32 if tiny else 64, blocks=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="small enough for a CPU, and the default there"
    )
    parser.add_argument("--layer", choices=LAYERS, default="msa")
    parser.add_argument("--implementation", choices=("cuda", "reference"))
    arguments = parser.parse_args()
    tiny = arguments.tiny or jax.default_backend() == "cpu"
    if tiny and arguments.implementation == "cuda":
        parser.error("the tiny model has sizes that only the reference serves")
    implementation = "reference" if tiny else arguments.implementation
    model, plan = setting(arguments.layer, tiny, implementation=implementation)
    for step, now in enumerate(tqdm(train(model, **plan), total=plan["steps"], disable=None), 1):
        if step == 1 or step % 50 == 0:
            figures = (f"{name} {value:.3f}" for name, value in now._asdict().items())
            tqdm.write(f"step {step:3}: " + ", ".join(figures))
    data = make_batch(np.random.default_rng(1), 8, plan["blocks"], model.sizes.block_size)
    logits = dict(generate(model, data.tokens.tolist(), steps=1))
    answers = np.argmax([logits[i] for i in sorted(logits)], -1)
    print(f"from a paged cache it answers {answers}; right is {data.answers[:, -1]}")


if __name__ == "__main__":
    main()
