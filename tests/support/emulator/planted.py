"""Faults to plant in our own kernel. `python -m support.emulator.planted NAME` runs one."""

import re
import sys

import jax
import numpy as np

from support import oracle
from support.backends import EMULATED
from support.cases import make_case
from support.emulator import TENSOR_CORE, Schedule, emulate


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


def _commit_from_another_thread(ptx):
    """Which then covers none of the products."""
    other = r"{ .reg .b32 _l; mov.u32 _l, %laneid; setp.eq.u32 p, _l, 31; } \1"
    return re.sub(r"elect\.sync _\|p, -1; (@p tcgen05\.commit)", other, ptx)


def _race_with_a_narrower_product(ptx):
    """Before the first product, add one of 8 columns. In order, the real one overwrites it."""
    pattern = r"(tcgen05\.mma\S*) (\[%r\d+\]), (%rd\d+), (%rd\d+), (%r\d+),([^;]*;)"
    narrow = r".reg .b32 _n; and.b32 _n, \5, 0xFF81FFFF; or.b32 _n, _n, 0x20000;"
    return re.sub(pattern, rf"{{ {narrow} \1 \2, \3, \3, _n,\6 }} \g<0>", ptx, count=1)


def _without(instruction):
    return lambda ptx: re.sub(rf"{re.escape(instruction)}[^;]*;", "", ptx)


_SLOW, _REORDERED = Schedule(TENSOR_CORE, timeout_ms=8000), Schedule(timeout_ms=8000, reorder=True)
_WRONG = "wrong result|sm100 fault: "
# name: (the change to attend_tiles, the schedule, what the run must say)
FAULTS = {
    "none": (lambda ptx: ptx, _SLOW, "right"),
    "wrong-stride": (_flip_descriptor_bit(35), _SLOW, f"{_WRONG}operand outside"),
    "wrong-descriptor-version": (_flip_descriptor_bit(46), _SLOW, "bad shared-memory descriptor"),
    "dropped-wait": (_drop_wait_before("tcgen05.ld"), _SLOW, f"{_WRONG}.* timed out"),
    "leak": (_without("tcgen05.dealloc"), _SLOW, "tensor memory leaked"),
    "load-not-waited-for": (_without("tcgen05.wait::ld"), _SLOW, "wrong result"),
    "commit-from-another-thread": (_commit_from_another_thread, _REORDERED, _WRONG),
    "race-in-order": (_race_with_a_narrower_product, _SLOW, "right"),
    "race-reordered": (_race_with_a_narrower_product, _REORDERED, "wrong result"),
}


def main(name):
    def edit(variant, ptx):
        return FAULTS[name][0](ptx) if variant.kernel == "attend_tiles" else ptx

    case = make_case(group=16, indices=np.arange(4))
    with emulate(FAULTS[name][1], edit):
        results = jax.block_until_ready(EMULATED[0].run(case))
    try:
        oracle.assert_right(results, case)
    except AssertionError as error:
        sys.exit(f"wrong result: {error}")
    print("right")


if __name__ == "__main__":
    main(sys.argv[1])
