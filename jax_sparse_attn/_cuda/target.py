"""Find the kernels for a GPU and a call, or say what is missing."""

import re
from typing import Any, NamedTuple

import jax

from .._config import Config
from .._kernels.catalog import CATALOG, FAMILIES, Family
from . import installed


class Unsupported(Exception):
    """No kernel serves a call. The message says what is unsupported, and what is supported."""


class Target(NamedTuple):
    """A kernel family, compiled for one architecture."""

    family: Family
    arch: str

    def kernel(self, name: str, **features: Any) -> installed.Kernel:
        """The variant of a kernel with these features, which are fields of `Variant`."""
        variants = [
            variant
            for variant in CATALOG
            if (variant.kernel, variant.arch) == (name, self.arch)
            and variant.family in (None, self.family)
        ]
        for feature, wanted in features.items():
            offered = list(dict.fromkeys(getattr(variant, feature) for variant in variants))
            if wanted not in offered:
                choices = " or ".join(map(str, offered))
                raise Unsupported(f"the kernels take {feature} {choices}, got {wanted}")
            variants = [variant for variant in variants if getattr(variant, feature) == wanted]
        [variant] = variants
        if variant not in installed.KERNELS:
            raise Unsupported(f"kernel {variant.name} {installed.PROBLEMS[variant]}")
        return installed.KERNELS[variant]


def _capability(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def _runs_on(arch: str, capability: int) -> bool:
    """A cubin runs on later GPUs of its major version, unless its target ends in "a"."""
    built = _capability(arch)
    if arch.endswith("a"):
        return capability == built
    return capability // 10 == built // 10 and capability >= built


def local_arch() -> str | None:
    """The first local NVIDIA GPU, such as "sm_90"."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return f"sm_{device.compute_capability.replace('.', '')}"


def find_target(config: Config) -> Target:
    """The fastest family for the GPU that `config` names, or else for the local one."""
    gpu = config.arch or local_arch()
    if gpu is None:
        raise Unsupported("there is no GPU to choose kernels for; name one with Config(arch=...)")
    targets = [Target(family, arch) for family in FAMILIES for arch in family.archs]
    for target in targets:
        if _runs_on(target.arch, _capability(gpu)):
            return target
    offered = ", ".join(sorted({f"sm_{_capability(target.arch)}" for target in targets}))
    raise Unsupported(f"there are kernels for {offered}, but none for {gpu}")
