"""What one step of each hot kernel is: which warps run which loop, and the work that it needs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

EXP, PRODUCT, COPY = r"MUFU\.EX2", "UTCHMMA|HGMMA", r"LDGSTS.*\.128"
CUBE, TILE_BYTES = 128**3, 2 * 128 * 128


class Step(NamedTuple):
    multiply_adds: int
    tma_bytes: int  # written to shared memory; the machine code does not say how many
    # Each loop's warps, and how many of which opcodes mark its lap. Name the rarest first.
    loops: Sequence[tuple[Sequence[int], Mapping[str, int]]]


def _forward(bits: int) -> Step:
    """256 rows and a block. TMA pads the rows of NVFP4 to those of fp8."""
    parts = 1 if bits == 16 else 2
    loops: list[tuple[Sequence[int], Mapping[str, int]]] = [
        (range(8), {"LDTM": 2 * parts, EXP: 128}),
        (range(8, 10), {"UTCBAR": 2 + parts, PRODUCT: 8 + 8 * parts}),
    ]
    if bits < 16:
        loops.append((range(12, 16), {"SYNCS.ARRIVE": 2, r"LDS\.128": 2 * bits, r"STS\.128": 32}))
    return Step(4 * CUBE, 2 * TILE_BYTES // parts, loops)


def _loss() -> Step:
    """128 pairs, a block and one of the teacher's heads."""
    heads = (range(8), {"LDTM": 1, EXP: 64, "STG|RED": 0})
    return Step(
        CUBE, 0, [heads, ([8], {"UTCBAR": 2, PRODUCT: 8}), ([10, 11], {"ARRIVES": 1, COPY: 32})]
    )


def _chunk(channels: int, *loops: tuple[Sequence[int], Mapping[str, int]]) -> Step:
    """64 heads and 32 tokens."""
    return Step(64 * 32 * channels, 0, [*loops, (range(8, 12), {"VOTE": 2, COPY: 18})])


STEPS = {
    # 128 rows and a block.
    "sm_100f/attend_backward.sm100.bfloat16.h128.b128": Step(
        5 * CUBE,
        0,
        [
            (range(8), {"STTM": 4, EXP: 64}),
            (range(8, 12), {"LDTM": 2, "REDG": 32, "MEMBAR|LDG": 0}),
            ([12], {"UTCBAR": 5, PRODUCT: 40}),
            ([14, 15], {"ARRIVES": 3, COPY: 64}),
        ],
    ),
    # 256 rows and 128 keys, in a step that changes every warp's candidates.
    "sm_100f/score_blocks.sm100.bfloat16.h128": Step(
        2 * CUBE,
        TILE_BYTES,
        [(range(16), {"LDTM": 2, "SHFL": 4}), ([16], {"UTCBAR": 3, PRODUCT: 16})],
    ),
    "sm_100f/attend_tiles.sm100.bfloat16.h128.b128": _forward(16),
    "sm_100f/attend_tiles.sm100.bfloat16.h128.b128.fp8": _forward(8),
    "sm_100f/attend_tiles.sm100.bfloat16.h128.b128.nvfp4": _forward(4),
    "sm_103a/attend_tiles.sm100.bfloat16.h128.b128": _forward(16),
    "sm_100f/index_loss.sm100.bfloat16.h128.b128.i128": _loss(),
    "sm_103a/index_loss.sm100.bfloat16.h128.b128.i128": _loss(),
    "sm_100f/attend_tokens.sm100.bfloat16.h576": _chunk(
        576 + 512, (range(4), {"LDTM": 3, EXP: 16}), ([4], {"UTCBAR": 3, PRODUCT: 24})
    ),
    "sm_100f/token_slopes.sm100.bfloat16.h576": _chunk(
        576 + 512, (range(4), {"LDTM": 2, EXP: 16}), ([4], {"UTCBAR": 2, PRODUCT: 36})
    ),
    "sm_100f/token_queries.sm100.bfloat16.h576": _chunk(
        576, (range(4), {"STSM": 2}), ([4], {"UTCBAR": 2, PRODUCT: 6})
    ),
    # Hopper's kernels can be timed, which shows how far a count is from a time.
    "sm_90a/attend_tiles.sm90.bfloat16.h128.b128": Step(
        3 * CUBE, 2 * TILE_BYTES, [(range(12), {"WARPGROUP.DEPBAR": 2, PRODUCT: 16, EXP: 64})]
    ),
    "sm_90a/attend_backward.sm90.bfloat16.h128.b128": Step(
        5 * CUBE // 2,
        0,
        [
            (range(8), {"STSM": 4, PRODUCT: 24, EXP: 32}),
            (range(8, 12), {"REDG": 16, PRODUCT: 16}),
            (range(12, 16), {"ARRIVES": 1, COPY: 16}),
        ],
    ),
    "sm_90a/score_blocks.sm90.bfloat16.h128": Step(
        3 * CUBE // 2, TILE_BYTES, [(range(12), {"WARPGROUP.DEPBAR": 1, PRODUCT: 8, "SHFL": 4})]
    ),
}
