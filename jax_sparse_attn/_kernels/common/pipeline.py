"""TMA loads, and the barrier rings that hand shared memory from producers to consumers."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from . import ptx

SWIZZLE_CHANNELS = 64  # 16-bit channels in a 128-byte swizzled row; wider tiles are split


class Ring(NamedTuple):
    """Slots with a `full` and an `empty` barrier each. Users count their turns from 0 upward."""

    barriers: cute.Tensor  # [slots, 2]

    def slot(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[1]

    def _phase(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[0] & 1

    def full(self, turn: Int32) -> cute.Pointer:
        return self.barriers.iterator + self.slot(turn)

    def empty(self, turn: Int32) -> cute.Pointer:
        return self.full(turn) + self.barriers.shape[0]

    def initialize(self, consumers: int, producers: int = 1) -> None:
        """Call from one thread, with the number of arrivals that complete each barrier."""
        for turn in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self.full(turn), producers)
            cute.arch.mbarrier_init(self.empty(turn), consumers)

    def wait_empty(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self.empty(turn), self._phase(turn) ^ 1)  # the first lap is free

    def wait_full(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self.full(turn), self._phase(turn))

    def publish(self, turn: Int32) -> None:
        arrive_as_warp(self.full(turn))

    def release(self, turn: Int32) -> None:
        arrive_as_warp(self.empty(turn))


def make_ring(barriers: cute.Pointer, slots: int) -> Ring:
    return Ring(cute.make_tensor(barriers, cute.make_layout((slots, 2))))


def arrive_as_warp(barrier: cute.Pointer) -> None:
    """One arrival, after all that the warp's threads have done so far."""
    cute.arch.sync_warp()
    text = "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
    ptx.asm(text, barrier.toint())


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


def load_block(
    tensor_map: Int64,
    first_key: Int32,
    count: Int32,
    kv_head: Int32,
    shape: tuple[int, int],
    shared: Int32,
    full: cute.Pointer,
) -> None:
    """Load `count` keys or values into a tile of `shape`, and zero its other rows.

    The tensor map has two row axes of equal stride, one only a block long, and its base lies one
    block early. Starting part-way along the short axis puts the unwanted rows out of bounds, where
    TMA writes zeros without reading: NaN past a sequence's end never reaches the chip.
    """
    block_size, head_dim = shape
    panel = kv_head * (head_dim // SWIZZLE_CHANNELS)
    load_box(tensor_map, (0, block_size - count, panel, first_key + count), shared, full)
