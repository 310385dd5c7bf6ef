"""Argument checks. Each error names the argument, what it was and what was expected."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

Implementation = Literal["cuda", "reference"]
INT32_MAX = 2**31 - 1


def _describe(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return "a traced value (close over it, or mark it static)"
    return repr(value)


def static_int(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a Python integer, got {_describe(value)}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return int(value)


def static_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")
    return bool(value)


def static_float(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        number = float(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python number, got {_describe(value)}") from None
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def one_of(name: str, value: Any, *choices: str | None) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return value


def implementation(value: Any) -> Implementation | None:
    return one_of("implementation", value, None, *get_args(Implementation))


def _array(name: str, value: Any, kind: type, kind_name: str) -> Any:
    """Host data stays NumPy, so that its type has not been narrowed yet."""
    if not isinstance(value, jax.Array):
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        try:
            value = jnp.asarray(value) if traced else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of {kind_name}: {error}") from None
    if not jnp.issubdtype(value.dtype, kind):
        raise TypeError(f"{name} must be an array of {kind_name}, got type {value.dtype}")
    return value


def floats(name: str, value: Any, narrow: Any = None) -> jax.Array:
    """Of at least 16 bits, or of the type `narrow`."""
    array = jnp.asarray(_array(name, value, jnp.floating, "floats"))
    if array.dtype.itemsize < 2 and array.dtype != narrow:
        also = f", or {jnp.dtype(narrow)}" if narrow else ""
        raise TypeError(
            f"{name} must hold floats of at least 16 bits{also}, got type {array.dtype}"
        )
    return array


def scalar(name: str, value: Any, dtype: Any = np.float32) -> jax.Array:
    """One real number, which may be traced."""
    array = _array(name, value, jnp.number, "real numbers")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be a real number, got type {array.dtype}")
    if array.size != 1:
        raise ValueError(f"{name} must be a scalar, got shape {list(array.shape)}")
    return jnp.asarray(array.astype(dtype)).reshape(())


def of_type(name: str, value: Any, *dtypes: Any) -> Any:
    expected = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
    array = _array(name, value, jnp.number, expected)
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must be an array of {expected}, got type {array.dtype}")
    return array


def queries(name: str, value: Any, heads: str = "N") -> jax.Array:
    array = floats(name, value)
    query_shape(name, array, heads)
    return array


def query_shape(name: str, array: Any, heads: str) -> None:
    if array.ndim not in (3, 4) or array.shape[-1] == 0:
        expected = f"[B, T, {heads}, H] or [T, {heads}, H] with H > 0"
        raise ValueError(f"{name} must have shape {expected}, got {list(array.shape)}")


def like(name: str, value: Any, other_name: str, other: jax.Array) -> jax.Array:
    if (array := floats(name, value)).dtype != other.dtype:
        raise TypeError(f"{name} must have {other_name}'s type {other.dtype}, got {array.dtype}")
    return array


def heads(name: str, key: Any, query: Any) -> None:
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"{name}'s {key.shape[-2]} heads must divide query's {query.shape[-2]} heads"
        )


def index_weights(value: Any, index_query: Any) -> jax.Array:
    """One for each index head, of which there must be some."""
    if index_query.shape[-2] == 0:
        raise ValueError(f"index_query must have a head, got shape {list(index_query.shape)}")
    array = floats("index_weights", value)
    shape("index_weights", array, "B T J", index_query.shape[:-1])
    return array


def integers(name: str, value: Any) -> Any:
    return _array(name, value, jnp.integer, "integers")


def int32s(name: str, value: Any) -> jax.Array:
    """Narrow integers of any type. Those that do not fit saturate; they never wrap into range."""
    array = integers(name, value)
    limits = jnp.iinfo(array.dtype)
    if limits.max > INT32_MAX:
        low, high = (array.dtype.type(end) for end in (max(limits.min, -INT32_MAX), INT32_MAX))
        array = array.clip(low, high)
    return jnp.asarray(array.astype(np.int32))


def _matches(found: Sequence[int], expected: Sequence[int | None]) -> bool:
    sizes = zip(found, expected, strict=False)
    return len(found) == len(expected) and all(want in (None, got) for got, want in sizes)


def shape(name: str, array: Any, axes: str, expected: Sequence[int | None]) -> None:
    """`axes` names the dimensions, such as "B T N H". None matches any size."""
    if not _matches(array.shape, expected):
        names = axes.split()[-len(expected) :] if expected else []
        parts = [
            n if size is None else f"{n}={size}" for n, size in zip(names, expected, strict=True)
        ]
        raise ValueError(f"{name} must have shape [{', '.join(parts)}], got {list(array.shape)}")


def lists(name: str, value: Any, expected: Sequence[int]) -> jax.Array:
    """int32 [B, T, K, top_k], given the sizes before top_k. B or K may be 1, which broadcasts."""
    array = int32s(name, value)
    sizes = zip(expected, array.shape, "BTK"[-len(expected) :], strict=False)
    shared = [1 if got == 1 and axis != "T" else size for size, got, axis in sizes]
    if array.ndim != len(expected) + 1 or not _matches(array.shape[:-1], shared):
        shape(name, array, "B T K top_k", (*expected, None))
    return array


def by_batch_row(name: str, value: Any, axes: str, batch: Sequence[int], *sizes: int) -> jax.Array:
    """int32 with a batch axis. It may be 1 or left out, and is then 1, which broadcasts."""
    array = int32s(name, value)
    if _matches(array.shape, sizes):
        return array[None]
    if not (batch and _matches(array.shape, (1, *sizes))):
        shape(name, array, axes, (*batch, *sizes))
    return array


def sinks(value: Any, heads: int) -> jax.Array:
    """Return at least float32 sinks."""
    array = floats("sinks", value)
    shape("sinks", array, "N", [heads])
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)
