"""The end of an online softmax step with SM100's arithmetic, which takes two floats at once."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, cute

from ..hardware import ptx
from ..hardware.fragments import HALVES
from .online_softmax import add_sums, biases_of
from .products_sm100 import TensorRows

Pair = Sequence[Float32]


def _packed(operation: str, *pairs: Pair) -> list[Float32]:
    names = [f"x{i + 1}" for i in range(len(pairs))]
    packs = " ".join(f"mov.b64 {x}, {ptx.operands(2 + 2 * i, 2)};" for i, x in enumerate(names))
    compute = f"{operation}.rn.f32x2 x0, {', '.join(names)};"
    text = f"{{ .reg .b64 x<4>; {packs} {compute} mov.b64 {{$0, $1}}, x0; }}"
    return ptx.asm(text, *(x for pair in pairs for x in pair), outputs=[Float32] * 2, pure=True)


def exponentiate(
    scores: cute.Tensor, scale_log2: Float32, biases: Pair, columns: range, dtype: type
) -> tuple[list[Int32], list[Float32]]:
    """Some columns' weights as a left operand, and this thread's sum of each row."""
    words: list[Int32] = []
    sums: dict[int, Pair] = {}
    for i in range(columns.start // 2, columns.stop // 2, 2):
        half = i // 2 % 2
        exponents = _packed("fma", (scores[i], scores[i + 1]), [scale_log2] * 2, [biases[half]] * 2)
        weights = [ptx.exp2(exponent) for exponent in exponents]
        sums[half] = _packed("add", sums[half], weights) if half in sums else weights
        words += ptx.pack(dtype, weights)
    return words, [sums[half][0] + sums[half][1] for half in HALVES]


def weigh_columns(
    rows: TensorRows,
    scores: cute.Tensor,
    wanted: Sequence[Boolean],
    scale_log2: Float32,
    columns: range,
    dtype: type,
) -> list[Int32]:
    """`online_softmax.weigh` for some columns. Returns their weights as a left operand."""
    words, row_sums = exponentiate(scores, scale_log2, biases_of(rows, wanted), columns, dtype)
    add_sums(rows, row_sums)
    return words
