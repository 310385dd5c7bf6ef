"""Find the kernels for a GPU and a call, or say what is missing."""

from typing import Any, NamedTuple

import jax

from .._config import Config
from .._kernels.catalog import CATALOG, FAMILIES, Family, capability, runs_on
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
        if runs_on(target.arch, gpu):
            return target
    offered = ", ".join(sorted({f"sm_{capability(target.arch)}" for target in targets}))
    raise Unsupported(f"there are kernels for {offered}, but none for {gpu}")
