"""The sizes of a token-sparse call, its limits, and what all of its kernels take."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..._base.checks import INT32_MAX
from ..._base.config import Config
from ..._kernels.token_sparse.params import (
    FEW_HEADS,
    HEADS,
    MAX_HEADS,
    VALUE_DIM,
    Channels,
    Pieces,
    Source,
    Tokens,
)
from ..._kernels.variant import PORTABLE
from ...reference.views import Views
from ..calls import LOG2_E, Arrays, check_limits, check_scale
from ..runtime.program import Place
from ..runtime.target import Target, Unsupported, find_target
from ..runtime.workspace import ceil_div
from .caches import ListedCache, stored


class Problem:
    def __init__(
        self,
        arrays: Arrays,
        *,
        value_dim: int,
        scale: float,
        page_sizes: tuple[int, int] = (1, 1),
        sequences: int = 1,
        views: Views = (),
    ) -> None:
        self.arrays, self.value_dim, self.scale = arrays, value_dim, scale
        self.batch, self.queries, heads, self.head_dim = arrays["query"].shape
        self.caches = [
            ListedCache(arrays, prefix, page_size, sequences, views)
            for prefix, page_size in zip(("", "extra_"), page_sizes, strict=True)
            if f"{prefix}key_value" in arrays
        ]
        self.dtype, self.kv_heads = arrays["query"].dtype.name, self.caches[0].kv_heads
        self.group, self.lists = heads // self.kv_heads, self.batch * self.queries * self.kv_heads
        self.padded_top_k = sum(cache.padded_top_k for cache in self.caches)
        self.is_empty = 0 in (arrays["query"].size, self.padded_top_k)
        names = ("key_value", "extra_key_value", "value")
        self.quantized = any(arrays[name].dtype.itemsize == 1 for name in names if name in arrays)
        self._check()

    def _check(self) -> None:
        self.channels = Channels.of(self.head_dim)
        latent = self.head_dim >= VALUE_DIM
        if self.value_dim != self.channels.value_dim or latent == ("value" in self.arrays):
            kind = "a separate value of size" if "value" in self.arrays else "value_dim"
            raise Unsupported(
                f"the kernels take value_dim {VALUE_DIM}, or a separate value as large as a key "
                f"of 128 or 256, got {kind} {self.value_dim} with head_dim {self.head_dim}"
            )
        check_scale(self.scale)
        check_limits(
            {
                "query heads for a key-value head": (self.group, MAX_HEADS),
                "entries in a list": (self.padded_top_k, 1 << 20),
                "query rows (B * T * N)": (self.lists * self.group, INT32_MAX // 2),
            }
        )

    def target(self, config: Config) -> Target:
        """Few heads would leave most rows of a wgmma or tcgen05 product empty."""
        target = find_target(config)
        few = self.group <= FEW_HEADS or "value" in self.arrays
        return target.portable() if few else target

    def group_heads(self, target: Target) -> int:
        return FEW_HEADS if target.family == PORTABLE else HEADS

    def head_groups(self, group_heads: int) -> int:
        return ceil_div(self.group, group_heads)

    def features(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "head_dim": self.head_dim}

    def spans(self, first_keys: list[Any]) -> jax.Array:
        """Given each cache's."""
        main, arrays = self.caches[0], self.arrays
        lengths = jnp.minimum(arrays.get("top_k_lengths", main.top_k), main.top_k)
        columns = first_keys[0], arrays.get("visible", main.row_keys), lengths, first_keys[-1]
        shape = (self.batch, self.queries)
        table = jnp.stack([jnp.broadcast_to(jnp.int32(x), shape) for x in columns], -1)
        return jnp.broadcast_to(table[:, :, None], (*shape, self.kv_heads, len(columns)))

    def operands(self) -> Arrays:
        """Those of a kernel that reads the caches and lists as they were given."""
        operands = {"spans": self.spans([cache.first_keys() for cache in self.caches])}
        for cache in self.caches:
            operands |= cache.operands()
        return operands

    def params(self, at: Mapping[str, Place], group_heads: int) -> Tokens:
        """For all lists, whole."""
        main, *extra = self.caches
        names = ("page_table", "key_value_first_row")
        return Tokens(
            query=at["query"],
            spans=at["spans"],
            cache=main.params(at),
            extra=extra[0].params(at) if extra else Source(),
            value=stored(self.arrays, "value", at),
            sinks=at.get("sinks"),
            first_slot=0,
            slots=self.lists,
            queries=self.queries * self.kv_heads,
            kv_heads=self.kv_heads,
            heads=self.group,
            head_groups=self.head_groups(group_heads),
            looks_up=any(prefix + name in at for prefix in ("", "extra_") for name in names),
            main_at=self.padded_top_k - main.padded_top_k,
            padded_top_k=self.padded_top_k,
            scale=self.scale,
            scale_log2=self.scale * LOG2_E,
            scale_factor=at.get("scale_factor"),
            pieces=Pieces(self.lists),
        )
