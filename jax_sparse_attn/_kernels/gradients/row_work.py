"""A few CTAs of a key-stationary kernel prepare the query rows, and a few round their gradients.

As kernels of their own, both wait for memory on every SM. Here the other SMs compute meanwhile.
The grid's first CTAs prepare all L2 groups in order, before they claim any work item. Its last
CTAs leave the last L2 groups to the others and round instead, as each CTA does once work runs out.

A warp takes a *part* of an L2 group's rows at a time, with a quad for each row. All is claimed from
counters, and the first CTA leaves nothing to others, so it could finish alone.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..cache.reader import CacheReader
from ..hardware import cta, fragments, ptx
from .params import L2_GROUP_WORDS, L2Group, Plan, RowWork
from .slots import locate_slot
from .statistics import add_products, load_row

ROWS = 32  # whose loads a warp has in flight
NO_PART = 2**31 - 1
LEAST_SHARE = 1 / 16  # of the grid


def staging_bytes(warps: int, head_dim: int) -> int:
    """The shared memory that `prepare` and `round_gradients` overwrite."""
    return warps * ROWS * 4 * head_dim


def _counter(plan: Plan, l2_group: Int32, word: int) -> Int64:
    return ptx.address_of(plan.l2_groups, l2_group * L2_GROUP_WORDS + word)


def _acquire(address: Int64) -> Int32:
    return ptx.asm("ld.acquire.gpu.global.b32 $0, [$1];", address, outputs=[Int32])[0]


def _add_and_release(address: Int64, amount: Int32 | int) -> None:
    ptx.asm("red.release.gpu.global.add.s32 [$0], $1;", address, amount)


def _helpers(work: RowWork, plan: Plan, first: Int32) -> Int32:
    """How many CTAs keep up with an L2 group's pairs. The lanes sample those from `first` on."""
    l2_group = first + (cute.arch.lane_idx() * (plan.l2_group_count - first) >> 5)
    is_read = (work.l2_group_parts > 0) & (l2_group < plan.l2_group_count)
    pairs = ptx.load_if(is_read, _counter(plan, l2_group, L2Group.PAIRS), Int32(0))
    share = Float32(work.even_pairs) * ptx.reciprocal(Float32(cutlass.max(pairs, work.even_pairs)))
    return Int32(cute.arch.fmax(share, LEAST_SHARE) * Float32(cute.arch.grid_dim()[0]))


@cute.jit
def _claim_part(work: RowWork, counter: Constexpr, takes_part: Boolean) -> Int32:
    number = Int32(NO_PART)
    if (cute.arch.lane_idx() == 0) & takes_part:
        number = cute.arch.atomic_add(work.claimed_parts.iterator + counter, Int32(1))
    return cute.arch.shuffle_sync(number, 0)


def _find_part(work: RowWork, number: Int32) -> tuple[Int32, Int32, Int32]:
    """Its L2 group, its first row and its end."""
    l2_group, part = ptx.divide(number, work.l2_group_parts)
    start, rows = l2_group * work.l2_group_rows, work.prepare.slots * work.prepare.group
    first = start + part * work.part_rows
    end = cutlass.min(first + work.part_rows, start + work.l2_group_rows)
    return l2_group, first, cutlass.min(end, rows)


def _own_rows(first: Int32) -> list[Int32]:
    return [first + i + (cute.arch.lane_idx() >> 2) for i in range(0, ROWS, 8)]


