"""Bulk copies that a tensor map describes."""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from . import ptx


def load_box(tensor_map: Int64, at: Sequence[Int32], shared: Int32, full: cute.Pointer) -> None:
    """Start a TMA load that reports its bytes to `full`. Call from one thread."""
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [$0], [$1, {ptx.operands(3, len(at))}], [$2];"
    )
    ptx.asm(text, shared, tensor_map, full.toint(), *at)


def prefetch_box(tensor_map: Int64, at: Sequence[Int32]) -> None:
    """Start bringing a box into L2. Call from one thread."""
    text = f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global [$0, {ptx.operands(1, len(at))}];"
    ptx.asm(text, tensor_map, *at)
