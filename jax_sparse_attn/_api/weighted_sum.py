"""The weighted sum of a loss, with its value and its gradients from one pass."""

from collections.abc import Callable
from typing import Any

import jax

from .._base.config import Config
from .._primitives.axes import Arrays
from .._primitives.operation import named_for_checkpoints
from .._primitives.refusals import reverse_mode_only
from .._primitives.sharding import vary_alike


def weighted_sum(
    loss: Callable[[Arrays], jax.Array],
    trained: Arrays,
    fixed: Arrays,
    config: Config,
    function: str,
) -> jax.Array:
    """`loss(trained | fixed).sum()`, for a loss that is linear in `trained["weights"]`.

    A scalar's cotangent only scales the gradients, so the forward pass can compute them. That of
    the weights is the loss itself, and the loss's own forward kernels are not needed.
    """

    def total(trained: Arrays, fixed: Arrays) -> jax.Array:
        return loss(trained | fixed).sum()

    def forward(trained: Arrays, fixed: Arrays) -> tuple[jax.Array, Arrays]:
        gradients = named_for_checkpoints(jax.grad(total)(trained, fixed), config)
        return (gradients["weights"] * trained["weights"]).sum(), gradients

    def backward(gradients: Arrays, cotangent: jax.Array) -> tuple[Arrays, Any]:
        return {name: x * cotangent.astype(x.dtype) for name, x in gradients.items()}, None

    arrays, in_one_pass = vary_alike(trained | fixed), jax.custom_vjp(total)
    in_one_pass.defvjp(forward, backward)
    trained = reverse_mode_only({name: arrays[name] for name in trained}, function)
    return in_one_pass(trained, {name: arrays[name] for name in fixed})
