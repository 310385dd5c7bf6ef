"""Describe a list of launches for the handler. csrc/program.h gives the encoding."""

import enum
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._kernels.params import flatten
from .installed import FFI_TARGET, Kernel
from .target import Unsupported
from .workspace import ceil_div, scratch

MAX_LAUNCHES = 1 << 18  # a tiny workspace could ask for billions, and lowering would never end


class _Word(enum.IntEnum):
    FILL = 0
    LAUNCH = 1
    VALUE = 2
    POINTER = 3
    TENSOR_MAP = 4
    DRAIN = 5
    CLUSTER = 6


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
    if value is None and kind not in _VALUE_FORMATS:  # a null pointer or tensor map
        return (_Word.VALUE, 0)
    if kind == "tensor_map":
        base, dims, box, strides = value
        return (_Word.TENSOR_MAP, *base, len(dims), *dims, *box, *strides)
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
        self._overwritten: list[str] = []
        self._kernels: dict[str, int] = {}
        self._words: list[int] = []
        self._launches = 0

    def add_result(self, name: str, shape: jax.ShapeDtypeStruct) -> Place:
        self._results[name] = shape
        return self.places.setdefault(name, Place(len(self._operands) + len(self._results) - 1))

    def add_workspace(self, offsets: Mapping[str, int]) -> None:
        """Add a result that holds the tables of `workspace.lay_out`, and a place for each.

        A later call's tables take the same memory.
        """
        earlier = self._results.get("workspace", scratch(0)).size
        workspace = self.add_result("workspace", scratch(max(offsets["end"], earlier)))
        self.places |= {name: workspace.plus(offset) for name, offset in offsets.items()}

    def overwrite(self, operand: str) -> None:
        """Let the kernels write to it. XLA copies it first if anything else still needs it."""
        self._overwritten.append(operand)

    def zero(self, place: Place, size: int) -> None:
        self._words += (_Word.FILL, *place, size, 0)

    def drain(self) -> None:
        """The next kernel then does not start early, and the SMs can give its L1 more memory."""
        self._words.append(_Word.DRAIN)

    def launch(self, kernel: Kernel, ctas: int, params: tuple, cluster: int = 1) -> None:
        """The handler cuts a persistent kernel's `ctas` to what the device runs at once."""
        assert type(params) is kernel.variant.signature
        self._words += (_Word.CLUSTER, cluster) if cluster > 1 else ()
        self._add_launch(kernel, ctas, flatten(params))

    def _add_launch(self, kernel: Kernel, ctas: int, values: dict[str, Any]) -> None:
        self._launches += 1
        if self._launches > MAX_LAUNCHES:
            raise Unsupported(
                f"this call would take more than {MAX_LAUNCHES} launches; "
                "raise max_workspace_bytes, or split the queries"
            )
        index = self._kernels.setdefault(kernel.handle, len(self._kernels))
        self._words += (_Word.LAUNCH, index, ctas)
        for name, kind in kernel.variant.parameters.items():
            self._words += _encode(kind, values[name])

    def launch_threads(self, kernel: Kernel, threads: int, params: tuple) -> None:
        self.launch(kernel, ceil_div(threads, kernel.manifest["threads"]), params)

    def call(self) -> dict[str, jax.Array]:
        """Run the program. Results, and so workspace, start with arbitrary contents."""
        shapes, aliases = list(self._results.values()), {}
        for name in self._overwritten:
            aliases[self.places[name].buffer], operand = len(shapes), self._operands[name]
            shapes.append(jax.ShapeDtypeStruct(operand.shape, operand.dtype))
        call = jax.ffi.ffi_call(FFI_TARGET, shapes, input_output_aliases=aliases)
        words = np.array(self._words, np.int64)
        results = call(*self._operands.values(), kernels=" ".join(self._kernels), program=words)
        return dict(zip(self._results, results[: len(self._results)], strict=True))
