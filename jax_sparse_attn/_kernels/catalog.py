"""Every kernel variant that the wheel holds. It drives the build, dispatch and the GPU tests."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from .signatures import backward, forward, without_tma
from .signatures.forward import Tiling

HEAD_DIMS = (64, 128)
BLOCK_SIZES = (64, 128)
ATTENTION_DTYPES = ("bfloat16", "float16")
COMBINE_DTYPES = (*ATTENTION_DTYPES, "float32")


@dataclasses.dataclass(frozen=True)
class Family:
    """A set of attention kernels written for one kind of tensor core."""

    name: str  # also the folder that holds its source
    tiling: Tiling
    archs: tuple[str, ...]  # compiler targets
    has_tma: bool = True


SM100 = Family("sm100", Tiling(crews=2, rows=128), ("sm_100f",))
SM90 = Family("sm90", Tiling(crews=3, rows=64), ("sm_90a",))
PORTABLE = Family(
    "portable", Tiling(crews=1, rows=64), ("sm_80", "sm_90a", "sm_100f", "sm_120"), has_tma=False
)
FAMILIES = (SM100, SM90, PORTABLE)  # a GPU gets the first that runs on it


@dataclasses.dataclass(frozen=True)
class Variant:
    """One cubin. Features that are None are run-time values, or do not concern the kernel."""

    kernel: str  # its module's name
    signature: type
    folder: str  # where that module is
    arch: str
    family: Family | None = None  # None if it serves every family
    dtype: str | None = None
    head_dim: int | None = None
    block_size: int | None = None

    @property
    def name(self) -> str:
        """Such as `sm_90a/attend_tiles.sm90.bfloat16.h128.b128`; also the cubin's path."""
        parts = (
            self.kernel,
            self.family and self.family.name,
            self.dtype,
            self.head_dim and f"h{self.head_dim}",
            self.block_size and f"b{self.block_size}",
        )
        return f"{self.arch}/{'.'.join(part for part in parts if part)}"


def _attention_variants(family: Family, arch: str) -> Iterator[Variant]:
    kernels: dict[str, type] = {
        "attend_tiles": forward.AttendTiles,
        "attend_strays": forward.AttendStrays,
    }
    if family != SM100:  # which borrows what it lacks from the portable family
        kernels["attend_backward"] = backward.AttendBackward
    for (kernel, signature), dtype, head_dim, size in itertools.product(
        kernels.items(), ATTENTION_DTYPES, HEAD_DIMS, BLOCK_SIZES
    ):
        signature = signature if family.has_tma else without_tma(signature)
        yield Variant(kernel, signature, family.name, arch, family, dtype, head_dim, size)


def _shared_variants(arch: str) -> Iterator[Variant]:
    untyped = {
        "plan_buckets": forward.PlanBuckets,
        "plan_rounds": forward.PlanRounds,
        "count_pairs": backward.CountPairs,
        "plan_items": backward.PlanItems,
        "place_pairs": backward.PlacePairs,
        "order_pairs": backward.OrderPairs,
    }
    typed = {
        "combine": (forward.Combine, COMBINE_DTYPES),
        "prepare_rows": (backward.PrepareRows, ATTENTION_DTYPES),
        "round_gradients": (backward.RoundGradients, ATTENTION_DTYPES),
    }
    for kernel, signature in untyped.items():
        yield Variant(kernel, signature, "common", arch)
    for kernel, (signature, dtypes) in typed.items():
        yield from (Variant(kernel, signature, "common", arch, dtype=dtype) for dtype in dtypes)


def _variants() -> Iterator[Variant]:
    for family in FAMILIES:
        for arch in family.archs:
            yield Variant("plan_tiles", forward.PlanTiles, "common", arch, family)
            yield Variant("plan_slabs", forward.PlanSlabs, "common", arch, family)
            yield from _attention_variants(family, arch)
    for arch in ARCHS:
        yield from _shared_variants(arch)


ARCHS = tuple(sorted({arch for family in FAMILIES for arch in family.archs}))
CATALOG = tuple(_variants())


def capability(arch: str) -> int:
    """90 for "sm_90" or "sm_90a"."""
    return int(re.sub(r"\D", "", arch))


def runs_on(arch: str, gpu: str) -> bool:
    """A cubin runs on later GPUs of its major version, unless its target ends in "a"."""
    built, present = capability(arch), capability(gpu)
    if arch.endswith("a"):
        return present == built
    return present // 10 == built // 10 and present >= built


def matching(pattern: str) -> list[Variant]:
    """The variants that a filter selects.

    A filter is a regular expression to search for in names, "none", or "for:" and a GPU such as
    "sm_90", which selects all that runs there. Only a regular expression must select something.
    """
    if pattern == "none":
        return []
    if gpu := re.fullmatch(r"for:(sm_\d+)", pattern):
        return [variant for variant in CATALOG if runs_on(variant.arch, gpu[1])]
    try:
        variants = [variant for variant in CATALOG if re.search(pattern, variant.name)]
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if not variants:
        raise ValueError(f"no kernel's name matches {pattern!r}")
    return variants
