"""What `select_blocks` and `select_tokens` share."""

from typing import Any, TypedDict

from jax.typing import ArrayLike

from .._base import checks
from .._base.checks import Implementation
from .._base.config import Config
from .cache import Cache, check_cache
from .packing import Packing


class SelectionOptions(TypedDict, total=False):
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    query_positions: ArrayLike | None
    packing: Packing | None
    page_table: ArrayLike | None
    implementation: Implementation | None
    config: Config | None


def check_index_key(given: Any, query: Cache, paged: bool) -> Cache:
    key = check_cache("index_key", given, "index_query", query, paged)
    if key.shape[-2] != 1:
        raise ValueError(f"index_key must have one head, got shape {list(key.shape)}")
    return key


def check_counts(top_k: Any, **forced: Any) -> dict[str, int]:
    given = {"top_k": top_k} | forced
    counts = {name: checks.static_int(name, x, 0, checks.INT32_MAX) for name, x in given.items()}
    if sum(counts[name] for name in forced) > top_k:
        raise ValueError(
            f"{' + '.join(forced)} must be at most top_k, which is {top_k}, "
            f"got {' + '.join(map(str, forced.values()))}"
        )
    return counts
