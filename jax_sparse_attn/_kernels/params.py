"""Each kernel's parameters, declared once for the build and for the launcher.

The host fills a signature with buffer references and numbers. The kernel receives the same named
tuple holding device values. docs/architecture.md explains the terms.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

Int = Annotated[Any, "int"]  # 32 bits
Long = Annotated[Any, "long"]  # 64 bits
Float = Annotated[Any, "float"]  # 32 bits
Address = Annotated[Any, "address"]  # a buffer that the kernel addresses in bytes, with 64 bits
Table = Annotated[Any, "table"]  # fewer than 2**31 int32 values, indexed like a list
TensorMap = Annotated[Any, "tensor_map"]  # a TMA descriptor

PARAMETER_BYTES = {"int": 4, "long": 8, "float": 4, "address": 8, "table": 8, "tensor_map": 128}


@functools.cache
def parameter_kinds(signature: type) -> dict[str, str]:
    """Map each parameter's name to its key in PARAMETER_BYTES, in order."""
    hints = get_type_hints(signature, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def reciprocal(divisor: int) -> int:
    """A `Long` that gives exact quotients, where dividend and divisor are below 2**31."""
    return -(-(1 << 62) // divisor)


def make_signature(name: str, kinds: Mapping[str, str]) -> Any:
    return NamedTuple(name, [(field, Annotated[Any, kind]) for field, kind in kinds.items()])


def without_tma(signature: type) -> type:
    """The same parameters, with a plain address in place of each tensor map."""
    kinds = {
        name.removesuffix("_map"): "address" if kind == "tensor_map" else kind
        for name, kind in parameter_kinds(signature).items()
    }
    return make_signature(signature.__name__, kinds)
