"""The parameters that describe keys and values."""

from typing import NamedTuple

from ..params import Address, Int, Table, TensorMap

PIECE = 16  # keys in the smallest page


class Pages(NamedTuple):
    table: Table  # a page for each page_size keys, as the kernels number them; null for flat keys
    shift: Int  # log2(page_size); 0 for flat keys
    total: Int  # in the pool; for flat keys, their rows


class FlatCache(NamedTuple):
    """16-bit keys and values without pages."""

    key_map: TensorMap
    value_map: TensorMap
    key: Address  # [rows, K, H]
    value: Address
    kv_heads: Int


class Cache(NamedTuple):
    """Keys and values, flat or paged, in any format. What a format lacks is null."""

    key_map: TensorMap
    value_map: TensorMap
    key: Address
    value: Address
    kv_heads: Int
    key_block_scales: Address  # e4m3 [rows, K, H / 16]
    value_block_scales: Address
    key_scale: Address  # one float32
    value_scale: Address
    pages: Pages
