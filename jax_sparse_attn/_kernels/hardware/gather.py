"""Copy scattered rows into shared memory with cp.async."""

from collections.abc import Callable, Sequence

from cutlass import Int32, Int64, cute

from . import mma, ptx
from .swizzle import chunk_offset


def gather_rows(
    arrays: Sequence[Int64],
    sources: Int32,
    count: int,
    head_dim: int,
    place: Callable[[Int32, Int32], Int32],
    tile_bytes: int = 0,
) -> None:
    """Start copying `count` rows of arrays [rows, H]. Lane i names row i's source, or -1 for zeros.

    `place` gives the shared-memory address of a row's 16-byte chunk. Each further array goes
    `tile_bytes` further on.
    """
    chunks = head_dim // 8
    lane_row, chunk = ptx.divide(ptx.fresh("laneid"), chunks)
    for first in range(0, count, 32 // chunks):
        source = cute.arch.shuffle_sync(sources, first + lane_row)
        for i, array in enumerate(arrays):
            address = array + 16 * chunk + Int64(source) * (16 * chunks)
            ptx.copy_async_if(source >= 0, place(first + lane_row, chunk) + i * tile_bytes, address)


def gather_swizzled(array: Int64, sources: Int32, width: int, tile: Int32, panel_rows: int) -> None:
    """`gather_rows` for a warp tile of a swizzled tile, in under three instructions a copy."""
    row, chunk = ptx.divide(cute.arch.lane_idx(), 8)
    targets = [tile + chunk_offset(0, row + first, chunk) for first in (0, 4)]
    for first in range(0, 16, 4):
        copies = " ".join(
            f"cp.async.cg.shared.global [$0 + {128 * (first // 8 * 8 + panel_rows * i)}],"
            f" [a + {128 * i}], 16, p;"
            for i in range(width // 64)
        )
        locate = f"setp.lt.s32 p, $2, 0; mad.wide.s32 a, $2, {2 * width}, $1;"
        source = cute.arch.shuffle_sync(sources, first + row)
        text = f"{{ .reg .pred p; .reg .b64 a; {locate} {copies} }}"
        ptx.asm(text, targets[first // 4 % 2], array + 16 * chunk, source)


def gather_narrow(array: Int64, sources: Int32, width: int, tile: Int32) -> None:
    """`gather_swizzled` for rows that may be narrower than a panel, but no wider."""
    gather_rows([array], sources, 16, width, lambda *at: tile + chunk_offset(0, *at))


def gather_panels(array: Int64, sources: Int32, width: int, tile: Int32) -> None:
    """Start copying 16 rows for `read_panels`, as one group of copies."""
    gather_swizzled(array, sources, width, tile, 16)
    cute.arch.cp_async_commit_group()


def read_panels(width: int, tile: Int32) -> list[Int32]:
    """Wait for `gather_panels`, and move its rows to registers as an A operand."""
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()
    first = tile + chunk_offset(0, ptx.fresh("laneid") & 15, ptx.fresh("laneid") >> 4)
    addresses = [(first ^ 2 * k % 128) + 32 * (k & -64) for k in range(0, width, 16)]
    words = [word for address in addresses for word in ptx.load_matrices(address)]
    cute.arch.sync_warp()
    return words


def gather_warp_tile(array: Int64, sources: Int32, head_dim: int, tile: Int32) -> None:
    """Start copying 16 rows to an `mma.Tile`, as one group of copies."""
    gather_rows([array], sources, 16, head_dim, lambda *at: tile + mma.place(head_dim)(*at))
    cute.arch.cp_async_commit_group()


def read_warp_tile(head_dim: int, tile: Int32) -> list[Int32]:
    """Wait for `gather_warp_tile`, and move its rows to registers as an A operand."""
    warp_tile = mma.Tile(tile, head_dim, None)
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()
    words = [word for k in range(0, head_dim, 16) for word in warp_tile.at(0, k).down()]
    cute.arch.sync_warp()
    return words
