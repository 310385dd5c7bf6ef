"""The parameters of the kernel for the indexer's loss."""

from typing import NamedTuple

from ..gradients.params import Plan
from ..params import Address, Float, Int


class IndexLoss(NamedTuple):
    """Holds one work item's keys and walks its pairs, planned per entry with a group of 1."""

    query: Address
    key: Address
    index_query: Address  # [B, T, K, Hi]
    index_key: Address  # [rows, K, Hi]
    teacher_lse: Address  # float32 [B, T, N]
    student_lse: Address  # float32 [B, T, K]
    losses: Address  # float32 [B, T, K, top_k]; or null
    d_loss: Address  # float32 [B, T, K]; this and the sums are null unless `backward`
    query_sums: Address
    key_sums: Address  # [B, S, Hi]; if deterministic, [B, K, S, Hi]
    plan: Plan
    kv_heads: Int
    teacher_heads: Int  # G
    top_k: Int
    backward: Int
    teacher_scale_log2: Float
    student_scale_log2: Float
    scale_factor: Address
    index_scale_factor: Address
