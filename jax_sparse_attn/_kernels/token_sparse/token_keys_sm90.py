"""The kernel of key_sums.py, for one warpgroup with its sums in registers."""

from cutlass import Int32, cute

from ..gradients import accumulate
from ..hardware import cta, fragments, wgmma
from .key_sums import KeySumsKernel
from .params import Tokens


class Kernel(KeySumsKernel):
    threads = 128

    @cute.jit
    def run(self, p: Tokens) -> None:
        self.walk(p, cta.allocate_bytes(self.shared_bytes, 1024), None)

    def empty_sums(self, state: None, products: Int32) -> cute.Tensor:
        return fragments.zeros(self.channels)

    def add_group(
        self, sums: cute.Tensor, left: list[Int32], right: cute.Tensor, group: Int32
    ) -> None:
        wgmma.start(sums, left, right, accumulate=True)
        wgmma.wait()

    def flush(self, p: Tokens, sums: cute.Tensor, rows: list[Int32], first_channel: Int32) -> None:
        accumulate.add_rows(p.key_sums, sums, rows, self.head_dim, first_channel, "vectors")
