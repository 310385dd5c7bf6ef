"""Compile one catalog variant to a cubin, without a GPU.

A kernel's module defines `Kernel(variant)`, with `threads`, `shared_bytes`, `ctas_per_sm`
(0 unless the grid is persistent) and a `run(parameters)` method that holds the device code.
It may set:

    resident       the CTAs of an SM, which limits the registers of a grid that is not persistent
    starts_early   its launch overlaps the one before, whose results it must not `ptx.load`
    waits_itself   for that one, with `cta.await_earlier_grid` in all threads; else it waits first
"""

import dataclasses
import hashlib
import importlib
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import cutlass
import nvidia
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map

from .hardware import cta, ptx
from .params import PARAMETER_BYTES, unflatten
from .variant import Variant, capability

_SCALARS = {"int": Int32, "long": Int64, "float": Float32, "address": Int64, "table": Int64}


class _GridConstant:
    """Passes a tensor map by value, so that TMA reads it where the launch put it."""

    def __init__(self, descriptor: tensor_map.TensorMap) -> None:
        self.descriptor = descriptor

    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self.descriptor.value]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "_GridConstant":
        return _GridConstant(dataclasses.replace(self.descriptor, value=values[0]))

    def __extract_mlir_attributes__(self) -> list[ir.DictAttr]:
        return [ir.DictAttr.get({"cuda.grid_constant": ir.UnitAttr.get()})]


def _host_value(kind: str, scalar: Any) -> Any:
    """Only the type matters: the launcher encodes the real tensor maps."""
    if kind != "tensor_map":
        return scalar
    return _GridConstant(
        tensor_map.create_tensor_map_tiled(scalar, cutlass.Float16, [64, 64], [8], [64, 64])
    )


def _device_value(kind: str, value: Any) -> Any:
    if kind == "tensor_map":
        value = value.descriptor.get_ptr().toint()
    ptx.keep(value)  # the DSL would drop an unused parameter from the signature
    return ptx.table(value) if kind == "table" else value


def _has(kernel: Any, flag: str) -> bool:
    return getattr(kernel, flag, False)


@cute.kernel
def _entry(kernel: Constexpr, variant: Constexpr, values: tuple) -> None:
    device_values = map(_device_value, variant.parameters.values(), values)
    named = dict(zip(variant.parameters, device_values, strict=True))
    if cutlass.const_expr(_has(kernel, "starts_early") and not _has(kernel, "waits_itself")):
        cta.await_earlier_grid(variant.arch)
    kernel.run(unflatten(variant.signature, named))


@cute.jit
def _stub(kernel: Constexpr, variant: Constexpr, scalars: tuple, ctas: Int32) -> None:
    """Traced to fix the kernel's signature and CTA size; never run.

    The grid must be a run-time value, or the compiler folds it and the CTA index into the kernel.
    """
    values = tuple(map(_host_value, variant.parameters.values(), scalars))
    _entry.set_name_prefix(variant.kernel)
    _entry(kernel, variant, values).launch(
        grid=(ctas, 1, 1),
        block=(kernel.threads, 1, 1),
        min_blocks_per_mp=getattr(kernel, "resident", max(kernel.ctas_per_sm, 1)),
    )


def _resources(cubin: Path) -> dict[str, int]:
    """Registers per thread, and bytes of stack, which is where spills go."""
    [tool] = [path for root in nvidia.__path__ for path in Path(root).glob("cu*/bin/cuobjdump")]
    report = subprocess.check_output([tool, "--dump-resource-usage", cubin], text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return {"registers": int(registers), "spill_bytes": int(stack)}


@dataclasses.dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    manifest: dict[str, Any]  # what the launcher and the kernel listing need


def compile_variant(variant: Variant) -> Compiled:
    module = importlib.import_module(f".{variant.module}", __package__)
    kernel, kinds = module.Kernel(variant), variant.parameters.values()
    scalars = tuple(_SCALARS.get(kind, Int64)(0) for kind in kinds)
    with tempfile.TemporaryDirectory() as dump:
        options = f"--gpu-arch {variant.arch} --keep-cubin --keep-ptx --dump-dir {dump}"
        warnings.filterwarnings("ignore", "Skip auto `preferred_smem_carveout`")  # needs a GPU
        compiled = cute.compile(_stub, kernel, variant, scalars, Int32(1), options=options)
        cubin, text = compiled.__cubin__, compiled.__ptx__
        Path(dump, "kernel").write_bytes(cubin)
        resources = _resources(Path(dump, "kernel"))
    [(symbol, parameters)] = re.findall(r"\.entry (\w+)\((.*?)\)", text, re.DOTALL)
    sizes = [
        int(bits) // 8 * int(count or 1)
        for bits, count in re.findall(r"\.[busf](\d+) [^\n\[]*(?:\[(\d+)\])?", parameters)
    ]
    if sizes != (declared := [PARAMETER_BYTES[kind] for kind in kinds]):
        raise RuntimeError(f"{variant.name} has parameters of {sizes} bytes, not {declared}")
    manifest = {
        "symbol": symbol,
        "sha256": hashlib.sha256(cubin).hexdigest(),
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        "ctas_per_sm": kernel.ctas_per_sm,
        "starts_early": _has(kernel, "starts_early") and capability(variant.arch) >= 90,
    }
    return Compiled(cubin, text, manifest | resources)
