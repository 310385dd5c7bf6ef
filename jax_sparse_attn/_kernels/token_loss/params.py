"""The parameters of the kernels that score listed tokens. Both take the same."""

from typing import NamedTuple

from ..params import Address, Int, Table

MAX_HEADS = 64


class Entries(NamedTuple):
    """A CTA takes one query."""

    query: Address  # [B, T, J, D]
    key: Address  # [rows, S, D]
    weights: Address  # float32 [B, T, J]
    token_indices: Address  # [B, T, top_k]: within [0, S), or -1
    top_k_lengths: Table  # [B, T]
    key_row: Table  # [B]
    queries: Int
    keys: Int
    heads: Int
    top_k: Int
    scores: Address = None  # float32 [B, T, top_k], zero at first
    # For the gradients, all in float32:
    d_scores: Address = None
    factors: Address = None  # [B, T], or null: they multiply the queries' and the keys' gradients
    d_query: Address = None
    d_weights: Address = None
    key_sums: Address = None  # [B * S, D], laid out as in hardware/fragments.py
