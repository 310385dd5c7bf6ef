"""What a kernel family and a variant are. catalog.py says which variants exist."""

import dataclasses
import re
from typing import NamedTuple

from .params import parameter_kinds


class Tiling(NamedTuple):
    """How a kernel family groups query rows. A row is one token's one query head."""

    consumers: int  # per tile; each consumer takes or skips a block on its own
    rows: int  # per consumer, and per gathered tile of strays

    @property
    def mask_words(self) -> int:
        """Words in one consumer's token mask. At G = 1 a consumer has as many tokens as rows."""
        return self.rows // 32

    @property
    def step_words(self) -> int:
        """Words in a step: the block, its extent, and each consumer's mask."""
        return 2 + self.consumers * self.mask_words


@dataclasses.dataclass(frozen=True)
class Family:
    """A set of attention kernels written for one kind of tensor core."""

    name: str  # also the suffix of its source files
    tiling: Tiling
    archs: tuple[str, ...]  # compiler targets
    has_tma: bool = True


SM100 = Family("sm100", Tiling(consumers=2, rows=128), ("sm_100f",))
SM90 = Family("sm90", Tiling(consumers=3, rows=64), ("sm_90a",))
PORTABLE = Family(
    "portable",
    Tiling(consumers=1, rows=64),
    ("sm_80", "sm_90a", "sm_100f", "sm_120"),
    has_tma=False,
)
FAMILIES = (SM100, SM90, PORTABLE)  # a GPU gets the first that runs on it


@dataclasses.dataclass(frozen=True)
class Variant:
    """One cubin. Features that are None are run-time values, or do not concern the kernel."""

    kernel: str
    signature: type
    module: str  # its source, such as "prefill.attend_tiles_sm90"
    arch: str
    family: Family | None = None  # None if it serves every family
    dtype: str | None = None
    head_dim: int | None = None
    block_size: int | None = None
    index_dim: int | None = None
    cache: str | None = None  # the quantized format that it reads

    @property
    def parameters(self) -> dict[str, str]:
        """The kinds of what the cubin takes, by name and in order."""
        kinds, has_tma = parameter_kinds(self.signature), not self.family or self.family.has_tma
        return {name: kind for name, kind in kinds.items() if has_tma or kind != "tensor_map"}

    @property
    def source_family(self) -> Family | None:
        """The family that its source was written for; None if all share that."""
        return self.family if self.family and self.module.endswith(self.family.name) else None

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


def capability(arch: str) -> int:
    """90 for "sm_90" or "sm_90a"."""
    return int(re.sub(r"\D", "", arch))


def runs_on(arch: str, gpu: str) -> bool:
    """A cubin runs on later GPUs of its major version, unless its target ends in "a"."""
    built, present = capability(arch), capability(gpu)
    if arch.endswith("a"):
        return present == built
    return present // 10 == built // 10 and present >= built
