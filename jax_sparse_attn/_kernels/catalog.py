"""Every kernel variant that the wheel holds. It drives the build, dispatch and the GPU tests."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .backward import params as backward
from .choose import params as choose
from .combine import params as combine
from .decode import params as decode
from .gradients import params as gradients
from .indexer_loss import params as indexer_loss
from .prefill import params as prefill
from .select import params as select
from .select_tokens import params as select_tokens
from .splits import params as splits
from .token_loss import params as token_loss
from .token_sparse import params as token_sparse
from .variant import FAMILIES, PORTABLE, SM90, SM100, Family, Variant, runs_on

DTYPES = ("bfloat16", "float16")
FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"  # as a dtype: the queries have the cache's format
QUANTIZED = ("fp8", "nvfp4")  # each is a class in cache/formats.py


def _features(**choices: Sequence[Any]) -> list[dict[str, Any]]:
    """Every combination, in both 16-bit types unless `dtype` says otherwise."""
    choices = {"dtype": DTYPES} | choices
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


_SIZES = (64, 128)
_NONE: list[dict[str, Any]] = [{}]
_ANY_FLOAT = _features(dtype=(*DTYPES, "float32"))
_BLOCKS = _features(head_dim=_SIZES, block_size=_SIZES)
_PREFILL = _BLOCKS + _features(head_dim=[128], block_size=_SIZES, cache=QUANTIZED)
_DECODE = _features(head_dim=_SIZES) + _features(head_dim=[128], cache=QUANTIZED)
_SELECT = _features(head_dim=_SIZES, cache=(None, "fp8")) + _features(
    head_dim=[128], cache=["nvfp4"]
)
_LOSS = _features(head_dim=_SIZES, block_size=_SIZES, index_dim=_SIZES)
_TOKENS = _features(head_dim=(576, 512))
_SEPARATE_VALUES = _features(head_dim=(256, 128))
_ANY_FORMAT = {"cache": token_sparse.ANY_FORMAT}
# folder.kernel: its signature, its variants, and the families that have a file for it. A family
# borrows what it lacks from the portable one.
_FAMILY_KERNELS: dict[str, tuple[type, list[dict[str, Any]], Sequence[Family]]] = {
    "prefill.attend_tiles": (prefill.AttendTiles, _PREFILL, FAMILIES),
    "prefill.attend_strays": (prefill.AttendStrays, _PREFILL, FAMILIES),
    "backward.attend_backward": (backward.AttendBackward, _BLOCKS, FAMILIES),
    "decode.attend_decode": (decode.AttendDecode, _DECODE, (PORTABLE,)),
    "select.score_blocks": (select.ScoreBlocks, _SELECT, FAMILIES),
    "select.score_decode": (select.ScoreDecode, _SELECT, (PORTABLE,)),
    "indexer_loss.index_loss": (indexer_loss.IndexLoss, _LOSS, FAMILIES),
    "select_tokens.score_tokens": (select_tokens.ScoreTokens, _SELECT, FAMILIES),
    "token_loss.score_entries": (token_loss.Entries, _features(head_dim=_SIZES), (PORTABLE,)),
    "token_loss.entry_gradients": (token_loss.Entries, _features(head_dim=_SIZES), (PORTABLE,)),
    "token_sparse.token_teacher": (token_sparse.Tokens, _TOKENS, FAMILIES),
    "token_sparse.attend_tokens": (
        token_sparse.Tokens,
        _TOKENS + [x | _ANY_FORMAT for x in _TOKENS],
        FAMILIES,
    ),
    "token_sparse.token_slopes": (token_sparse.Tokens, _TOKENS, FAMILIES),
    "token_sparse.token_queries": (token_sparse.Tokens, _TOKENS, (SM100, SM90)),
    "token_sparse.token_keys": (token_sparse.Tokens, _TOKENS, FAMILIES),
}
# What the families add whose tensor cores take narrow operands.
_FP8_PREFILL = _features(dtype=[FP8], head_dim=[128], block_size=_SIZES, cache=["fp8"])
_FP8_SELECT = _features(dtype=[FP8], head_dim=_SIZES, cache=["fp8"])
_FP4_SELECT = _features(dtype=[FP4], head_dim=[128], cache=["nvfp4"])
_NARROW_VARIANTS = {
    family: dict.fromkeys(("attend_tiles", "attend_strays"), _FP8_PREFILL)
    | dict.fromkeys(("score_blocks", "score_tokens"), scoring)
    for family, scoring in ((SM100, _FP8_SELECT + _FP4_SELECT), (SM90, _FP8_SELECT))
}
# Where the portable family's variants differ. With separate values, a 16-bit variant is slower.
_PORTABLE_VARIANTS = {
    "attend_tokens": _TOKENS + [x | _ANY_FORMAT for x in _TOKENS + _SEPARATE_VALUES],
    "token_slopes": _TOKENS + _SEPARATE_VALUES,
    "token_keys": _TOKENS + _SEPARATE_VALUES,
}
# These have one file. The first two depend on a family's tiling, and the others serve all.
_TILED_KERNELS: dict[str, type] = {
    "prefill.plan_tiles": prefill.PlanTiles,
    "prefill.plan_slabs": prefill.PlanSlabs,
}
_SHARED_KERNELS: dict[str, tuple[type, list[dict[str, Any]]]] = {
    "prefill.plan_buckets": (prefill.PlanBuckets, _NONE),
    "prefill.plan_rounds": (prefill.PlanRounds, _NONE),
    "combine.combine": (combine.Combine, _ANY_FLOAT),
    "decode.merge_splits": (decode.MergeSplits, _features()),
    "gradients.count_pairs": (gradients.CountPairs, _NONE),
    "gradients.plan_items": (gradients.PlanItems, _NONE),
    "gradients.place_pairs": (gradients.PlacePairs, _NONE),
    "gradients.order_pairs": (gradients.OrderPairs, _NONE),
    "gradients.order_items": (gradients.Plan, _NONE),
    "gradients.add_spares": (gradients.AddSpares, _NONE),
    "gradients.prepare_rows": (gradients.PrepareRows, _features()),
    "gradients.round_gradients": (gradients.RoundGradients, _ANY_FLOAT),
    "select.choose_blocks": (select.ChooseBlocks, _NONE),
    "choose.choose_best": (choose.Choose, _NONE),
    "choose.choose_in_parts": (choose.Choose, _NONE),
    "splits.plan_splits": (splits.PlanSplits, _NONE),
    "token_sparse.merge_pieces": (token_sparse.MergePieces, _features()),
    "token_sparse.sort_lists": (token_sparse.SortLists, _NONE),
    "token_sparse.add_entries": (token_sparse.AddEntries, _NONE),
}
_WITHOUT_CLUSTERS = ("sm_80", "choose_in_parts")
# A B300 has twice the exponentials, but ptxas spaces them for its target. So the kernels that they
# bound are built for it too, and its others are the family's.
EXTRA_ARCHS = {"sm_103a": (SM100, ("attend_tiles", "attend_strays", "index_loss"))}
# The oldest driver for each target: its CUDA version and its release. Cubins from CUDA 12's ptxas
# run on any CUDA 12 driver that knows their target; the PTX manual's release history says which do.
OLDEST_DRIVERS = {
    "sm_80": (12000, 525),
    "sm_90a": (12000, 525),
    "sm_100f": (12090, 575),
    "sm_103a": (12090, 575),
    "sm_120": (12080, 570),
}


def _archs(family: Family, kernel: str) -> list[str]:
    extra = [
        arch for arch, (of, kernels) in EXTRA_ARCHS.items() if of == family and kernel in kernels
    ]
    return [*family.archs, *extra]


def _variants() -> Iterator[Variant]:
    def kernel(path: str) -> str:
        return path.partition(".")[2]

    for path, (signature, variants, families) in _FAMILY_KERNELS.items():
        for family in families:
            module = f"{path}_{family.name}"
            own = _PORTABLE_VARIANTS.get(kernel(path), variants) if family == PORTABLE else variants
            own = own + _NARROW_VARIANTS.get(family, {}).get(kernel(path), [])
            for arch, features in itertools.product(_archs(family, kernel(path)), own):
                yield Variant(kernel(path), signature, module, arch, family, **features)
    for (path, signature), family in itertools.product(_TILED_KERNELS.items(), FAMILIES):
        yield from (Variant(kernel(path), signature, path, arch, family) for arch in family.archs)
    for arch, (path, (signature, variants)) in itertools.product(ARCHS, _SHARED_KERNELS.items()):
        if (arch, kernel(path)) != _WITHOUT_CLUSTERS:
            yield from (Variant(kernel(path), signature, path, arch, **x) for x in variants)


ARCHS = tuple(sorted({arch for family in FAMILIES for arch in family.archs}))
CATALOG = tuple(_variants())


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
