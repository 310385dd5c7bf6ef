"""The parameters that divide keys among CTAs."""

from typing import NamedTuple

from ..params import Address, Int, Long, Table, reciprocal

RECORD_BYTES = 16
LONG = 16  # times `least_keys` are left in a split before there is another wave


class Splits(NamedTuple):
    """The tables of plan_splits, or null where every tile has `each` splits.

    A tile's *place* is its number; with `lengths`, its number among the tiles that have splits.
    Both tables end with records whose tile is -1.
    """

    by_number: Address = None  # [split]: its tile, its number there, their count, and the place
    by_place: Address = None  # [place]: the tile, its first split, and their count
    lengths: Address = None  # [B, T], or null: tile i is this many tokens from token i on
    each: Int = 1
    reciprocal: Long = reciprocal(1)


class PlanSplits(NamedTuple):
    """One CTA does it. Without `lengths`, a tile is `tile_rows` of a batch row's [T, heads]."""

    splits: Splits
    key_start: Table
    visible: Table
    first_tile: Int
    tiles: Int
    row_tiles: Int
    tile_rows: Int
    queries: Int
    heads: Int
    most_keys: Int  # that a query attends to
    least_keys: Int  # in a split
    fewest: Int  # splits, for a tile whose tokens see no keys
    most: Int  # splits for a tile
    wave: Int  # splits that run at once
    waves: Int  # at most
    records: Int  # in `by_number`
    places: Int
