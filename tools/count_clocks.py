"""Count the clocks that one step of each hot loop needs from each unit of an SM.

The counts come from the installed machine code and the units' peak rates. The largest is a lower
bound on a step's time, and no speed: latencies, L2 and memory are not in it.
"""

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple

import machine_code
from hot_loops import STEPS, Step
from jax_sparse_attn._cuda.runtime.installed import KERNELS
from machine_code import Instruction

# For one SM and clock.
MULTIPLY_ADDS = {"sm_90a": 2048, "sm_100f": 4096, "sm_103a": 4096}
EXPONENTIALS = {"sm_90a": 16, "sm_100f": 16, "sm_103a": 32}
SHARED_BYTES, SCHEDULERS = 128, 4


class Clocks(NamedTuple):
    ideal: float  # of the products that the step needs, at the full rate
    tensor: float
    exponentials: float
    shared: float
    issue: float  # the slowest warp's stall counts, or the fullest scheduler's instructions

    @property
    def bound(self) -> float:
        return max(self[1:])

    @property
    def ratio(self) -> float:
        return self.bound / self.ideal


def _product(code: Sequence[Instruction], index: int) -> tuple[float, float]:
    """One warp's multiply-adds, with idle lanes, and its operands' bytes in shared memory."""
    op, operands = code[index][:2]
    if op.startswith("UTCHMMA"):
        [register] = re.findall(r"idesc\[(\w+)\]", " ".join(operands))
        descriptor = machine_code.constant(code, index, register)
        rows, columns = 16 * (descriptor >> 24 & 31), 8 * (descriptor >> 17 & 63)
        return 128 * columns * 16, 32 * (columns + rows * operands[0].startswith("gdesc"))
    if shape := re.match(r"HGMMA\.64x(\d+)x16", op):
        columns = int(shape[1])
        return 16 * columns * 16, 8 * (columns + 64 * operands[1].startswith("gdesc"))
    return 0, 0


def _shared_bytes(op: str) -> int:
    """Narrower accesses are broadcasts here, or of one word, and take one clock."""
    if re.match(r"(LDS|STS|LDGSTS)\b.*\.128|(LD|ST)SM\.16\.M\w+\.4", op):
        return 512
    return 128 if re.match(r"(LDS|STS|LDGSTS|LDSM|STSM|SHFL|MOVM)\b", op) else 0


def count(name: str, step: Step) -> Clocks:
    [kernel] = [kernel for variant, kernel in KERNELS.items() if variant.name == name]
    code, arch = machine_code.read(kernel.path), kernel.variant.arch
    multiply_adds, exponentials, shared, slowest = 0.0, 0, float(step.tma_bytes), 0
    issued = [0] * SCHEDULERS
    for warps, marks in step.loops:
        lap = machine_code.usual_lap(code, marks)
        for products, operand_bytes in (_product(code, index) for index in lap):
            multiply_adds += len(warps) * products
            shared += len(warps) * operand_bytes
        shared += len(warps) * sum(_shared_bytes(code[index].op) for index in lap)
        exponentials += 32 * len(warps) * sum(code[index].op.startswith("MUFU") for index in lap)
        slowest = max(slowest, sum(code[index].stall for index in lap))
        for warp in warps:
            issued[warp % SCHEDULERS] += len(lap)
    return Clocks(
        step.multiply_adds / MULTIPLY_ADDS[arch],
        multiply_adds / MULTIPLY_ADDS[arch],
        exponentials / EXPONENTIALS[arch],
        shared / SHARED_BYTES,
        max(slowest, *issued),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    pattern = parser.parse_args().filter
    print(f"{'':56}{''.join(f'{field:>13}' for field in Clocks._fields)}  bound / ideal")
    for name, step in STEPS.items():
        if re.search(pattern, name):
            clocks = count(name, step)
            print(f"{name:56}{''.join(f'{x:13.0f}' for x in clocks)}{clocks.ratio:15.2f}")


if __name__ == "__main__":
    main()
