"""The parameters that say which blocks each query attends to."""

from typing import NamedTuple

from ..params import Address, Int, Long


class Lists(NamedTuple):
    """The kernels' blocks have 64 or 128 keys. A caller's larger block is several of them."""

    given: Address  # [B, T, K, size]; null for all blocks from a query's first
    size: Int
    blocks: Int  # of the caller's, in a sequence
    parts: Int  # of each
    reciprocal: Long  # of `parts`
    hidden: Address  # [B, T]: keys before the query's window, fewer than `visible` or 0; or null
