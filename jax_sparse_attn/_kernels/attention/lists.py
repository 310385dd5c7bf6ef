"""Read a query's list as the kernels' blocks. A `row` is in [B, T, K] flattened."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute, range_constexpr

from ..hardware import ptx
from .params import Lists


class Window(NamedTuple):
    """A query sees its sequence's keys from `hidden` up to `visible`."""

    hidden: Int32
    visible: Int32

    def touches(self, block: Int32, shift: Int32) -> Boolean:
        return (block >= self.hidden >> shift) & (block <= (self.visible - 1) >> shift)


def read_window(lists: Lists, visible: cute.Tensor, token: Int32) -> Window:
    return Window(ptx.load_optional(lists.hidden, token), visible[token])


def _address(lists: Lists, row: Int32) -> Int64:
    return lists.given + Int64(row) * (4 * lists.size)


def _given(lists: Lists, row: Int32, place: Int32) -> Int32:
    return ptx.load_if(lists.given != 0, _address(lists, row) + 4 * place, Int32(0), pure=True)


def is_plain(lists: Lists) -> Boolean:
    """Whether `plain_block` serves, and no keys are hidden."""
    return (lists.given != 0) & (lists.parts == 1) & (lists.hidden == 0)


def plain_block(lists: Lists, row: Int32, entry: Int32) -> Int32:
    return ptx.load(_address(lists, row) + 4 * entry)


def listed_block(lists: Lists, row: Int32, entry: Int32, first: Int32 | int = 0) -> Int32:
    """Or -1. `first` is the first block of the query's window."""
    place = ptx.divide_by(entry, lists.reciprocal)
    given = _given(lists, row, place)
    block = (given - place) * lists.parts + entry
    block = ptx.select(Uint32(given) < Uint32(lists.blocks), block, -1)
    return ptx.select(lists.given != 0, block, first + entry)


@cute.jit
def occurs(lists: Lists, row: Int32, count: Int32, given: Int32) -> Boolean:
    """Among the first `count` entries of the caller's list."""
    found = Boolean(False)
    for first in cutlass.range(0, count, 16, unroll=1):
        for i in range_constexpr(16):
            earlier = _address(lists, row) + 4 * Int64(first) + 4 * i
            found |= ptx.load_if(i < count - first, earlier, Int32(-1)) == given
    return found


def is_repeat(lists: Lists, row: Int32, entry: Int32) -> Boolean:
    """Whether an earlier entry names the same block. Ask only of one that names a block."""
    place = ptx.select(lists.given != 0, ptx.divide_by(entry, lists.reciprocal), 0)
    return occurs(lists, row, place, _given(lists, row, place))
