"""Each kernel's parameters, declared once for the build and for the launcher.

A *signature* is a named tuple of the kinds below, and of other such tuples. The launcher makes one
of buffer places and numbers, with None for a pointer that this launch does not use. The kernel
receives the same tuple holding device values.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, get_type_hints

Int = Annotated[Any, "int"]  # 32 bits
Long = Annotated[Any, "long"]  # 64 bits
Float = Annotated[Any, "float"]  # 32 bits
Address = Annotated[Any, "address"]  # a buffer that the kernel addresses in bytes, with 64 bits
Table = Annotated[Any, "table"]  # fewer than 2**31 int32 values, indexed like a list
TensorMap = Annotated[Any, "tensor_map"]  # a TMA descriptor; None in a kernel without TMA

PARAMETER_BYTES = {"int": 4, "long": 8, "float": 4, "address": 8, "table": 8, "tensor_map": 128}


@functools.cache
def _fields(signature: type) -> dict[str, Any]:
    """Each field's kind, or its own signature."""
    hints = get_type_hints(signature, include_extras=True)
    return {name: getattr(hint, "__metadata__", [hint])[0] for name, hint in hints.items()}


def flatten(params: tuple, prefix: str = "") -> dict[str, Any]:
    """The values by name, where `cache.key` is named "cache_key"."""
    values: dict[str, Any] = {}
    for (name, kind), value in zip(_fields(type(params)).items(), params, strict=True):
        nested = isinstance(kind, type)
        values |= flatten(value, f"{prefix}{name}_") if nested else {prefix + name: value}
    return values


def unflatten(signature: type, values: Mapping[str, Any], prefix: str = "") -> Any:
    return signature(
        *(
            unflatten(kind, values, f"{prefix}{name}_")
            if isinstance(kind, type)
            else values.get(prefix + name)
            for name, kind in _fields(signature).items()
        )
    )


@functools.cache
def parameter_kinds(signature: type, prefix: str = "") -> dict[str, str]:
    """Map the names that `flatten` gives to their keys in PARAMETER_BYTES, in order."""
    kinds: dict[str, str] = {}
    for name, kind in _fields(signature).items():
        nested = isinstance(kind, type)
        kinds |= parameter_kinds(kind, f"{prefix}{name}_") if nested else {prefix + name: kind}
    return kinds


def reciprocal(divisor: int) -> int:
    """A `Long` that gives exact quotients, where dividend and divisor are below 2**31."""
    return -(-(1 << 62) // divisor)
