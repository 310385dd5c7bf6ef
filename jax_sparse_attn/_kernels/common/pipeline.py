"""TMA loads, and the barrier rings that hand shared memory from producers to consumers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute, range_constexpr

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
def _copy_part(
    p: Any, part: Chunk, first_row: Int32, size: Any, shape: Constexpr, tiles: Mapping[str, Int32]
) -> None:
    """The warp does what TMA would, and waits for it."""
    (rows, head_bytes), lane = shape, ptx.fresh("laneid")
    for row in cutlass.range(lane >> 3, size, 4, unroll=1):
        byte = 16 * (lane & 7)
        source = (Int64(part.first_key + row) * p.kv_heads + part.kv_head) * head_bytes + byte
        at, inside = 128 * (first_row + row) + (byte ^ 16 * (row & 7)), row < part.count
        for i in range_constexpr(len(tiles) * _panels(head_bytes)):
            name, panel = list(tiles)[i % len(tiles)], i // len(tiles)
            target, array = tiles[name] + 128 * panel * rows + at, getattr(p, name)
            ptx.copy_async_if(inside & (byte < head_bytes), target, array + source + 128 * panel)
    ptx.asm("cp.async.wait_all;")
    ptx.fence_async_proxy()


def _panels(head_bytes: int) -> int:
    return -(-head_bytes // 128)


@cute.jit
def load_block(
    p: Any, part: Chunk, size: Any, shape: Constexpr, tiles: Mapping[str, Int32], full: cute.Pointer
) -> None:
    """Fill the tiles of "key" or "value", and arrive once. Call from a whole warp.

    `shape` is a tile's rows, and a head's bytes in the cache. Lane i loads its `part` into the
    `size` rows from row i * size on. A map has two row axes of equal stride, one only `size` long.
    Starting part-way along the short axis puts the unwanted rows out of bounds, where TMA writes
    zeros without reading: NaN past a sequence's end never reaches the chip. A part that ends within
    the array's first `size` rows would start before the long axis does, so the warp copies it. Only
    a block's last part can be that short.
    """
    (rows, head_bytes), row = shape, cute.arch.lane_idx() * size
    panels, along = _panels(head_bytes), part.first_key + part.count - size
    early = (row < rows) & (part.count > 0) & (along < 0)
    copied = cute.arch.vote_ballot_sync(early)
    if copied != 0:
        lane = Int32(cute.arch.bfind(Uint32(copied)))
        first_key, count = [cute.arch.shuffle_sync(x, lane) for x in part[:2]]
        _copy_part(p, Chunk(first_key, count, part.kv_head), lane * size, size, shape, tiles)
    expect_bytes(full, 128 * panels * len(tiles) * (rows - ptx.select(copied != 0, size, Int32(0))))
    if (row < rows) & ~early:
        for i in range_constexpr(len(tiles) * panels):
            name, panel = list(tiles)[i // panels], i % panels
            at = (0, size - part.count, part.kv_head * panels + panel, along)
            target = tiles[name] + 128 * (panel * rows + row)
            load_box(getattr(p, f"{name}_map"), at, target, full)


def locate_parts(p: Any, chunk: Chunk, rows: int) -> tuple[Chunk, Int32]:
    """The `part` and `size` for `load_block`: a page, or the whole tile if that is smaller."""
    size = ptx.select(p.page_shift > 0, cutlass.min(Int32(1) << p.page_shift, rows), rows)
    inside = chunk._replace(count=cutlass.min(chunk.count, rows))
    return locate(p, inside.after(cute.arch.lane_idx() * size), size), size


def expect_bytes(barrier: cute.Pointer, count: Any) -> None:
    """Like `arrive_as_warp`, and the barrier also waits for this many bytes from TMA."""
    _as_warp("mbarrier.arrive.expect_tx", barrier, count, True)
