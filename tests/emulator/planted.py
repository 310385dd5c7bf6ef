"""Faults to plant in our own kernel. `python -m emulator.planted NAME` runs one, or "none"."""

import re
import sys

import jax
import numpy as np

import oracle
from backends import EMULATED
from cases import make_case

from . import TENSOR_CORE, Schedule, emulate


def _flip_descriptor_bit(bit):
    """Change the high word of every shared-memory descriptor for the keys and values."""

    def edit(ptx):
        pattern = r"(tcgen05\.mma\S* \[%r\d+\], \S+, )(%rd\d+)(,[^;]*;)"
        changed = rf"{{ .reg .b64 _wrong; xor.b64 _wrong, \2, {1 << bit}; \1_wrong\3 }}"
        return re.sub(pattern, changed, ptx)

    return edit


def _drop_wait_before(instruction):
    """Make the last barrier wait before the first such instruction pass at once."""

    def edit(ptx):
        waits = list(
            re.finditer(r"mbarrier\.try_wait\S* (\w+),[^;]*;", ptx[: ptx.index(instruction)])
        )
        return (
            f"{ptx[: waits[-1].start()]}setp.eq.u32 {waits[-1][1]}, 0, 0;{ptx[waits[-1].end() :]}"
        )

    return edit


# name: (the change to attend_tiles, what the failure must say)
FAULTS = {
    "none": (lambda ptx: ptx, "right"),
    "wrong-stride": (_flip_descriptor_bit(35), "wrong result|sm100 fault: operand outside"),
    "wrong-descriptor-version": (_flip_descriptor_bit(46), "sm100 fault: bad shared-memory desc"),
    "dropped-wait": (_drop_wait_before("tcgen05.ld"), "wrong result|sm100 fault: .* timed out"),
    "leak": (lambda ptx: re.sub(r"tcgen05\.dealloc[^;]*;", "", ptx), "tensor memory leaked"),
}


def main(name):
    def edit(variant, ptx):
        return FAULTS[name][0](ptx) if variant.kernel == "attend_tiles" else ptx

    case = make_case(group=16, indices=np.arange(4))
    with emulate(Schedule(TENSOR_CORE, timeout_ms=8000), edit):
        results = jax.block_until_ready(EMULATED[0].run(case))
    try:
        oracle.assert_right(results, case)
    except AssertionError as error:
        sys.exit(f"wrong result: {error}")
    print("right")


if __name__ == "__main__":
    main(sys.argv[1])
