"""Accumulators as mma.sync and wgmma lay them out.

A warp holds a warp tile of 16 rows. A thread holds rows `lane // 4` and `lane // 4 + 8`, its two
halves, and in each the columns 8i + 2 * (lane % 4) and the next, as elements 4i + 2 * half and the
next. The four threads that share a row are a quad.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from . import ptx

HALVES = range(2)
SCRATCH_BYTES = 512  # four 8 x 8 matrices


def first_vector(array: Int64, row: Int32, row_bytes: int) -> Int64:
    """The address of this thread's first vector of a row. The others follow every 128 bytes."""
    in_line = (row & 1) * 64 + (ptx.fresh("laneid") & 3) * 16
    return array + Int64(row >> 1) * (2 * row_bytes) + in_line


def accumulator(columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def split(whole: cute.Tensor, columns: int) -> list[cute.Tensor]:
    """Accumulators of so many columns, in the registers of a wider one."""
    layout = cute.make_layout(((2, 2, columns // 8), 1, 1))
    starts = range(0, cute.size(whole), columns // 2)
    return [cute.make_tensor(whole.iterator + start, layout) for start in starts]


def zeros(columns: int) -> cute.Tensor:
    sums = accumulator(columns)
    sums.fill(0.0)
    return sums


def elements(accumulator: cute.Tensor, half: int) -> list[int]:
    """Where one row's columns are, from left to right."""
    return [i for i in range(cute.size(accumulator)) if i // 2 % 2 == half]


def row_values(accumulator: cute.Tensor, half: int) -> list[Float32]:
    return [accumulator[i] for i in elements(accumulator, half)]


def quad_sum(value: Float32) -> Float32:
    value += cute.arch.shuffle_sync_bfly(value, 1)
    return value + cute.arch.shuffle_sync_bfly(value, 2)


def quad_max(value: Float32) -> Float32:
    value = cute.arch.fmax(value, cute.arch.shuffle_sync_bfly(value, 1))
    return cute.arch.fmax(value, cute.arch.shuffle_sync_bfly(value, 2))


def round_weights(scores: cute.Tensor, dtype: Any) -> list[Int32]:
    """The weights as the A operand of the next product: four registers for each 16 keys."""
    return ptx.pack(dtype, [scores[i] for i in range(cute.size(scores))])


def _transpose_quad(words: list[Int32], quad: Int32) -> list[Int32]:
    """Thread i's word j becomes thread j's word i."""
    for distance in (1, 2):
        upper = quad & distance != 0
        for low in (i for i in range(4) if not i & distance):
            a, b = words[low], words[low + distance]
            received = cute.arch.shuffle_sync_bfly(ptx.select(upper, a, b), distance)
            words[low] = ptx.select(upper, received, a)
            words[low + distance] = ptx.select(upper, b, received)
    return words


def store_row(
    address: Int64,
    live: Boolean,
    values: Sequence[Float32],
    factor: Float32,
    dtype: Any,
    hint: str = "",
) -> None:
    """A quad writes its row, times `factor`. A factor of 0 gives 0, even where the row is NaN."""
    quad = ptx.fresh("laneid") & 3
    for i in range(0, len(values), 8):
        words = ptx.pack(dtype, [value * factor for value in values[i : i + 8]])
        words = [ptx.select(factor == 0.0, 0, word) for word in words]
        ptx.store_if(live, address + 16 * quad + 8 * i, _transpose_quad(words, quad), hint)


def store_row_through(
    scratch: Int32,
    address: Int64,
    live: Boolean,
    values: Sequence[Float32],
    factor: Float32,
    dtype: Any,
) -> None:
    """`store_row` in half the instructions, from sm_90 on, given the warp's own SCRATCH_BYTES."""
    lane = ptx.fresh("laneid")
    quad, vectors = lane & 3, []
    for i in range(0, len(values), 8):
        words = ptx.pack(dtype, [value * factor for value in values[i : i + 8]])
        ptx.store_matrices(scratch + 16 * (lane ^ lane >> 2 & 6), words)
        cute.arch.sync_warp()
        vectors.append(ptx.load_shared(scratch + 16 * (8 * quad + (lane >> 2 ^ 2 * quad)), 4))
        cute.arch.sync_warp()
    for i, words in enumerate(vectors):
        target, empty = address + 16 * quad + 64 * i, factor == 0.0
        ptx.store_if(live & empty, target, [Int32(0)] * 4)
        ptx.store_if(live & ~empty, target, words)
