"""Tensor memory: its allocation, its fences, and moving warp tiles between it and registers.

The 16x256b shape gives a thread the same elements as an mma.sync accumulator, and 16x128b takes
them back as packed pairs, so fragments.py serves this family unchanged. A warp may touch
only its own quarter of the 128 lanes, which is two warp tiles.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import AddressSpace, Constexpr, Float32, Int32, cute

from . import fragments, ptx
from .pipeline import Pipeline

LANES, COLUMNS = 128, 512
WARP_TILES = range(2)


def fence_before_sync() -> None:
    ptx.asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    ptx.asm("tcgen05.fence::after_thread_sync;")


def sync_threads() -> None:
    fence_before_sync()
    cute.arch.sync_threads()
    fence_after_sync()


@cute.jit
def allocate(
    word: cute.Tensor, warp: Int32, owner: Constexpr, columns: Constexpr = COLUMNS
) -> Int32:
    """Publish the CTA's barriers, and return the address. Call from all threads.

    The warp `owner` passes it on through a `word` of shared memory, and must `free` it.
    """
    cute.arch.mbarrier_init_fence()
    if warp == owner:
        cute.arch.alloc_tmem(columns, word.iterator)
        cute.arch.relinquish_tmem_alloc_permit()
    sync_threads()
    return cute.arch.make_warp_uniform(word[0])


def free(address: Int32, columns: int = COLUMNS) -> None:
    cute.arch.dealloc_tmem(cute.make_ptr(Float32, address, AddressSpace.tmem), columns)


def commit(barrier: cute.Pointer) -> None:
    """Arrive once all the products that this warp has issued are complete."""
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    ptx.asm(f"{{ .reg .pred p; elect.sync _|p, -1; @p {text} }}", barrier.toint())


def await_mma_warp(handoff: Pipeline, turn: Int32) -> None:
    handoff.wait_full(turn)
    fence_after_sync()


def await_copies(pipeline: Pipeline, turn: Int32) -> None:
    """For the MMA warp: wait for a stage that cp.async fills."""
    pipeline.wait_full(turn)
    ptx.fence_async_proxy()
    fence_after_sync()


def await_consumer(handoff: Pipeline, releases: Int32) -> None:
    """Wait until the consumer has called `hand_over` this many times."""
    handoff.wait_empty(releases)
    fence_after_sync()


def hand_over(handoff: Pipeline, turn: Int32 | int = 0) -> None:
    """Tell the MMA warp that this warp's loads and stores are done."""
    fence_before_sync()
    handoff.release(turn)


def warp_tile_lane(warp: Int32) -> Int32:
    """The first of its 16, where eight warps share the lanes."""
    return 32 * (warp & 3) + 4 * (warp & 4)


def warp_tile_address(consumer_address: Int32, first_row: Int32) -> Int32:
    return consumer_address + (first_row << 16)


def load(addresses: Sequence[Int32], columns: int) -> list[cute.Tensor]:
    """Read a warp tile at each address, and wait for them all."""
    count, warp_tiles = columns // 2, []
    shape = f"16x256b.x{columns // 8}"
    text = f"tcgen05.ld.sync.aligned.{shape}.b32 {ptx.operands(0, count)}, [${count}];"
    loaded = [ptx.asm(text, address, outputs=[Float32] * count) for address in addresses]
    cute.arch.fence_view_async_tmem_load()
    for values in loaded:
        warp_tiles.append(fragments.accumulator(columns))
        for i, value in enumerate(values):
            warp_tiles[-1][i] = value
    return warp_tiles


def _store(address: Int32, shape: str, registers: Sequence[Any]) -> None:
    text = f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {ptx.operands(1, len(registers))};"
    ptx.asm(text, address, *registers)


def store_operand(address: Int32, words: Sequence[Int32]) -> None:
    """Write a warp tile of a left operand. It takes a column for each two of its own."""
    count = 1 << len(words).bit_length() - 1  # a store takes a power of two
    _store(address, f"16x128b.x{count // 2}", words[:count])
    if count < len(words):
        store_operand(address + 2 * count, words[count:])


def store_lanes(address: Int32, words: Sequence[Int32]) -> None:
    """Each thread writes a power of two of columns in its own lane."""
    _store(address, f"32x32b.x{len(words)}", words)


def await_stores() -> None:
    cute.arch.fence_view_async_tmem_store()


def rescale(address: Int32, columns: int, factors: Sequence[Float32]) -> None:
    for first in range(0, columns, 32):  # few registers are free
        [part] = load([address + first], 32)
        _store(address + first, "16x256b.x4", [part[i] * factors[i // 2 % 2] for i in range(16)])
