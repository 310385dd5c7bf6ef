"""A warp gathers query rows into shared memory with cp.async, whatever the group size."""

from collections.abc import Callable

from cutlass import Int32, Int64, cute

from . import ptx


def padded_row_bytes(head_dim: int) -> int:
    """With 16 bytes more than a row holds, the eight rows of an ldmatrix meet every bank."""
    return 2 * head_dim + 16


def gather_rows(
    array: Int64, sources: Int32, count: int, head_dim: int, place: Callable[[Int32, Int32], Int32]
) -> None:
    """Start copying `count` rows of an array [rows, H]. Lane i names row i's source, or -1 for 0s.

    `place` gives the shared-memory address of a row's 16-byte chunk.
    """
    chunks = head_dim // 8
    lane_row, chunk = ptx.divide(ptx.fresh("laneid"), chunks)
    for first in range(0, count, 32 // chunks):
        source = cute.arch.shuffle_sync(sources, first + lane_row)
        address = array + Int64(source) * (16 * chunks) + 16 * chunk
        ptx.copy_async_if(source >= 0, place(first + lane_row, chunk), address)


def gather_strip(array: Int64, sources: Int32, head_dim: int, tile: Int32) -> None:
    """Start copying 16 rows to a padded tile, as one group of copies."""
    size = padded_row_bytes(head_dim)
    gather_rows(array, sources, 16, head_dim, lambda row, chunk: tile + row * size + 16 * chunk)
    cute.arch.cp_async_commit_group()


def read_strip(head_dim: int, tile: Int32) -> list[Int32]:
    """Wait for `gather_strip`, and move its rows to registers as an A operand."""
    lane = cute.arch.lane_idx()
    first = tile + (lane & 15) * padded_row_bytes(head_dim) + (lane >> 4) * 16
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()
    words = [word for k in range(head_dim // 16) for word in ptx.load_matrices(first + 32 * k)]
    cute.arch.sync_warp()
    return words
