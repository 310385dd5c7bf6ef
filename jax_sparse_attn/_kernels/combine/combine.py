"""Merge attention results over disjoint key sets. A thread takes 16 bytes of a row at a time."""

import cutlass
from cutlass import Float32, Int64, Uint64, cute, range_constexpr

from ..attention.softmax import LOWEST, finish_row
from ..hardware import ptx
from ..variant import Variant
from .params import Combine


class Kernel:
    threads = 256
    blocks_per_sm = 4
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
        peak = Float32(-ptx.INF)
        for part in cutlass.range(p.parts, unroll=4):
            lse = ptx.load(p.residuals + 4 * (part * p.rows + row), Float32)
            peak = cute.arch.fmax(peak, ptx.select(lse == -ptx.INF, lse, Float32(LOWEST)))
            peak = cute.arch.fmax(peak, lse)

        total, sums = Float32(0), cute.make_rmem_tensor(128 // self.dtype.width, Float32)
        sums.fill(0.0)
        for part in cutlass.range(p.parts, unroll=4):
            lse = ptx.load(p.residuals + 4 * (part * p.rows + row), Float32)
            live = ~(lse == -ptx.INF)
            address = p.outputs + 16 * (part * p.rows * p.row_vectors + vector)
            values = ptx.unpack(self.dtype, ptx.stream_in_if(live, address))
            weight = ptx.select(live, ptx.exp2((lse - peak) * ptx.LOG2_E), 0.0)
            total += weight
            for i in range_constexpr(len(values)):
                sums[i] += weight * values[i]

        batch = Int64(Uint64(row) // Uint64(p.batch_rows))
        head = Int64(Uint64(row) % Uint64(p.heads))
        sink = ptx.load(p.sinks + 4 * (batch * p.heads + head), Float32)
        # Measured from the peak, so that large residuals lose no precision to the change of base.
        factor, log_total = finish_row(ptx.select(peak == -ptx.INF, peak, 0.0), total, sink - peak)
        results = [sums[i] * factor for i in range(cute.size(sums))]
        ptx.store_if(True, p.output + 16 * vector, ptx.pack(self.dtype, results))
        ptx.store_if(vector == row * p.row_vectors, p.lse + 4 * row, [peak + log_total])
