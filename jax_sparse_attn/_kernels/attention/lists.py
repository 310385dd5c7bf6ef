"""Where a query's list of blocks lies."""

from typing import Any

from cutlass import Int32, Int64

from ..hardware import ptx


def list_address(p: Any, row: Int32 | Int64) -> Int64:
    return p.block_indices + Int64(row) * (4 * p.top_k)


def list_entry(p: Any, row: Int32, entry: Int32) -> Int32:
    return ptx.load(list_address(p, row) + 4 * entry)
