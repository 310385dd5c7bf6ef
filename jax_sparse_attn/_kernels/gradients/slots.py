"""Where a slot lies in a call's arrays. params.py defines slots."""

from typing import NamedTuple

from cutlass import Int32

from ..hardware import ptx
from .params import CountPairs, PlacePairs, PlanItems, PrepareRows, RoundGradients


class Slot(NamedTuple):
    head_row: Int32  # in [B, K] flattened
    token: Int32  # in [B, T] flattened
    row: Int32  # in [B, T, K] flattened


def first_joined(p: CountPairs | PlanItems, l2_group: Int32) -> tuple[Int32, Int32]:
    """The L2 group that acts for this one, with the room of all, and how many are joined."""
    joined = ptx.load_optional(p.joined, 0, 1)
    return ptx.divide(l2_group, joined)[0] * joined, joined


def locate_slot(p: CountPairs | PlacePairs | PrepareRows | RoundGradients, slot: Int32) -> Slot:
    """Find a slot of this query chunk, given a kernel's parameters."""
    head_row, position = ptx.divide(p.first_slot + slot, p.queries)
    batch, kv_head = ptx.divide(head_row, p.kv_heads)
    token = batch * p.queries + position
    return Slot(head_row, token, token * p.kv_heads + kv_head)
