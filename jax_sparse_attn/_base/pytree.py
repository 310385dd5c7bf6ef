"""Register the public dataclasses with JAX."""

import json
from typing import Any, TypeVar

import jax

T = TypeVar("T", bound=type)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def pytree(cls: T) -> T:
    """Make a dataclass a pytree that exported functions can take. Its static fields are JSON."""
    jax.tree_util.register_dataclass(cls)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_sparse_attn.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: _hashable(json.loads(text)),
    )
    return cls
