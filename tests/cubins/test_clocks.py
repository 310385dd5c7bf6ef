"""Each hot loop of the SM100 kernels stays within its budget of counted clocks."""

import functools

import pytest

import machine_code
from count_clocks import count
from hot_loops import STEPS

FORWARD = "sm_100f/attend_tiles.sm100.bfloat16.h128.b128"
# The largest count over the ideal time of the products, and the tensor cores' own count over that.
BUDGETS = {
    "sm_100f/attend_backward.sm100.bfloat16.h128.b128": (1.25, 1),
    "sm_100f/score_blocks.sm100.bfloat16.h128": (1.05, 1),
    FORWARD: (1.05, 1),
    "sm_103a/attend_tiles.sm100.bfloat16.h128.b128": (1.05, 1),
    "sm_100f/index_loss.sm100.bfloat16.h128.b128.i128": (2.0, 1),
    "sm_103a/index_loss.sm100.bfloat16.h128.b128.i128": (1.6, 1),
    "sm_100f/attend_tokens.sm100.bfloat16.h576": (2.0, 2),
    "sm_100f/token_slopes.sm100.bfloat16.h576": (1.3, 576 / 544),
    "sm_100f/token_queries.sm100.bfloat16.h576": (2.7, 2),
}


@functools.cache
def clocks(name):
    return count(name, STEPS[name])


@pytest.mark.parametrize("name", BUDGETS)
def test_budgets(name):
    assert clocks(name).ratio <= BUDGETS[name][0]
    assert clocks(name).tensor == pytest.approx(BUDGETS[name][1] * clocks(name).ideal)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_quantized_step_costs_little_more(format):
    assert clocks(f"{FORWARD}.{format}").bound <= 1.15 * clocks(FORWARD).bound


def test_a_b300s_exponentials_are_issued_faster():
    b200, b300 = clocks(FORWARD), clocks(FORWARD.replace("100f", "103a"))
    assert b300.issue < 0.85 * b200.issue


@pytest.mark.parametrize("name", [name for name in STEPS if name.startswith("sm_90a")])
def test_hoppers_products_are_all_found(name):
    assert clocks(name).tensor == clocks(name).ideal


def listing(*lines):
    """Each line is a label, or a stall count and an instruction."""
    return "\n".join(
        x if isinstance(x, str) else f"  /*0000*/ {x[1]} ; /* 0x0 */\n  /* {x[0] << 41:#018x} */"
        for x in lines
    )


LOOP = listing(
    (1, "UMOV UR4, 0x490"),
    ".L_top:",
    (2, "SYNCS.TRYWAIT P0, [UR8], R0"),
    (3, "@!P0 BRA `(.L_top)"),
    (4, "BRA.U UP0, `(.L_usual)"),
    (15, "UMOV UR5, 0x1"),
    ".L_usual:",
    (5, "MUFU.EX2 R1, R2"),
    (6, "@P1 BRA `(.L_usual)"),
    (7, "@P2 BRA `(.L_top)"),
    (1, "EXIT"),
)


def test_a_lap_skips_what_is_rare_and_repeats_inner_loops():
    code = machine_code.parse(LOOP)
    lap = machine_code.usual_lap(code, {"SYNCS": 1, "MUFU": 3})
    assert [code[i].stall for i in lap] == [2, 3, 4, 5, 6, 5, 6, 5, 6, 7]
    with pytest.raises(ValueError, match="no loop has"):
        machine_code.usual_lap(code, {"SYNCS": 1, "EXIT": 1})


def test_a_descriptor_must_be_a_constant():
    code = machine_code.parse(LOOP)
    assert machine_code.constant(code, 5, "UR4") == 0x490
    with pytest.raises(ValueError, match="R1 is computed by MUFU"):
        machine_code.constant(code, 6, "R1")
