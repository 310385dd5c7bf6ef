"""Matrix products by one warp with mma.sync, with 16 rows in the result.

The left operand is in registers, four for each 16 columns. The right one is in shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from . import ptx


def row_bytes(columns: int) -> int:
    """Rows of whole 128-byte lines are swizzled, and narrower ones padded, to meet every bank.

    Padding the former would split each line that cp.async asks of L2 in two.
    """
    return 2 * columns + (16 if columns % 64 else 0)


def place(columns: int) -> Callable[[Int32, Int32], Int32]:
    """The offset of a row's 16-byte vector in a tile."""
    return lambda row, vector: Tile(Int32(0), columns, None).element(row, 8 * vector)


class Tile(NamedTuple):
    """Rows of 16-bit values in shared memory."""

    address: Int32  # of a row's start
    columns: int
    dtype: Any
    first_column: Int32 | int = 0

    def at(self, row: Int32 | int, column: Int32 | int = 0) -> "Tile":
        """The part from a multiple of 8 rows and of 16 columns on."""
        address = self.address + row * row_bytes(self.columns)
        return self._replace(address=address, first_column=self.first_column + column)

    def element(self, row: Int32, column: Int32) -> Int32:
        """An address. The column is less than 16, unless the tile begins at column 0."""
        start, first = self.address + row * row_bytes(self.columns), 2 * self.first_column
        if self.columns % 64:
            return start + 2 * column + first
        return start + (2 * column ^ 16 * (row & 7) ^ first & 127) + (first & -128)

    def down(self, transposed: bool = False) -> list[Int32]:
        """The four 8 x 8 matrices of the 16 x 16 corner, column by column."""
        lane = cute.arch.lane_idx()
        return ptx.load_matrices(self.element(lane & 15, (lane >> 4) * 8), transposed)

    def across(self, transposed: bool = False) -> list[Int32]:
        """The same, row by row."""
        lane = cute.arch.lane_idx()
        return ptx.load_matrices(self.element((lane & 7) + (lane >> 4) * 8, lane & 8), transposed)

    def store(self, words: Sequence[Int32]) -> None:
        """Write a left operand."""
        row, pair = ptx.divide(cute.arch.lane_idx(), 4)
        for i, word in enumerate(words):
            corner = self.at(i % 2 * 8, i // 4 * 16)
            ptx.store_shared(corner.element(row, (i & 2) * 4 + 2 * pair), [word])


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
