"""The barriers that hand stages of shared memory from producers to consumers."""

from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, cute

from . import ptx

BULK = 1  # the arrivals of a warp's TMA loads, or of one tcgen05.commit


def copy_arrivals(warps: int) -> int:
    """Those of `arrive_after_copies`. A `publish` or a `release` is one for each warp."""
    return 32 * warps


class Pipeline(NamedTuple):
    """Stages with a `full` and an `empty` barrier each. Users count their turns from 0 upward.

    A pipeline that is filled from a quantized cache has a third, `fetched`, after those.
    """

    barriers: cute.Tensor  # [stages, 2]

    def stage(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[1]

    def _phase(self, turn: Int32) -> Int32:
        return ptx.divide(turn, self.barriers.shape[0])[0] & 1

    def full(self, turn: Int32) -> cute.Pointer:
        return self.barriers.iterator + self.stage(turn)

    def empty(self, turn: Int32) -> cute.Pointer:
        return self.full(turn) + self.barriers.shape[0]

    def fetched(self, turn: Int32) -> cute.Pointer:
        return self.full(turn) + 2 * self.barriers.shape[0]

    def initialize(self, consumers: int, producers: int = BULK) -> None:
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

    def release(self, turn: Int32, arrivals: Int32 | int = 1) -> None:
        arrive_as_warp(self.empty(turn), arrivals)


def barrier_at(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=8)


def make_pipeline(barriers: cute.Pointer, stages: int) -> Pipeline:
    return Pipeline(cute.make_tensor(barriers, cute.make_layout((stages, 2))))


def _as_warp(instruction: str, barrier: cute.Pointer, count: Any, condition: Any) -> None:
    cute.arch.sync_warp()
    elect = ".reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p;"
    text = f"{{ {elect} @p {instruction}.shared::cta.b64 _, [$0], $1; }}"
    ptx.asm(text, barrier.toint(), count, condition)


def arrive_as_warp(barrier: cute.Pointer, arrivals: Int32 | int = 1, condition: Any = True) -> None:
    """Arrive after all that the warp's threads have done so far."""
    _as_warp("mbarrier.arrive", barrier, arrivals, condition)


def arrive_after_copies(barrier: cute.Pointer) -> None:
    """One arrival from each thread, once the cp.async copies that it has started are complete."""
    cute.arch.cp_async_mbarrier_arrive_noinc(barrier)


def expect_bytes(barrier: cute.Pointer, count: Any) -> None:
    """Like `arrive_as_warp`, and the barrier also waits for this many bytes from TMA."""
    _as_warp("mbarrier.arrive.expect_tx", barrier, count, True)
