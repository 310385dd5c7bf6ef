"""The base of the token-sparse kernels: a *stage* is a swizzled tile of 32 rows in shared memory.

Its rows are query heads, or a chunk's tokens. A warpgroup fills it, eight threads to a row. Entries
that do not count become zeros and are never read.
"""

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from ..hardware import ptx
from ..hardware.swizzle import chunk_offset
from ..variant import SM90, Variant, capability
from . import lists, work_items
from .d_scores import Workspace
from .dequantize import Dequantizer, Job, Partner, own_rows
from .params import ANY_FORMAT, CHUNK, HEADS, Channels, Stored, Tokens
from .work_items import WorkItem

Halves = tuple[int, ...]  # of a stage, by their first rows


def copy_row(
    array: Int64, row: Int32, width: int, target: Int32, panel_rows: int, copy: Callable[..., None]
) -> None:
    """Eight threads start copying a row of `width` channels, or zeros for -1."""
    source = array + Int64(row) * (2 * width)
    for panel in range(width // 64):
        copy(row >= 0, target + 128 * panel_rows * panel, source + 128 * panel)


def _my_row() -> tuple[Int32, Int32]:
    """Of the first 16, and this thread's 16 bytes of each of its panels."""
    return ptx.divide(cute.arch.thread_idx()[0] & 127, 8)


class TokenKernel(ptx.Static):
    ctas_per_sm = 1
    heads = HEADS  # in a work item
    panel_rows = CHUNK  # or those of all stages as one tall tile, so that a product can read two
    is_forward = False  # the other kernels take whole lists, and one flat cache

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype and variant.head_dim
        self.dtype, self.head_dim = ptx.DTYPES[variant.dtype], variant.head_dim
        self.channels, self.quantized = Channels.of(self.head_dim), variant.cache == ANY_FORMAT
        self.stage_bytes = 2 * CHUNK * self.channels.width
        self.dequantizer = Dequantizer(self.dtype, self.head_dim, capability(variant.arch) >= 89)
        self.arrays = self.channels.width // self.head_dim  # keys, and any separate values
        self.copy_once: Callable[..., None] = ptx.copy_async_if
        self.copy_listed: Callable[..., None] = ptx.copy_async_if
        # Priorities keep more of the keys, or of their sums, in L2. ptxas can botch them
        # (docs/kernels.md), and only these cubins are all checked and run.
        if variant.family == SM90:
            self.copy_once = partial(ptx.copy_with_priority_if, priority="evict_first")
            if self.is_forward and not self.quantized:
                self.copy_listed = partial(ptx.copy_with_priority_if, priority="evict_unchanged")
        self.workspace = Workspace(self.dtype, self.heads)

    def locate(self, p: Tokens, index: Int32) -> WorkItem:
        locate = work_items.locate_piece if self.is_forward else work_items.locate_whole
        return locate(p, index, self.heads)

    def work_item_range(self, p: Tokens) -> tuple[Int32, Int32, Int32]:
        """The work items of this CTA of a persistent grid."""
        first, stride = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        end = (p.pieces.whole + p.pieces.count) * p.head_groups
        return first, work_items.trim(p, first, end, stride) if self.is_forward else end, stride

    def narrowed(self, p: Tokens) -> Tokens:
        return p if self.is_forward else lists.with_one_flat_cache(p)

    def copy_heads(
        self, p: Tokens, work_item: WorkItem, array: Int64, width: int, heads: range, tile: Int32
    ) -> None:
        """Start copying some of the group's heads to a stage's rows from `tile` on."""
        row, chunk = _my_row()
        for head in heads[::16]:
            target = tile + chunk_offset(CHUNK, row, chunk) + 128 * (head - heads.start)
            source = work_item.row(p, head + row)
            copy_row(array + 16 * chunk, source, width, target, self.panel_rows, self.copy_once)

    def read_heads(self, tile: Int32, first_row: Int32, channels: range) -> list[Int32]:
        """A warp tile as a left operand."""
        lane = ptx.fresh("laneid")
        row, upper = first_row & 16 | lane & 15, lane >> 4
        panel = 128 * self.panel_rows
        offsets = [chunk_offset(0, row, k // 8 % 8 + upper) + k // 64 * panel for k in channels]
        return [word for offset in offsets for word in ptx.load_matrices(tile + offset)]

    def _array(self, p: Tokens, is_extra: Boolean, i: int, tile: Int32) -> tuple[Stored, Int32]:
        """Keys or values, and their part of a stage."""
        return p.value if i else lists.source(p, is_extra).key, tile + 2 * CHUNK * self.head_dim * i

    def _copy_plain(self, stored: Stored, sources: Int32, tile: Int32, halves: Halves) -> None:
        row, chunk = _my_row()
        for i in halves:
            target = tile + chunk_offset(CHUNK, row, chunk) + 128 * i
            source = cute.arch.shuffle_sync(sources, row + i)
            array = stored.data + 16 * chunk
            copy_row(array, source, self.head_dim, target, self.panel_rows, self.copy_listed)

    @cute.jit
    def _copy_quantized(
        self, stored: Stored, sources: Int32, tile: Int32, partner: Partner | None
    ) -> None:
        begin, end = own_rows(partner)
        self._fetch_rows(stored, sources, tile, begin)
        if end - begin > 16:
            self._fetch_rows(stored, sources, tile, 16)

    def _fetch_rows(self, stored: Stored, sources: Int32, tile: Int32, first: Int32 | int) -> None:
        row, chunk = _my_row()
        source = cute.arch.shuffle_sync(sources, row + first)
        self.dequantizer.fetch(stored, source, tile + 128 * (row + first), row, chunk)

    @cute.jit
    def copy_tokens(
        self,
        p: Tokens,
        is_extra: Boolean,
        sources: Int32,
        tile: Int32,
        partner: Partner | None,
        halves: Halves = (0, 16),
    ) -> None:
        """Start copying a chunk, or `halves` of a 16-bit one. Lane i names the source of row i."""
        for i in range_constexpr(self.arrays):
            stored, part = self._array(p, is_extra, i, tile)
            if const_expr(i):
                sources += ptx.select(sources < 0, 0, ptx.load_optional(stored.first_row, 0))
            if const_expr(not self.quantized) or stored.format == 0:
                self._copy_plain(stored, sources, part, halves)
            else:
                self._copy_quantized(stored, sources, part, partner)

    def tensor_scales(self, p: Tokens) -> list[Float32]:
        """For `dequantize`: the keys', and those of the values or else of the second cache."""
        second = p.value if self.arrays > 1 else p.extra.key
        return [ptx.load_factor(stored.tensor_scale) for stored in (p.cache.key, second)]

    def dequantize(
        self,
        p: Tokens,
        is_extra: Boolean,
        scales: list[Float32],
        tile: Int32,
        partner: Partner | None,
    ) -> None:
        """Finish `copy_tokens`, once this thread's copies have arrived."""
        cute.arch.sync_warp()
        for i in range(self.arrays):
            (stored, part), (row, chunk) = self._array(p, is_extra, i, tile), _my_row()
            job = Job(stored.format, ptx.select(is_extra, scales[1], scales[i]), partner)
            self.dequantizer.dequantize(job, part + 128 * row, row, chunk)
