"""The parameters of the token-sparse kernels. All of them take the same.

A *work item* is one token, one group of 64 query heads and one split of the token's list, which it
walks in chunks of 32 entries.
"""

from typing import NamedTuple

from ..params import Address, Float, Int, Table

HEADS, CHUNK, VALUE_DIM = 64, 32, 512
# Between the backward kernels, for one work item and 16 entries: dS and then P, each as four
# matrices of 16 entries by 16 heads, in the order of a left operand's registers.
MATRIX_BYTES = 512
D_SCORE_BYTES = 8 * MATRIX_BYTES


def slice_channels(head_dim: int) -> int:
    """The channels of dKV that are added at a time, so that L2 holds their sums."""
    return 192 if head_dim % 192 == 0 else 128


class Tokens(NamedTuple):
    query: Address  # [B, T, N, H]
    key_value: Address  # [rows, S, H]
    token_indices: Address  # [B, T, top_k]
    top_k_lengths: Table  # [B, T]
    key_row: Table  # [B]
    sinks: Address  # float32 [B, N]
    first_slot: Int  # the query chunk's first token
    slots: Int  # its number of tokens
    queries: Int
    keys: Int
    heads: Int
    head_groups: Int
    top_k: Int
    padded_top_k: Int  # a multiple of 64
    splits: Int
    split_entries: Int  # a multiple of CHUNK
    scale: Float
    scale_log2: Float
    scale_factor: Address  # one positive float32 that multiplies both, or null
    # The forward kernel's:
    output: Address = None  # [split, B, T, N, VALUE_DIM]
    lse: Address = None  # [split, B, T, N]
    max_logits: Address = None
    # The teacher's. With `weights` it reads `lse`, and without it writes that and `max_logits`:
    weights: Address = None  # float32 [B, T, top_k], zero at first
    # The backward kernels':
    d_output: Address = None
    statistics: Address = None  # [token of the query chunk, N], from prepare_rows
    d_scores: Address = None  # [work item, padded_top_k / 16, D_SCORE_BYTES]
    d_query: Address = None
    key_sums: Address = None  # float32 [B * S, H], laid out as in hardware/fragments.py
    boosts: Address = None  # float32 [B], or null: powers of two for the gradients of scores
    row_factors: Address = None  # their inverses
