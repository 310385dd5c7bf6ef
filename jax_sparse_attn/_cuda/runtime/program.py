"""Describe a list of launches for the handler. csrc/program.h gives the encoding."""

import enum
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._kernels.params import parameter_kinds
from .installed import FFI_TARGET, Kernel
from .target import Unsupported
from .workspace import ceil_div

MAX_LAUNCHES = 1 << 18  # a tiny workspace could ask for billions, and lowering would never end


class _Word(enum.IntEnum):
    FILL = 0
    LAUNCH = 1
    VALUE = 2
    POINTER = 3
    TENSOR_MAP = 4


_OPTIONAL = ("scale_factor", "index_scale_factor", "row_factors")  # null unless given
_VALUE_FORMATS = {"int": "<i4x", "long": "<q", "float": "<f4x"}


class Place(NamedTuple):
    """A byte in one of a call's buffers, which are numbered by operands and then results."""

    buffer: int
    offset: int = 0

    def plus(self, offset: int) -> "Place":
        return Place(self.buffer, self.offset + offset)


class TensorMap(NamedTuple):
    """A TMA descriptor for 16-bit elements. Axes run from the contiguous one outward."""

    base: Place
    dims: Sequence[int]
    box: Sequence[int]
    strides: Sequence[int]  # in bytes, without the contiguous axis


def _encode(kind: str, value: Any) -> Sequence[int]:
    if kind == "tensor_map":
        base, dims, box, strides = value
        return (_Word.TENSOR_MAP, *base, len(dims), *dims, *box, *strides)
    if value is None:  # a null pointer
        return (_Word.VALUE, 0)
    if kind in _VALUE_FORMATS:
        return (_Word.VALUE, *struct.unpack("<q", struct.pack(_VALUE_FORMATS[kind], value)))
    return (_Word.POINTER, *value)


class Program:
    """Commands that one custom call runs in order."""

    def __init__(
        self, operands: Mapping[str, jax.Array], results: Mapping[str, jax.ShapeDtypeStruct]
    ) -> None:
        self._operands, self._results = operands, dict(results)
        self.places = {name: Place(index) for index, name in enumerate([*operands, *results])}
        self._kernels: dict[str, int] = {}
        self._words: list[int] = []
        self._launches = 0

    def add_result(self, name: str, shape: jax.ShapeDtypeStruct) -> Place:
        self._results[name] = shape
        return self.places.setdefault(name, Place(len(self.places)))

    def zero(self, place: Place, size: int) -> None:
        self._words += (_Word.FILL, *place, size, 0)

    def launch(self, kernel: Kernel, ctas: int, values: dict[str, Any]) -> None:
        """Launch with the `values` that the kernel's signature names.

        The handler cuts a persistent kernel's `ctas` to what the device runs at once.
        """
        self._launches += 1
        if self._launches > MAX_LAUNCHES:
            raise Unsupported(
                f"this call would take more than {MAX_LAUNCHES} launches; "
                "raise max_workspace_bytes, or split the queries"
            )
        index = self._kernels.setdefault(kernel.handle, len(self._kernels))
        self._words += (_Word.LAUNCH, index, ctas)
        for name, kind in parameter_kinds(kernel.variant.signature).items():
            self._words += _encode(kind, values.get(name) if name in _OPTIONAL else values[name])

    def launch_threads(self, kernel: Kernel, threads: int, values: dict[str, Any]) -> None:
        self.launch(kernel, ceil_div(threads, kernel.manifest["threads"]), values)

    def call(self) -> dict[str, jax.Array]:
        """Run the program. Results, and so workspace, start with arbitrary contents."""
        call = jax.ffi.ffi_call(FFI_TARGET, list(self._results.values()))
        words = np.array(self._words, np.int64)
        results = call(*self._operands.values(), kernels=" ".join(self._kernels), program=words)
        return dict(zip(self._results, results, strict=True))
