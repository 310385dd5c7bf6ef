"""The parameters of the combine kernel."""

from typing import NamedTuple

from ..params import Address, Int, Long


class Combine(NamedTuple):
    """Merges attention over disjoint key sets."""

    outputs: Address  # [P, rows, H]
    residuals: Address  # float32 [P, rows]
    sinks: Address  # float32 [B, N]
    output: Address
    lse: Address
    rows: Long  # B * T * N
    batch_rows: Long  # T * N
    parts: Int
    heads: Int
    row_vectors: Int  # 16-byte vectors in a row