def _sum_vectors(work: RowWork, row: Int32, head_dim: int) -> list[Int64]:
    first = fragments.first_vector(work.round.sums, row, 4 * head_dim)
    return [first + 128 * i for i in range(head_dim // 16)]


class Staging(ptx.Static):
    """Shared memory for a warp's vectors. Plain loads would wait for room in the little L1."""

    def __init__(self, shared: Int32, vectors: int) -> None:
        self._first = shared + 512 * vectors * cta.warp_number() + 16 * ptx.fresh("laneid")
        self._count = 0

    def fetch(self, condition: Boolean, source: Int64) -> Int32:
        """Start copying 16 bytes for this thread alone, and return where they will be."""
        target, self._count = self._first + 512 * self._count, self._count + 1
        ptx.copy_with_priority_if(condition, target, source, "evict_first")
        return target

    def wait(self) -> None:
        ptx.asm("cp.async.wait_all;")


def _prepare_rows(
    work: RowWork, first: Int32, end: Int32, shared: Int32, tiles: CacheReader
) -> Boolean:
    """Write their statistics and zero their sums. Return whether one has a large bias."""
    head_dim, quad, large = tiles.head_dim, ptx.fresh("laneid") & 3, False
    p, staging = work.prepare._replace(head_dim=head_dim), Staging(shared, ROWS * head_dim // 128)
    rows = [load_row(p, number, number < end) for number in _own_rows(first)]
    firsts = [8 * quad + i for i in range(0, head_dim, 32)]
    staged = [
        [[staging.fetch(row.inside, x) for x in row.channel_addresses(p, i)] for i in firsts]
        for row in rows
    ]
    for row in rows:
        for address in _sum_vectors(work, row.number, head_dim):
            ptx.store_if(row.inside, address, [0] * 4, ".cs")
    staging.wait()
    for row, pairs in zip(rows, staged, strict=True):
        product = Float32(0)
        for pair in pairs:
            product = add_products(product, [ptx.load_shared(x, 4) for x in pair], tiles.dtype)
        large |= row.store_statistics(p, quad == 0, fragments.quad_sum(product))
    return large


@cute.jit
def prepare(work: RowWork, plan: Plan, shared: Int32, tiles: Constexpr) -> None:
    """Call from all of a CTA's warps, before it claims a work item."""
    last = cute.arch.warp_redux_sync(_helpers(work, plan, Int32(0)), "add") >> 5
    number = _claim_part(work, 0, (work.l2_group_parts > 0) & (cute.arch.block_idx()[0] <= last))
    while number < plan.l2_group_count * work.l2_group_parts:
        l2_group, first, end = _find_part(work, number)
        large = Boolean(False)
        for row in cutlass.range(first, end, ROWS, unroll=1):
            large |= _prepare_rows(work, row, end, shared, tiles)
        counter = _counter(plan, l2_group, L2Group.PREPARED)
        if large:
            ptx.asm("red.global.or.b32 [$0], 1;", counter)
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            _add_and_release(counter, 2)
        number = _claim_part(work, 0, Boolean(True))
    ptx.fence_async_proxy()


def own_plan(work: RowWork, plan: Plan) -> Plan:
    """With only the L2 groups whose work items this CTA claims. Call from a whole warp."""
    grid, first = cute.arch.grid_dim()[0], plan.l2_group_count - work.last_l2_groups
    helpers = cutlass.min(cute.arch.warp_redux_sync(_helpers(work, plan, first), "min"), grid >> 1)
    leaves = cute.arch.block_idx()[0] >= grid - helpers
    return plan._replace(l2_group_count=ptx.select(leaves, first, plan.l2_group_count))


@cute.jit
def await_prepared(work: RowWork, plan: Plan, l2_group: Int32) -> Int32:
    """Return 1 if a row of the L2 group may have a large bias, and else 0."""
    l2_group = ptx.select(
        work.l2_group_parts > 0, cutlass.min(l2_group, plan.l2_group_count - 1), 0
    )
    counter = _acquire(_counter(plan, l2_group, L2Group.PREPARED))
    while counter >> 1 < work.l2_group_parts:
        ptx.asm("nanosleep.u32 500;")
        counter = _acquire(_counter(plan, l2_group, L2Group.PREPARED))
    return counter & 1


@cute.jit
def report_added(work: RowWork, plan: Plan, l2_group: Int32, pairs: Int32) -> None:
    """Call from one thread, after a barrier with those that added these pairs' gradients."""
    if work.l2_group_parts > 0:
        _add_and_release(_counter(plan, l2_group, L2Group.PAIRS), -pairs)


def _round_rows(work: RowWork, first: Int32, end: Int32, shared: Int32, tiles: CacheReader) -> None:
    p, rows, head_dim = work.round, _own_rows(first), tiles.head_dim
    staging = Staging(shared, ROWS * head_dim // 128)
    staged = [[staging.fetch(r < end, x) for x in _sum_vectors(work, r, head_dim)] for r in rows]
    staging.wait()
    for row, vectors in zip(rows, staged, strict=True):
        slot, head = ptx.divide(cutlass.min(row, end - 1), p.group)
        where = locate_slot(p, slot)
        factor = p.scale * ptx.load_factor(p.row_factors, ptx.divide(where.head_row, p.kv_heads)[0])
        values = [value for at in vectors for value in ptx.load_shared(at, 4, Float32)]
        address = p.gradient + Int64(where.row * p.group + head) * (2 * head_dim)
        fragments.store_row(address, row < end, values, factor, tiles.dtype, ".cs")


@cute.jit
def round_gradients(work: RowWork, plan: Plan, shared: Int32, tiles: Constexpr) -> None:
    """Call from warps that have no more work items, and do not add the queries' gradients."""
    scale = work.round.scale * ptx.load_factor(work.round.scale_factor)
    own = work._replace(round=work.round._replace(scale=scale))
    number, done = _claim_part(work, 1, work.l2_group_parts > 0), Int32(-1)
    while number < plan.l2_group_count * work.l2_group_parts:
        l2_group, first, end = _find_part(work, number)
        if l2_group != done:
            await_prepared(work, plan, l2_group)  # even if it has no pairs
            while _acquire(_counter(plan, l2_group, L2Group.PAIRS)) > 0:
                ptx.asm("nanosleep.u32 500;")
            cute.arch.sync_warp()
        done = l2_group
        for row in cutlass.range(first, end, ROWS, unroll=1):
            _round_rows(own, row, end, shared, tiles)
        number = _claim_part(work, 1, Boolean(True))
