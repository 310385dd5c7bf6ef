"""The comparison behind `make same-ptx` ignores names, and nothing else."""

import runpy

from support.built import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/same_ptx.py"))
PTX = ".entry {0}(.param .u32 {0}_param_0) // from {0}.py\n  add.s32 %r1, %r2, {1};"


def kernel(symbol, constant):
    return TOOL["masked"](PTX.format(symbol, constant), symbol)


def test_only_a_change_of_code_differs():
    old = {
        "moved": kernel("old_name", 1),
        "changed": kernel("old_name", 1),
        "gone": kernel("old_name", 1),
    }
    new = {
        "moved": kernel("new_name", 1),
        "changed": kernel("old_name", 2),
        "new": kernel("old_name", 1),
    }
    assert TOOL["differences"](old, new) == [
        "changed: differs, first at\n  - add.s32 %r1, %r2, 1;\n  + add.s32 %r1, %r2, 2;",
        "gone: removed",
        "new: added",
    ]
