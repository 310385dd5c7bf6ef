"""The parameters that describe keys and values."""

from typing import NamedTuple

from ..params import Address, Int, Table, TensorMap

PIECE = 16  # keys in the smallest page of prefill


class Pages(NamedTuple):
    """Each flat key is a page of its own, in its own place."""

    table: Table = None  # a page for each page_size keys, as the kernels number them; null if flat
    shift: Int = 0  # log2(page_size)
    total: Int = 2**31 - 1  # in the pool
    stride: Int = 1  # tokens in memory from a page's first to the next one's
    is_paged: Int = 0


class Heads(NamedTuple):
    """Where a head's row lies from its token's first, in tokens and then in rows."""

    tokens: Int  # for each head; 0 unless the pool is head-major
    rows: Int
    offsets: (
        Address  # int32 [2, 2]: the same pair for head 0 of the keys, and of the values; or null
    )


class FlatCache(NamedTuple):
    """16-bit keys and values without pages."""

    key_map: TensorMap
    value_map: TensorMap
    key: Address  # [tokens, token_rows, H]
    value: Address
    token_rows: Int  # K


class Cache(NamedTuple):
    """Keys and values, flat or paged, in any format. What a format lacks is null."""

    key_map: TensorMap
    value_map: TensorMap
    key: Address
    value: Address
    token_rows: Int  # K, unless they are a view of a larger pool
    heads: Heads
    key_block_scales: Address  # e4m3 [tokens, token_rows, H / 16]
    value_block_scales: Address
    key_scale: Address  # one float32
    value_scale: Address
    pages: Pages
