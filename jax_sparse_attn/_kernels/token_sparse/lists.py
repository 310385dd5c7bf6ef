"""Walk a work item's list, and find the rows that it names. Lane i has entry i of a chunk.

Each step is apart from the load that it needs, so that a kernel can put its other work between.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute, range_constexpr

from ..hardware import ptx
from .params import CHUNK, SPAN_BYTES, Source, Tokens
from .work_items import WorkItem

PREFETCHED = 2048  # entries
SEARCHED = 8  # chunks at a time, in the search for an entry that counts


def _either(condition: Boolean, a: Any, b: Any) -> Any:
    if not isinstance(a, tuple):
        return ptx.select(condition, a, b)
    return type(a)(*(_either(condition, *pair) for pair in zip(a, b, strict=True)))


def source(p: Tokens, is_extra: Boolean) -> Source:
    return _either(is_extra, p.extra, p.cache)


def in_extra(p: Tokens, place: Int32) -> Boolean:
    return Uint32(place) < Uint32(p.main_at)


def with_one_flat_cache(p: Tokens) -> Tokens:
    """Tell the compiler so."""
    return p._replace(main_at=Int32(0), looks_up=Int32(0), extra=p.cache)


class Entries(NamedTuple):
    """One cache's stretch of a list."""

    address: Int64  # that place 0 would have
    stop: Int32

    def read(self, first: Int32) -> Int32:
        """This lane's entry of a chunk, or -1."""
        place = first + cute.arch.lane_idx()
        return ptx.load_if(place < self.stop, self.address + 4 * Int64(place), Int32(-1))


def entries_at(p: Tokens, token: Int32, place: Int32) -> Entries:
    """Whatever the list's length."""
    own, begin = source(p, in_extra(p, place)), ptx.select(in_extra(p, place), 0, p.main_at)
    address = own.token_indices + 4 * (Int64(token - p.first_slot) * own.top_k - begin)
    return Entries(address, begin + own.top_k)


def _span_address(p: Tokens, work_item: WorkItem) -> Int64:
    return p.spans + SPAN_BYTES * Int64(work_item.token - p.first_slot)


def prefetch(p: Tokens, work_item: WorkItem) -> None:
    """A chunk is published only once the next one's entries are known, so bring those to L2."""
    place = work_item.first + CHUNK * ptx.fresh("laneid")
    address, stop = entries_at(p, work_item.token, place)
    for ahead in range(0, PREFETCHED, 32 * CHUNK):
        ptx.prefetch_if(place + ahead < stop, address + 4 * Int64(place) + 4 * ahead)
    ptx.prefetch_if(True, _span_address(p, work_item))


class Part(NamedTuple):
    """What a list's chunks in one cache share."""

    entries: Entries
    start: Int32
    visible: Int32

    def counts(self, entry: Int32) -> Boolean:
        return Uint32(entry) < Uint32(self.visible)

    def key(self, entry: Int32) -> Int32:
        """As a page table or a flat cache numbers it; -1 if the entry does not count."""
        return ptx.select(self.counts(entry), self.start + entry, -1)


class Chunk(NamedTuple):
    first: Int32  # its place, or -1 after the last
    entry: Int32
    part: Part

    def read_next(self) -> Int32:
        return self.part.entries.read(self.first + CHUNK)


class Row(NamedTuple):
    """Where an entry's key is. For a flat cache `page` is the key."""

    page: Int32
    pages: Int32
    stride: Int32
    within: Int32

    def number(self) -> Int32:
        """In the cache's memory, or -1."""
        present = Uint32(self.page) < Uint32(self.pages)
        return ptx.select(present, self.page * self.stride + self.within, -1)


class List(NamedTuple):
    token: Int32
    kv_head: Int32
    end: Int32
    start: Int32
    visible: Int32
    extra_start: Int32

    def part(self, p: Tokens, place: Int32) -> Part:
        """Without entries for -1."""
        address, stop = entries_at(p, self.token, place)
        stop = ptx.select(place < 0, -1, cutlass.min(stop, self.end))
        start = ptx.select(in_extra(p, place), self.extra_start, self.start)
        visible = ptx.select(in_extra(p, place), p.extra.keys, self.visible)
        return Part(Entries(address, stop), start, visible)

    def chunk(self, p: Tokens, first: Int32) -> Chunk:
        part = self.part(p, first)
        return Chunk(first, part.entries.read(first), part)


def open_list(p: Tokens, work_item: WorkItem) -> List:
    span = ptx.load_words_if(True, _span_address(p, work_item))
    start, visible, length, extra_start = map(cute.arch.make_warp_uniform, span)
    end = cutlass.min(p.main_at + length, work_item.end)
    return List(work_item.token, work_item.kv_head(p), end, start, visible, extra_start)


def begin(p: Tokens, work_item: WorkItem) -> tuple[List, Chunk]:
    """The first entries are read beside the list's length, not after it."""
    entry = entries_at(p, work_item.token, work_item.first).read(work_item.first)
    listed = open_list(p, work_item)
    entry = ptx.select(work_item.first + cute.arch.lane_idx() < listed.end, entry, -1)
    return listed, Chunk(work_item.first, entry, listed.part(p, work_item.first))


@cute.jit
def find_row(p: Tokens, listed: List, chunk: Chunk) -> Row:
    page, pages = chunk.part.key(chunk.entry), Int32(2**31 - 1)
    stride, within = p.kv_heads, listed.kv_head
    if p.looks_up != 0:
        own = source(p, in_extra(p, chunk.first))
        place = ptx.divide_by(page, own.page_reciprocal)
        within = listed.kv_head * own.head_rows + (page - place * own.page_size) * own.token_rows
        within += ptx.load_if(own.key.first_row != 0, own.key.first_row, Int32(0))
        paged = (page >= 0) & (own.page_table != 0)
        page = ptx.load_if(paged, own.page_table + 4 * Int64(place), page)
        pages, stride = own.pages, own.page_rows
    return Row(page, pages, stride, within)


@cute.jit
def _skip_ignored(p: Tokens, listed: List, first: Int32) -> Int32:
    """The first chunk from `first` on with an entry that counts, or -1."""
    found = listed.end
    while first < found:
        part, place = listed.part(p, first), first + ptx.fresh("laneid")
        line = first + CHUNK * (SEARCHED + place - first)  # one for each lane
        ptx.prefetch_if(line < part.entries.stop, part.entries.address + 4 * Int64(line))
        address, left = part.entries.address + 4 * Int64(place), part.entries.stop - place
        nearest = listed.end
        for i in range_constexpr(CHUNK * (SEARCHED - 1), -1, -CHUNK):
            entry = ptx.load_if(i < left, address + 4 * i, Int32(-1))
            nearest = ptx.select(part.counts(entry), i, nearest)
        found = cute.arch.warp_redux_sync(cutlass.min(place + nearest, listed.end), "min")
        first = cutlass.min(
            first + CHUNK * SEARCHED, ptx.select(in_extra(p, first), p.main_at, 1 << 30)
        )
    return ptx.select(found < listed.end, found & -CHUNK, -1)


@cute.jit
def next_chunk(p: Tokens, listed: List, chunk: Chunk, following: Int32) -> Chunk:
    """The next one with an entry that counts, given `read_next`. `chunk` is not the end."""
    chunk = Chunk(chunk.first + CHUNK, following, chunk.part)
    if ~cute.arch.vote_any_sync(chunk.part.counts(following)):
        chunk = listed.chunk(p, _skip_ignored(p, listed, chunk.first))
    return chunk
