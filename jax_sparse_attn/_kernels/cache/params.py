"""The parameters that describe keys and values."""

from typing import Any, NamedTuple

from ..params import Address, Int, Table, make_signature, parameter_kinds

PIECE = 16  # keys in the smallest page


class Cache(NamedTuple):
    """Keys and values, flat or paged, in any format. Those that a format lacks are not read."""

    key: Address  # [rows, K, H]
    value: Address
    key_block_scales: Address  # e4m3 [rows, K, H / 16]
    value_block_scales: Address
    key_scale: Address  # one float32
    value_scale: Address
    page_table: Table  # a page for each page_size keys, as the kernels number them
    page_shift: Int  # log2(page_size); 0 for flat keys
    pages: Int  # in the pool; for flat keys, their rows


def reads_cache(signature: type) -> Any:
    """Add the parameters of `Cache`."""
    return make_signature(signature.__name__, parameter_kinds(signature) | parameter_kinds(Cache))
