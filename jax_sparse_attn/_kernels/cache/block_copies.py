"""Copy blocks of 16-bit keys or values with cp.async, for kernels without TMA."""

from collections.abc import Callable

from cutlass import Int32, Int64, cute

from ..hardware import ptx
from .pages import PIECE, Chunk, locate
from .params import Pages


def copy_block(
    array: Int64,
    token_rows: Int32,
    pages: Pages | None,
    chunk: Chunk,
    shape: tuple[int, int],
    threads: int,
    place: Callable[[Int32, Int32], Int32],
    tile: Int32,
) -> None:
    """All threads start copying a chunk to a tile of `shape`, as one group of copies."""
    (rows, head_dim), vectors = shape, shape[1] // 8
    thread_row, vector = ptx.divide(ptx.fresh("tid.x"), vectors)
    size = max(PIECE, stride := threads // vectors)
    for first in range(0, rows, size):
        piece = locate(pages, chunk.after(first), size)
        row = Int64(piece.first_key + thread_row) * token_rows + chunk.kv_head
        source = array + row * (2 * head_dim) + 16 * vector
        for i in range(0, size, stride):
            target = tile + place(thread_row + first + i, vector)
            ptx.copy_async_if(thread_row < piece.count - i, target, source)
            source = ptx.step_address(source, token_rows, stride * 2 * head_dim)
    cute.arch.cp_async_commit_group()
