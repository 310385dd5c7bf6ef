"""The parameters of the block-sparse backward kernel."""

from typing import NamedTuple

from ..params import Address, Float, Int, Table, TensorMap


class AttendBackward(NamedTuple):
    """Holds one work item's block, walks its pairs, and adds to the three sums."""

    key_map: TensorMap
    value_map: TensorMap
    key: Address
    value: Address
    query: Address
    d_output: Address
    statistics: Address
    query_sums: Address
    key_sums: Address
    value_sums: Address
    buckets: Table
    l2_groups: Table
    work_items: Table
    pairs: Table
    l2_group_count: Int
    l2_group_work_items: Int
    kv_heads: Int
    group: Int
    deterministic: Int
    has_sinks: Int
    scale_log2: Float
    scale_factor: Address
