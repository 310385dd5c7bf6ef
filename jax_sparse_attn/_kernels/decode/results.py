"""Merge the rows of a decode CTA's warps, and those of a cluster's CTAs, and write them.

In shared memory a row is its accumulators, then its row_max and row_sum. Each warp has a tile of 16
rows, and a further one is the *inbox*. In a cluster of n, CTA r finishes rows r, n + r, ..., and
its inbox receives row n * i + r of split s as row n * i + s.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from ..attention import softmax
from ..attention.online_softmax import Rows
from ..hardware import cluster, cta, fragments, ptx
from ..hardware.fragments import HALVES
from ..hardware.pipeline import barrier_at
from ..variant import Variant
from .params import CLUSTER_ARCHS, PARTIAL_BYTES, WARPS, AttendDecode
from .work_items import WorkItem

Join = Callable[[Float32, Callable[..., Float32]], Float32]


class Merged(NamedTuple):
    """Some rows in shared memory, as parts of one."""

    parts: Sequence[Int32]  # their addresses
    factors: Sequence[Float32]
    row_max: Float32
    row_sum: Float32

    def channels(self, first: Int32) -> list[Float32]:
        """Four of the accumulators."""
        loaded = [ptx.load_shared(at + 4 * first, 4, Float32) for at in self.parts]
        return [sum(map(operator.mul, self.factors, x)) for x in zip(*loaded, strict=True)]


def _own_member(p: AttendDecode, work_item: WorkItem) -> Int32:
    """The row of the warp tile that this thread writes."""
    in_cluster = (cute.arch.lane_idx() >> 3 << 2 & -work_item.splits) + work_item.split
    return ptx.select(p.cluster_shift != 0, in_cluster, cute.arch.thread_idx()[0] >> 3)


def load_sink(p: AttendDecode, work_item: WorkItem) -> Float32:
    head = cutlass.min(work_item.first_head + _own_member(p, work_item), p.group - 1)
    batch = ptx.divide_by(work_item.token, p.per_batch_row)
    head += (batch * p.kv_heads + work_item.kv_head) * p.group
    return ptx.load_if(p.sinks != 0, p.sinks + 4 * Int64(head), Float32(-ptx.INF))


class Results(ptx.Static):
    def __init__(self, variant: Variant, value_channels: int) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.value_channels, self.has_clusters = value_channels, variant.arch in CLUSTER_ARCHS
        self.row_bytes = 4 * self.head_dim + 16
        self.tile_bytes = 16 * self.row_bytes
        self.inbox_at = WARPS * self.tile_bytes
        self.shared_bytes = self.inbox_at + (self.tile_bytes + 8) * self.has_clusters

    def _barrier(self, shared: Int32) -> cute.Pointer:
        return barrier_at(shared + self.inbox_at + self.tile_bytes)

    @cute.jit
    def open_inbox(self, p: AttendDecode, shared: Int32) -> None:
        if const_expr(self.has_clusters):
            if p.cluster_shift != 0:
                if cute.arch.thread_idx()[0] == 0:
                    cute.arch.mbarrier_init(self._barrier(shared), 1)
                    cute.arch.mbarrier_init_fence()
                    cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(shared), self.tile_bytes)
                cute.arch.sync_warp()
                cluster.arrive_after(Int32(0))

    def share(self, rows: Rows, warp_tile: Int32) -> None:
        """Write this warp's state to shared memory, with the channels back in order."""
        lane, size = cute.arch.lane_idx(), self.value_channels
        for half in HALVES:
            row = warp_tile + ((lane >> 2) + 8 * half) * self.row_bytes
            acc_o = fragments.row_values(rows.acc_o, half)
            for odd in range(2):
                for i in range(0, self.head_dim // 8, 4):
                    channel = i // size * 8 * size + (2 * (lane & 3) + odd) * size + i % size
                    ptx.store_shared(row + 4 * channel, acc_o[odd::2][i : i + 4])
            state = [rows.row_max[half], fragments.quad_sum(rows.row_sum[half])]
            ptx.store_shared(row + 4 * self.head_dim, state)

    def _merge(self, parts: Sequence[Int32], join: Join = lambda value, _: value) -> Merged:
        """`join` combines a number with those of the threads that hold the other parts."""
        states = [ptx.load_shared(at + 4 * self.head_dim, 2, Float32) for at in parts]
        maxes, sums = zip(*states, strict=True)
        row_max = join(softmax.largest([Float32(softmax.LOWEST), *maxes]), cute.arch.fmax)
        factors = [ptx.exp2(own - row_max) for own in maxes]
        row_sum = join(sum(map(operator.mul, factors, sums)), operator.add)
        return Merged(parts, factors, row_max, row_sum)

    @cute.jit
    def finish(
        self, p: AttendDecode, work_item: WorkItem, shared: Int32, sink: Float32, scale: Any
    ) -> None:
        """Call once all warps have shared their rows. Eight threads merge each."""
        if const_expr(self.has_clusters):
            if p.cluster_shift != 0:
                self._send(work_item, shared)
                if cta.warp_number() < self.head_dim // 32:
                    self._write_inbox(p, work_item, shared, sink, scale)
            else:
                self._write(p, work_item, shared, sink, scale)
        else:
            self._write(p, work_item, shared, sink, scale)

    def _merge_warps(self, shared: Int32) -> tuple[Int32, Int32, Merged]:
        """This thread's row and its place among the eight, and what the warps have of that row."""
        member, part = ptx.divide(cute.arch.thread_idx()[0], 8)
        parts = [shared + i * self.tile_bytes + member * self.row_bytes for i in range(WARPS)]
        return member, part, self._merge(parts)

    def _write(
        self, p: AttendDecode, work_item: WorkItem, shared: Int32, sink: Float32, scale: Any
    ) -> None:
        """The results, or a split's partial results."""
        (member, part, merged), is_split = self._merge_warps(shared), work_item.splits > 1
        sink = ptx.select(is_split, -ptx.INF, sink)
        share, lse = softmax.finish_row(merged.row_max, merged.row_sum, sink)
        live = work_item.first_head + member < p.group
        head = work_item.kv_head * p.group + work_item.first_head + member
        first_row = ptx.select(is_split, work_item.slot - work_item.split, work_item.token)
        row = Int64(first_row * p.kv_heads * p.group + head * work_item.splits + work_item.split)
        for channel in (first + 4 * part for first in range(0, self.head_dim, 32)):
            acc_o = _scaled(merged.channels(channel), share * scale, lse == -ptx.INF)
            ptx.store_if(live & is_split, p.partials + PARTIAL_BYTES * row + 4 * channel, acc_o)
            output = p.output + 2 * (row * self.head_dim + channel)
            ptx.store_if(live & ~is_split, output, ptx.pack(self.dtype, acc_o))
        address = ptx.select(is_split, p.partial_lse, p.lse) + 4 * row
        ptx.store_if(live & (part == 0), address, [lse])

    @cute.jit
    def _send(self, work_item: WorkItem, shared: Int32) -> None:
        member, part, merged = self._merge_warps(shared)
        row = shared + self.inbox_at
        row += ((member & -work_item.splits) + work_item.split) * self.row_bytes
        offset = cluster.offset_to(member & work_item.splits - 1)
        barrier = self._barrier(shared).toint()
        cluster.wait()
        for first in range_constexpr(0, self.head_dim, 32):
            acc_o = _scaled(merged.channels(first + 4 * part), 1.0, merged.row_sum == 0.0)
            cluster.send(offset, row + 4 * first + 16 * part, acc_o, barrier)
        if part == 0:
            state = [merged.row_max, merged.row_sum] * 2
            cluster.send(offset, row + 4 * self.head_dim, state, barrier)

    def _write_inbox(
        self, p: AttendDecode, work_item: WorkItem, shared: Int32, sink: Float32, scale: Any
    ) -> None:
        """A warp takes 32 channels, and each eight of its lanes four of the inbox's rows."""
        lane, member = cute.arch.lane_idx(), _own_member(p, work_item)
        first, channel = lane >> 3 << 2, 32 * cta.warp_number() + 4 * (lane & 7)

        def join(value: Float32, function: Callable[..., Float32]) -> Float32:
            for rows in (4, 8):
                joined = function(value, cute.arch.shuffle_sync_bfly(value, 2 * rows))
                value = ptx.select(rows < work_item.splits, joined, value)
            return value

        head = work_item.kv_head * p.group + work_item.first_head + member
        row = Int64(work_item.token * p.kv_heads * p.group + head)
        live = (work_item.first_head + member < p.group) & (first & work_item.splits - 1 == 0)
        cute.arch.mbarrier_wait(self._barrier(shared), 0)
        parts = [shared + self.inbox_at + (first + i) * self.row_bytes for i in range(4)]
        merged = self._merge(parts, join)
        share, lse = softmax.finish_row(merged.row_max, merged.row_sum, sink)
        acc_o = [join(value, operator.add) for value in merged.channels(channel)]
        words = ptx.pack(self.dtype, _scaled(acc_o, share * scale, lse == -ptx.INF))
        ptx.store_if(live, p.output + 2 * (row * self.head_dim + channel), words)
        ptx.store_if(live & (channel == 0), p.lse + 4 * row, [lse])


def _scaled(values: Sequence[Float32], factor: Any, empty: Boolean) -> list[Float32]:
    """An empty row is zeros, even if it holds NaN."""
    return [ptx.select(empty, 0.0, factor * value) for value in values]
