"""Settings that most callers never touch."""

import dataclasses
import re

import jax.numpy as jnp
from jax.typing import DTypeLike

from . import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How the kernels run. It is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        partial_dtype: the type of partial results in the workspace: the query's (the default), or
            float32, which saves one rounding and doubles their memory traffic. Those of
            `deterministic_backward` are float32 for float16 queries.
        max_workspace_bytes: the most scratch memory that one call may take, at any length.
        deterministic_backward: make gradients repeat bit for bit, which takes longer.
        batch_invariant: make the bits of a row's forward results depend on that row alone.
        residual_name: name the results with `jax.ad_checkpoint.checkpoint_name`, so that a
            `jax.checkpoint` policy that saves this name does not run the forward kernels again.
        arch: the GPU to lower for, such as "sm_90". The default is the first local GPU.
        portable: use the portable kernels, even on a GPU that has tuned ones. Setting the
            environment variable JAX_SPARSE_ATTN_PORTABLE=1 does that for a whole process.
    """

    partial_dtype: DTypeLike | None = None
    max_workspace_bytes: int = 2 << 30
    deterministic_backward: bool = False
    batch_invariant: bool = False
    residual_name: str | None = None
    arch: str | None = None
    portable: bool = False

    def __post_init__(self) -> None:
        if self.partial_dtype is not None:
            expected = "partial_dtype must be None, bfloat16, float16 or float32"
            try:
                dtype = jnp.dtype(self.partial_dtype)
            except TypeError:
                raise TypeError(f"{expected}, got {self.partial_dtype!r}") from None
            if dtype.name not in ("bfloat16", "float16", "float32"):
                raise ValueError(f"{expected}, got {dtype.name}")
            object.__setattr__(self, "partial_dtype", dtype)
        limit = checks.static_int("max_workspace_bytes", self.max_workspace_bytes, minimum=1)
        object.__setattr__(self, "max_workspace_bytes", limit)
        for name in ("deterministic_backward", "batch_invariant", "portable"):
            object.__setattr__(self, name, checks.static_bool(name, getattr(self, name)))
        if not isinstance(self.residual_name, str | None):
            raise TypeError(f"residual_name must be a string or None, got {self.residual_name!r}")
        if self.arch is not None and not re.fullmatch(r"sm_\d{2,3}[af]?", str(self.arch)):
            raise ValueError(f"arch must be None or a name such as 'sm_90', got {self.arch!r}")


def config_or_default(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a Config or None, got {type(config).__name__}")
    return config or Config()
