"""Where a query's list of blocks lies."""

from typing import Protocol

from cutlass import Int32, Int64

from ..hardware import ptx


class HasLists(Protocol):
    @property
    def block_indices(self) -> Int64: ...
    @property
    def top_k(self) -> Int32: ...


def list_address(p: HasLists, row: Int32 | Int64) -> Int64:
    return p.block_indices + Int64(row) * (4 * p.top_k)


def list_entry(p: HasLists, row: Int32, entry: Int32) -> Int32:
    return ptx.load(list_address(p, row) + 4 * entry)
