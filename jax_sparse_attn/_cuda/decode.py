"""Launch block-sparse attention for few queries: token by token, splitting lists if need be."""

from typing import Any

from .._kernels.cache.params import PIECE, Pages
from .._kernels.decode.params import (
    CLUSTER_ARCHS,
    CLUSTERS,
    MERGED_CHANNELS,
    PARTIAL_BYTES,
    WARPS,
    AttendDecode,
    MergeSplits,
)
from .._kernels.params import reciprocal
from .cache import Cache
from .calls import check_budget
from .problem import Problem
from .runtime.program import Program
from .runtime.target import Target, multiprocessors
from .runtime.workspace import ALIGNMENT, ceil_div, even_share, lay_out
from .splits import SplitPlan, Tiles, even_splits

RESIDENT = 2  # CTAs on an SM
TURN = PIECE * WARPS  # keys
WAVES = 4  # of long splits, so that the last of them ends soon after the others
MOST_MERGING = 1 << 17  # threads
FEW_SPLITS = 16  # of a short list; more would cost the merge what they save
CLUSTER_TURNS = 64  # longer lists are worth more CTAs


def _plan(problem: Problem, tokens: int, wave: int, split_bytes: int, budget: int) -> SplitPlan:
    """With too little workspace, no token is split."""
    plan = SplitPlan(tokens, problem.top_k * problem.block_size, TURN, wave, WAVES, fewest=1)
    tables = lay_out(**plan.table_bytes())["end"]
    fits = tables + plan.records * split_bytes + 2 * ALIGNMENT <= budget
    return plan if fits else plan._replace(most=1)


def _cluster(target: Target, turns: int, lists: int) -> int:
    """The splits of a short list, if they can merge in shared memory, which saves a launch; or 1.

    With more than one CTA for each SM, some clusters would wait for others to end.
    """
    if target.arch not in CLUSTER_ARCHS or turns > CLUSTER_TURNS:
        return 1
    most = min(turns, multiprocessors() // lists)
    return max((size for size in CLUSTERS if size <= most), default=1)


def add_decode(
    program: Program,
    target: Target,
    problem: Problem,
    cache: Cache,
    scale_log2: float,
    budget: int,
    features: dict[str, Any],
    routed_tokens: int = 0,
) -> None:
    """If the call is routed, for the `routed_tokens` or fewer that the operand "decodes" marks."""
    attend, at = target.kernel("attend_decode", **features | {"block_size": None}), program.places
    tokens, heads = problem.batch * problem.queries, problem.kv_heads * problem.group
    warp_tiles, places = ceil_div(problem.group, 16), routed_tokens or tokens
    ctas, split_bytes = problem.kv_heads * warp_tiles, heads * (PARTIAL_BYTES + 4)
    wave, tables, cluster = max(RESIDENT * multiprocessors() // ctas, 1), {}, 1
    is_ragged = problem.given is None and tokens < WAVES * wave and budget >= 1 << 20
    if is_planned := bool(routed_tokens) or is_ragged:
        plan = _plan(problem, places, wave, split_bytes, budget)
        slots, is_split, tables = plan.records, plan.records > places, plan.table_bytes()
    else:
        turns = ceil_div(problem.top_k * problem.block_size, TURN)
        affordable = (budget - 2 * ALIGNMENT) // (tokens * split_bytes)
        each = max(1, min(wave // tokens, max(FEW_SPLITS, turns // 8), turns, affordable))
        cluster = _cluster(target, turns, tokens * ctas)
        splits = even_splits(cluster if cluster > 1 else even_share(turns, each))
        slots, is_split = tokens * splits.each, splits.each > cluster
    if is_split:
        tables |= {
            "split_outputs": PARTIAL_BYTES * slots * heads,
            "split_lse": 4 * slots * heads,
        }
    if tables:
        check_budget(lay_out(**tables)["end"], budget)
        program.add_workspace(lay_out(**tables))
    if is_planned:
        splits = plan.launch(program, target, Tiles(tokens, 1, tokens), at, at.get("decodes"))

    cache_params, small_pages = cache.params(at), Pages()
    if cache.has_small_pages:
        cache_params, small_pages = cache_params._replace(pages=Pages()), cache_params.pages
    params = AttendDecode(
        cache=cache_params,
        small_pages=small_pages,
        splits=splits,
        cluster_shift=cluster.bit_length() - 1,
        query=at["query"],
        lists=problem.lists(at),
        key_start=at["key_start"],
        visible=at["visible"],
        sinks=at.get("sinks"),
        output=at["output"],
        lse=at["lse"],
        partials=at.get("split_outputs"),
        partial_lse=at.get("split_lse"),
        per_batch_row=reciprocal(problem.queries),
        per_split=reciprocal(ctas),
        per_head=reciprocal(warp_tiles),
        kv_heads=problem.kv_heads,
        group=problem.group,
        top_k=problem.top_k,
        block_shift=problem.block_shift,
        scale_log2=scale_log2,
        scale_factor=at.get("scale_factor"),
    )
    program.launch(attend, slots * ctas, params, cluster)
    if is_split:
        merge = MergeSplits(
            splits=splits,
            partials=params.partials,
            partial_lse=params.partial_lse,
            sinks=params.sinks,
            output=params.output,
            lse=params.lse,
            places=places,
            per_place=reciprocal(heads),
            per_batch_row=params.per_batch_row,
            heads=heads,
            part_shift=(problem.head_dim // MERGED_CHANNELS).bit_length() - 1,
        )
        kernel = target.kernel("merge_splits", dtype=features["dtype"])
        program.launch_threads(kernel, min(places * heads * problem.head_dim, MOST_MERGING), merge)
