"""Each query row's statistics. Eight threads take one row.

A weight is 2 ** (score * scale_log2 + bias), and the output is the weighted values times the share
that the sink leaves. A score's gradient is weight * (share * d_output . value - delta).
"""

import cutlass
from cutlass import Float32, Int64, cute, range_constexpr

from ..attention import softmax
from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import STATISTICS_BYTES, L2Group, PrepareRows
from .slots import locate_slot


class Kernel(PerThread):
    @cute.jit
    def run(self, p: PrepareRows) -> None:
        row, part = ptx.divide(ptx.thread_in_grid(), 8)
        slot, head = ptx.divide(row, p.group)
        inside, where = slot < p.slots, locate_slot(p, slot)
        source, delta = Int64(where.row * p.group + head), Float32(0)
        for first in cutlass.range(8 * part, p.head_dim, 64, unroll=2):
            offset = 2 * (source * p.head_dim + first)
            output, d_output = [
                ptx.unpack(self.dtype, ptx.load_words_if(inside, array + offset))
                for array in (p.output, p.d_output)
            ]
            for i in range_constexpr(8):
                delta += output[i] * d_output[i]
        for i in range_constexpr(3):
            delta += cute.arch.shuffle_sync_bfly(delta, 1 << i)
        if inside & (part == 0):
            lse, d_lse = [ptx.load(array + 4 * source, Float32) for array in (p.lse, p.d_lse)]
            sink = ptx.load(p.sinks + 4 * Int64(where.head_row * p.group + head), Float32)
            share = 1.0 / (1.0 + ptx.exp2((sink - lse) * ptx.LOG2_E))
            boost = ptx.load_factor(p.boosts, ptx.divide(where.head_row, p.kv_heads)[0])
            statistics = [-lse * ptx.LOG2_E, (share * delta - d_lse) * boost, share]
            for i in range_constexpr(3):
                address = p.statistics + STATISTICS_BYTES * Int64(row) + 4 * i
                ptx.store_if(True, address, [statistics[i]])
            large = softmax.is_large(statistics[0]) & (lse != -ptx.INF) & (p.l2_groups != 0)
            ptx.store_if(large, p.l2_groups + 4 * L2Group.HAS_LARGE, [1])
