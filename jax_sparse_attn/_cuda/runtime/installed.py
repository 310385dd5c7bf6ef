"""The cubins of this installation, registered with the handler on import.

A cubin reaches a GPU only when a program uses it, so importing needs no driver.
"""

import functools
import hashlib
import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..._kernels.catalog import CATALOG, OLDEST_DRIVERS
from ..._kernels.params import PARAMETER_BYTES
from ..._kernels.variant import Variant

FFI_TARGET = "jax_sparse_attn_launch"
# For `disabled_checks` of `jax.export.export`, which refuses custom calls that it does not know.
EXPORT_SAFETY_CHECKS = (jax.export.DisabledSafetyCheck.custom_call(FFI_TARGET),)


class Kernel(NamedTuple):
    """A variant that was built."""

    variant: Variant
    manifest: dict[str, Any]
    path: Path

    @property
    def handle(self) -> str:
        """Its name in programs. The hash keeps an exported program from running another build."""
        return f"{self.variant.name}@{self.manifest['sha256'][:12]}"


def register_cubin(native: Any, kernel: Kernel, cubin: bytes) -> None:
    keys = ("symbol", "threads", "shared_bytes", "ctas_per_sm")
    sizes = [PARAMETER_BYTES[kind] for kind in kernel.variant.parameters.values()]
    launch, driver = [kernel.manifest[key] for key in keys], OLDEST_DRIVERS[kernel.variant.arch]
    early = kernel.manifest["starts_early"]
    native.register_kernel(kernel.handle, cubin, *launch, sizes, *driver, early)


def register(native: Any, directory: Path) -> tuple[dict[Variant, Kernel], dict[Variant, str]]:
    """Register the sound cubins in `directory`. Return them, and what is wrong with the others."""
    kernels, problems = {}, {}
    try:
        manifests = json.loads((directory / "manifest.json").read_text())
    except (OSError, ValueError) as error:
        return {}, dict.fromkeys(CATALOG, f"has no readable manifest ({error}); reinstall it")
    for variant in CATALOG:
        if (manifest := manifests.get(variant.name)) is None:
            problems[variant] = (
                "was left out of this build; rebuild without JAX_SPARSE_ATTN_KERNELS"
            )
            continue
        kernel = Kernel(variant, manifest, directory / f"{variant.name}.cubin")
        cubin = kernel.path.read_bytes() if kernel.path.is_file() else b""
        if hashlib.sha256(cubin).hexdigest() != manifest["sha256"]:
            problems[variant] = f"is missing or damaged at {kernel.path}; reinstall the package"
            continue
        register_cubin(native, kernel, cubin)
        kernels[variant] = kernel
    return kernels, problems


def _load() -> tuple[dict[Variant, Kernel], dict[Variant, str]]:
    try:
        native = importlib.import_module("..._native", __package__)
    except ModuleNotFoundError:
        source = Path(__file__).parents[2]
        return {}, dict.fromkeys(CATALOG, f"is not built: {source} is a source tree; install it")
    handlers = {"initialize": native.initialize, "execute": native.execute}
    jax.ffi.register_ffi_target(FFI_TARGET, handlers, platform="CUDA")
    return register(native, Path(str(native.__file__)).with_name("_cubins"))


KERNELS, PROBLEMS = _load()


@functools.cache
def build_digest() -> str:
    """Changes with any source file or cubin."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    handles = [kernel.handle.encode() for kernel in KERNELS.values()]
    return hashlib.sha256(b"\0".join(sources + handles)).hexdigest()
