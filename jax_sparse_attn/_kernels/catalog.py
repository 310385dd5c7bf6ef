"""Every kernel variant that the wheel holds. It drives the build, dispatch and the GPU tests."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .signatures import backward, decode, forward, indexer, tokens, without_tma
from .signatures.forward import Tiling

DTYPES = ("bfloat16", "float16")
QUANTIZED = ("fp8", "nvfp4")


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


# The oldest driver for each target: its CUDA version and its release. Cubins from CUDA 12's ptxas
# run on any CUDA 12 driver that knows their target; the PTX manual's release history says which do.
OLDEST_DRIVERS = {
    "sm_80": (12000, 525),
    "sm_90a": (12000, 525),
    "sm_100f": (12090, 575),
    "sm_120": (12080, 570),
}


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
    index_dim: int | None = None
    cache: str | None = None  # the quantized format that it reads

    @property
    def name(self) -> str:
        """Such as `sm_90a/attend_tiles.sm90.bfloat16.h128.b128`; also the cubin's path."""
        parts = (
            self.kernel,
            self.family and self.family.name,
            self.dtype,
            self.head_dim and f"h{self.head_dim}",
            self.block_size and f"b{self.block_size}",
            self.index_dim and f"i{self.index_dim}",
            self.cache,
        )
        return f"{self.arch}/{'.'.join(part for part in parts if part)}"


def _features(**choices: Sequence[Any]) -> list[dict[str, Any]]:
    """Every combination, in both 16-bit types unless `dtype` says otherwise."""
    choices = {"dtype": DTYPES} | choices
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


_SIZES = (64, 128)
_NONE: list[dict[str, Any]] = [{}]
_BLOCKS = _features(head_dim=_SIZES, block_size=_SIZES)
_PREFILL = _BLOCKS + _features(head_dim=[128], block_size=_SIZES, cache=QUANTIZED)
_DECODE = _features(head_dim=_SIZES) + _features(head_dim=[128], cache=QUANTIZED)
_SELECT = _features(head_dim=_SIZES, cache=(None, "fp8"))
_LOSS = _features(head_dim=_SIZES, block_size=_SIZES, index_dim=_SIZES)
_TOKENS = _features(head_dim=(576, 512))
# kernel: its signature, its variants, and the families that have it in their folder. A family
# borrows what it lacks from the portable one.
_FAMILY_KERNELS: dict[str, tuple[type, list[dict[str, Any]], Sequence[Family]]] = {
    "attend_tiles": (forward.AttendTiles, _PREFILL, FAMILIES),
    "attend_strays": (forward.AttendStrays, _PREFILL, FAMILIES),
    "attend_backward": (backward.AttendBackward, _BLOCKS, (SM90, PORTABLE)),
    "attend_decode": (decode.AttendDecode, _DECODE, (PORTABLE,)),
    "score_blocks": (indexer.ScoreBlocks, _SELECT, (SM90, PORTABLE)),
    "index_loss": (indexer.IndexLoss, _LOSS, (SM90, PORTABLE)),
    "attend_tokens": (tokens.Tokens, _TOKENS, (SM100, SM90)),
    "token_slopes": (tokens.Tokens, _TOKENS, (SM90,)),
    "token_queries": (tokens.Tokens, _TOKENS, (SM90,)),
    "token_keys": (tokens.Tokens, _TOKENS, (SM90,)),
}
# These are in common/: some depend on a family's tiling, and the others serve all.
_TILED_KERNELS: dict[str, type] = {"plan_tiles": forward.PlanTiles, "plan_slabs": forward.PlanSlabs}
_SHARED_KERNELS: dict[str, tuple[type, list[dict[str, Any]]]] = {
    "plan_buckets": (forward.PlanBuckets, _NONE),
    "plan_rounds": (forward.PlanRounds, _NONE),
    "combine": (forward.Combine, _features(dtype=(*DTYPES, "float32"))),
    "merge_splits": (decode.MergeSplits, _features()),
    "count_pairs": (backward.CountPairs, _NONE),
    "plan_items": (backward.PlanItems, _NONE),
    "place_pairs": (backward.PlacePairs, _NONE),
    "order_pairs": (backward.OrderPairs, _NONE),
    "prepare_rows": (backward.PrepareRows, _features()),
    "round_gradients": (backward.RoundGradients, _features(dtype=(*DTYPES, "float32"))),
    "choose_blocks": (indexer.ChooseBlocks, _NONE),
}


def _variants() -> Iterator[Variant]:
    for kernel, (signature, variants, families) in _FAMILY_KERNELS.items():
        for family in families:
            own = signature if family.has_tma else without_tma(signature)
            for arch, features in itertools.product(family.archs, variants):
                yield Variant(kernel, own, family.name, arch, family, **features)
    for (kernel, signature), family in itertools.product(_TILED_KERNELS.items(), FAMILIES):
        yield from (Variant(kernel, signature, "common", arch, family) for arch in family.archs)
    for arch, (kernel, (signature, variants)) in itertools.product(ARCHS, _SHARED_KERNELS.items()):
        yield from (Variant(kernel, signature, "common", arch, **features) for features in variants)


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
