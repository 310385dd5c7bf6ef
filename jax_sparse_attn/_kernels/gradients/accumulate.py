"""Add accumulators to the float32 sums of gradients in global memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..hardware import ptx
from ..hardware.fragments import HALVES, first_vector, row_values
from .params import BUCKET_WORDS, Bucket, Plan
from .work_items import WorkItem


def key_rows(work_item: WorkItem, first_key: Int32) -> list[Int32]:
    """For `add_rows`: the key slots of the warp tile at the block's `first_key`."""
    keys = [first_key + (ptx.fresh("laneid") >> 2) + 8 * half for half in HALVES]
    return [ptx.select(key < work_item.keys, work_item.first_key_slot + key, -1) for key in keys]


@cute.jit
def add_rows(
    array: Int64,
    sums: cute.Tensor,
    rows: Sequence[Int32],
    head_dim: Constexpr,
    first_channel: Any,
    how: Constexpr,
) -> None:
    """Add each half to its row of float32 sums, unless that is negative.

    `how` is "vectors" or "scalars", as for `ptx.add`, or "store" to overwrite the row.
    """
    for half in range_constexpr(2):
        address = first_vector(array, rows[half], 4 * head_dim) + 8 * first_channel
        values = row_values(sums, half)
        if rows[half] >= 0:
            for i in range_constexpr(0, len(values), 4):
                if const_expr(how == "store"):
                    ptx.store_if(True, address + 32 * i, values[i : i + 4], ".cs")
                else:
                    ptx.add(address + 32 * i, values[i : i + 4], how == "vectors")


@cute.jit
def add_query_rows(
    plan: Plan,
    array: Int64,
    sums: cute.Tensor,
    rows: Sequence[Int32],
    head_dim: Constexpr,
    first_channel: Any,
    how: Constexpr,
) -> None:
    if plan.deterministic != 0:
        add_rows(array, sums, rows, head_dim, first_channel, "store")
    else:
        add_rows(array, sums, rows, head_dim, first_channel, how)


@cute.jit
def flush_keys(
    plan: Plan,
    work_item: WorkItem,
    first_key: Int32,
    sums: Sequence[tuple[Int64, cute.Tensor]],
    warps: Constexpr,
    how: Constexpr,
) -> None:
    """Each of `warps` warps adds its 16 keys, from the block's `first_key`, to each array.

    For repeatable results a bucket's work items take turns. A work item waits only for those
    claimed before it, which are running, so this cannot deadlock.
    """
    flushes = ptx.address_of(plan.buckets, work_item.bucket * BUCKET_WORDS + Bucket.FLUSHES)
    waiting = Boolean(plan.deterministic != 0)
    while waiting:
        done = ptx.asm("ld.acquire.gpu.global.b32 $0, [$1];", flushes, outputs=[Int32])[0]
        waiting = cute.arch.vote_any_sync(done < work_item.turn * warps)
    rows = key_rows(work_item, first_key)
    for i in range_constexpr(len(sums)):
        add_rows(*sums[i], rows, 2 * cute.size(sums[i][1]), 0, how)
    if plan.deterministic != 0:
        cute.arch.fence_acq_rel_gpu()
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            ptx.asm("red.release.gpu.global.add.s32 [$0], 1;", flushes)
