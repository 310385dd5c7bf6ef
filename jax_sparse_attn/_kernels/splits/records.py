"""Read what plan_splits wrote, or work out the same for even splits."""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from ..hardware import ptx
from .params import RECORD_BYTES, Splits


class Split(NamedTuple):
    tile: Int32  # -1 past the last split
    number: Int32
    count: Int32
    place: Int32


class SplitTile(NamedTuple):
    tile: Int32  # -1 past the last place
    first: Int32  # split
    count: Int32


def _record(table: Int64, index: Int32, even: tuple[Int32, ...]) -> list[Int32]:
    words = ptx.load_words_if(table != 0, table + RECORD_BYTES * Int64(index))
    chosen = [ptx.select(table != 0, *pair) for pair in zip(words, even, strict=False)]
    return [cute.arch.make_warp_uniform(word) for word in chosen]


def find_split(splits: Splits, index: Int32) -> Split:
    """Both functions take the same number in all lanes."""
    tile = ptx.divide_by(index, splits.reciprocal)
    even = tile, index - tile * splits.each, splits.each, tile
    return Split(*_record(splits.by_number, index, even))


def find_tile(splits: Splits, place: Int32) -> SplitTile:
    return SplitTile(*_record(splits.by_place, place, (place, place * splits.each, splits.each)))
