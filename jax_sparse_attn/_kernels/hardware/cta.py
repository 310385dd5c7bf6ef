"""A CTA's start: its warps, its shared memory and its barriers."""

from typing import Any

from cutlass import Int32, Uint8, cute
from cutlass.memory import SmemAllocator

from . import ptx


class PerThread(ptx.Static):
    """The base of kernels that give each thread one small work item."""

    threads = 256
    ctas_per_sm = 0
    shared_bytes = 0

    def __init__(self, variant: Any) -> None:
        self.dtype = variant.dtype and ptx.DTYPES[variant.dtype]


WARPGROUP = 4  # warps


def warp_number() -> Int32:
    """Known to be the same in all lanes, so that what follows from it takes uniform registers."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def allocate_bytes(size: int, alignment: int) -> Int32:
    """The address of the CTA's shared memory."""
    layout = cute.make_layout(size)
    return ptx.address_of(SmemAllocator().allocate_tensor(Uint8, layout, byte_alignment=alignment))


def publish_barriers() -> None:
    """Call from all threads, once one has initialized the barriers."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
