"""TMA loads, and the barrier rings that hand shared memory from producers to consumers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, range_constexpr

from . import ptx
from .pages import Chunk, locate

SWIZZLE_CHANNELS = 64  # 16-bit channels in a 128-byte swizzled row; wider tiles are split


class Ring(NamedTuple):
    """Slots with a `full` and an `empty` barrier each. Users count their turns from 0 upward.

    A ring that is filled from a quantized cache has a third, `fetched`, after those.
    """

    barriers: cute.Tensor  # [slots, 2]

    def slot(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[1]

    def _phase(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[0] & 1

    def full(self, turn: Int32) -> cute.Pointer:
        return self.barriers.iterator + self.slot(turn)

    def empty(self, turn: Int32) -> cute.Pointer:
        return self.full(turn) + self.barriers.shape[0]

    def fetched(self, turn: Int32) -> cute.Pointer:
        return self.full(turn) + 2 * self.barriers.shape[0]

    def initialize(self, consumers: int, producers: int = 1) -> None:
        """Call from one thread, with the number of arrivals that complete each barrier."""
        for turn in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self.full(turn), producers)
            cute.arch.mbarrier_init(self.empty(turn), consumers)

    def wait_empty(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self.empty(turn), self._phase(turn) ^ 1)  # the first lap is free

    def wait_full(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self.full(turn), self._phase(turn))

    def wait_fetched(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self.fetched(turn), self._phase(turn))

    def publish(self, turn: Int32) -> None:
        arrive_as_warp(self.full(turn))

    def release(self, turn: Int32, arrivals: int = 1) -> None:
        arrive_as_warp(self.empty(turn), arrivals)


def make_ring(barriers: cute.Pointer, slots: int) -> Ring:
    return Ring(cute.make_tensor(barriers, cute.make_layout((slots, 2))))


def _as_warp(instruction: str, barrier: cute.Pointer, count: Any, condition: Any) -> None:
    cute.arch.sync_warp()
    elect = ".reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p;"
    text = f"{{ {elect} @p {instruction}.shared::cta.b64 _, [$0], $1; }}"
    ptx.asm(text, barrier.toint(), count, condition)


def arrive_as_warp(barrier: cute.Pointer, arrivals: int = 1, condition: Any = True) -> None:
    """Arrive after all that the warp's threads have done so far."""
    _as_warp("mbarrier.arrive", barrier, arrivals, condition)


def arrive_after_copies(barrier: cute.Pointer) -> None:
    """One arrival from each thread, once the cp.async copies that it has started are complete."""
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier.toint())


def load_box(tensor_map: Int64, at: Sequence[Int32], shared: Int32, full: cute.Pointer) -> None:
    """Start a TMA load that reports its bytes to `full`. Call from one thread."""
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [$0], [$1, {ptx.operands(3, len(at))}], [$2];"
    )
    ptx.asm(text, shared, tensor_map, full.toint(), *at)


@cute.jit
def _clear_parts(parts: Int32, size: Any, shape: Constexpr, tiles: Sequence[Int32]) -> None:
    rows, head_dim = shape
    for row in cutlass.range(cute.arch.lane_idx() >> 3, rows, 4, unroll=1):
        if parts >> ptx.divide(row, size)[0] & 1 != 0:
            at = 128 * row + 16 * (cute.arch.lane_idx() & 7)
            for i in range_constexpr(len(tiles)):
                for panel in range_constexpr(head_dim // SWIZZLE_CHANNELS):
                    ptx.store_shared(tiles[i] + 128 * panel * rows + at, [Int32(0)] * 4)
    ptx.fence_async_proxy()


@cute.jit
def load_block(
    maps: Sequence[Int64],
    part: Chunk,
    size: Any,
    shape: Constexpr,
    tiles: Sequence[Int32],
    full: cute.Pointer,
) -> None:
    """Fill a tile of `shape` from each map, and arrive once. Call from a whole warp.

    Lane i loads its `part` into the `size` rows from row i * size on. A map has two row axes of
    equal stride, one only `size` long, and its base lies that many rows early. Starting part-way
    along the short axis puts the unwanted rows out of bounds, where TMA writes zeros without
    reading: NaN past a sequence's end never reaches the chip. But a box with no row in bounds can
    fault where nothing is mapped at that base, so the warp clears empty parts itself.
    """
    (rows, head_dim), row = shape, cute.arch.lane_idx() * size
    panels, empty = head_dim // SWIZZLE_CHANNELS, (row < rows) & (part.count <= 0)
    cleared = cute.arch.vote_ballot_sync(empty)
    if cleared != 0:
        _clear_parts(cleared, size, shape, tiles)
    expect_bytes(full, 2 * head_dim * len(tiles) * (rows - cute.arch.popc(cleared) * size))
    if (row < rows) & ~empty:
        for i in range_constexpr(len(tiles) * panels):
            panel = part.kv_head * panels + i % panels
            at = (0, size - part.count, panel, part.first_key + part.count)
            target = tiles[i // panels] + 128 * (i % panels * rows + row)
            load_box(maps[i // panels], at, target, full)


def locate_parts(p: Any, chunk: Chunk, rows: int) -> tuple[Chunk, Int32]:
    """The `part` and `size` for `load_block`: a page, or the whole tile if that is smaller."""
    size = ptx.select(p.page_shift > 0, cutlass.min(Int32(1) << p.page_shift, rows), rows)
    inside = chunk._replace(count=cutlass.min(chunk.count, rows))
    return locate(p, inside.after(cute.arch.lane_idx() * size), size), size


def expect_bytes(barrier: cute.Pointer, count: Any) -> None:
    """Like `arrive_as_warp`, and the barrier also waits for this many bytes from TMA."""
    _as_warp("mbarrier.arrive.expect_tx", barrier, count, True)
