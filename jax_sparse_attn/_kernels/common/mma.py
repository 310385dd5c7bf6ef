"""Matrix products by one warp with mma.sync, with 16 rows in the result.

The left operand is in registers, four for each 16 columns. The right one is in shared memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from . import ptx


class Tile(NamedTuple):
    """Rows of 16-bit values in shared memory."""

    address: Int32
    row_bytes: int
    dtype: Any

    def at(self, row: Int32 | int, column: Int32 | int = 0) -> "Tile":
        return self._replace(address=self.address + row * self.row_bytes + 2 * column)

    def down(self, transposed: bool = False) -> list[Int32]:
        """The four 8 x 8 matrices of the 16 x 16 corner, column by column."""
        lane = cute.arch.lane_idx()
        return ptx.load_matrices(self.at(lane & 15, (lane >> 4) * 8).address, transposed)

    def across(self, transposed: bool = False) -> list[Int32]:
        """The same, row by row."""
        lane = cute.arch.lane_idx()
        corner = self.at((lane & 7) + (lane >> 4) * 8, lane & 8)
        return ptx.load_matrices(corner.address, transposed)

    def store(self, words: Sequence[Int32]) -> None:
        """Write a left operand."""
        lane = cute.arch.lane_idx()
        mine = self.at(lane >> 2, 2 * (lane & 3))
        for i, word in enumerate(words):
            ptx.store_shared(mine.at(i % 2 * 8, i // 2 * 8).address, [word])


def multiply(
    result: cute.Tensor, first: int, a: Sequence[Int32], b: Sequence[Int32], dtype: Any
) -> None:
    """Add a product of depth 16 to the columns from `first` on, 8 for each two words of `b`."""
    kind = ptx.SUFFIXES[dtype]
    operands = ", ".join(ptx.operands(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    for n in range(len(b) // 2):
        at = range(first // 2 + 4 * n, first // 2 + 4 * n + 4)
        inputs = (*a, *b[2 * n : 2 * n + 2], *(result[i] for i in at))
        for i, value in zip(at, ptx.asm(text, *inputs, outputs=[Float32] * 4), strict=True):
            result[i] = value


def add_transposed(result: cute.Tensor, a: Sequence[Int32], b: Tile) -> None:
    """`result` += a @ b.T."""
    for k in range(0, len(a), 4):
        for n in range(0, 2 * cute.size(result), 16):
            multiply(result, n, a[k : k + 4], b.at(n, 4 * k).across(), b.dtype)


def add_product(result: cute.Tensor, a: Sequence[Int32], b: Tile) -> None:
    """`result` += a @ b."""
    for k in range(0, len(a), 4):
        for n in range(0, 2 * cute.size(result), 16):
            multiply(result, n, a[k : k + 4], b.at(4 * k, n).down(transposed=True), b.dtype)


def tile_times_transposed(result: cute.Tensor, a: Tile, b: Tile, depth: int) -> None:
    """`result` = a @ b.T, for a left operand that is in shared memory too."""
    result.fill(0.0)
    for k in range(0, depth, 16):
        add_transposed(result, a.at(0, k).down(), b.at(0, k))
