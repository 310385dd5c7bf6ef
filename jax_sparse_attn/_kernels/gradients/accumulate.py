"""Add accumulators to the float32 sums of gradients in global memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from ..hardware import ptx
from ..hardware.fragments import HALVES, first_vector, row_values
from .params import Plan
from .work_items import WorkItem


def key_rows(work_item: WorkItem, first_key: Int32) -> list[Int32]:
    """For `add_rows`: the sums of the warp tile at the block's `first_key`."""
    keys = [first_key + (ptx.fresh("laneid") >> 2) + 8 * half for half in HALVES]
    return [ptx.select(key < work_item.keys, work_item.first_sum + key, -1) for key in keys]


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

    `how` is "vectors" or "scalars", as for `ptx.add`; or "store" to overwrite the row, or "round"
    for a row of bfloat16.
    """
    size = const_expr(2 if how == "round" else 4)
    for half in range_constexpr(2):
        address = first_vector(array, rows[half], size * head_dim) + 2 * size * first_channel
        values = row_values(sums, half)
        if const_expr(how == "round"):
            values = ptx.pack(BFloat16, values)
            address -= 56 * (first_channel >> 4 & 1)  # 16 channels are half of a thread's vector
        if rows[half] >= 0:
            for i in range_constexpr(0, len(values), 4):
                if const_expr(how in ("store", "round")):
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
    if plan.deterministic == 0:
        add_rows(array, sums, rows, head_dim, first_channel, how)
    elif plan.rounds_pairs != 0:
        add_rows(array, sums, rows, head_dim, first_channel, "round")
    else:
        add_rows(array, sums, rows, head_dim, first_channel, "store")


def flush_keys(
    work_item: WorkItem, first_key: Int32, sums: Sequence[tuple[Int64, cute.Tensor]], how: str
) -> None:
    """A warp adds its 16 keys, from the block's `first_key`, to each array."""
    rows = key_rows(work_item, first_key)
    for array, own in sums:
        add_rows(array, own, rows, 2 * cute.size(own), 0, how)
