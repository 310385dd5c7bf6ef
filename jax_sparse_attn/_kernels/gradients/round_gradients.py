"""Turn float32 sums into a gradient. One thread takes 16 channels of a row."""

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute, range_constexpr

from ..hardware import ptx
from ..hardware.cta import PerThread
from .params import RoundGradients
from .slots import locate_slot


class Kernel(PerThread):
    @cute.jit
    def add_parts(
        self, p: RoundGradients, total: cute.Tensor, at: tuple[Int32, ...], dtype: Constexpr
    ) -> None:
        (slot, head, vector), size = at, dtype.width // 8
        byte = 4 * size * vector  # among those that one thread wrote of the row
        for entry in cutlass.range(slot * p.parts, (slot + 1) * p.parts, unroll=2):
            place = ptx.address_of(p.places, 2 * entry)
            present = ptx.load_if(p.deterministic != 0, place, Int32(0)) >= 0
            source = entry * p.group + head
            line = p.sums + Int64(source >> 1) * (2 * size * p.head_dim) + 128 * (byte >> 4)
            first = line + 64 * (source & 1) + (byte & 15)
            for quad in range_constexpr(4):
                values = ptx.unpack(dtype, ptx.load_words_if(present, first + 16 * quad, size))
                for i in range_constexpr(4):
                    total[i // 2 * 8 + 2 * quad + i % 2] += values[i]

    @cute.jit
    def run(self, p: RoundGradients) -> None:
        row, vector = ptx.divide(ptx.thread_in_grid(), p.head_dim >> 4)
        slot, head = ptx.divide(row, p.group)
        if slot < p.slots:
            total = cute.make_rmem_tensor(16, Float32)
            total.fill(0.0)
            if p.rounded_sums != 0:
                self.add_parts(p, total, (slot, head, vector), BFloat16)
            else:
                self.add_parts(p, total, (slot, head, vector), Float32)
            where = locate_slot(p, slot)
            scale = p.scale * ptx.load_factor(p.scale_factor)
            scale *= ptx.load_factor(p.row_factors, ptx.divide(where.head_row, p.kv_heads)[0])
            words = ptx.pack(self.dtype, [total[i] * scale for i in range(16)])
            target = Int64(where.row * p.group + head) * p.head_dim + 16 * vector
            address = p.gradient + self.dtype.width // 8 * target
            for i in range_constexpr(0, len(words), 4):
                ptx.store_if(True, address + 4 * i, words[i : i + 4])
