"""Merge attention results over disjoint key sets. A thread takes 16 bytes of a row at a time."""

import cutlass
from cutlass import Float32, Int64, Uint64, cute, range_constexpr

from ..attention.softmax import LOWEST, finish_row
from ..hardware import ptx
from ..variant import Variant
from .params import Combine


class Kernel:
    threads = 256
    ctas_per_sm = 4
    shared_bytes = 0

    def __init__(self, variant: Variant) -> None:
        assert variant.dtype
        self.dtype = ptx.DTYPES[variant.dtype]

    @cute.jit
    def run(self, p: Combine) -> None:
        vector = Int64(ptx.thread_in_grid())
        while vector < p.rows * p.row_vectors:
            self.combine_vector(p, vector)
            vector += cute.arch.grid_dim()[0] * self.threads

    @cute.jit
    def combine_vector(self, p: Combine, vector: Int64) -> None:
        row = Int64(Uint64(vector) // Uint64(p.row_vectors))
        row_max = Float32(-ptx.INF)
        for part in cutlass.range(p.parts, unroll=4):
            lse = ptx.load(p.residuals + 4 * (part * p.rows + row), Float32)
            row_max = cute.arch.fmax(row_max, ptx.select(lse == -ptx.INF, lse, Float32(LOWEST)))
            row_max = cute.arch.fmax(row_max, lse)

        row_sum, acc_o = Float32(0), cute.make_rmem_tensor(128 // self.dtype.width, Float32)
        acc_o.fill(0.0)
        for part in cutlass.range(p.parts, unroll=4):
            lse = ptx.load(p.residuals + 4 * (part * p.rows + row), Float32)
            live = ~(lse == -ptx.INF)
            address = p.outputs + 16 * (part * p.rows * p.row_vectors + vector)
            values = ptx.unpack(self.dtype, ptx.stream_in_if(live, address))
            weight = ptx.select(live, ptx.exp2((lse - row_max) * ptx.LOG2_E), 0.0)
            row_sum += weight
            for i in range_constexpr(len(values)):
                acc_o[i] += weight * values[i]

        batch = Int64(Uint64(row) // Uint64(p.batch_rows))
        head = Int64(Uint64(row) % Uint64(p.heads))
        sink = ptx.load(p.sinks + 4 * (batch * p.heads + head), Float32)
        # Measured from the max, so that large residuals lose no precision to the change of base.
        factor, log_row_sum = finish_row(
            ptx.select(row_max == -ptx.INF, row_max, 0.0), row_sum, sink - row_max
        )
        results = [acc_o[i] * factor for i in range(cute.size(acc_o))]
        ptx.store_if(True, p.output + 16 * vector, ptx.pack(self.dtype, results))
        ptx.store_if(vector == row * p.row_vectors, p.lse + 4 * row, [row_max + log_row_sum])
