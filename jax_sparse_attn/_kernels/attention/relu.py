"""The activation of DeepSeek's index scores."""

from cutlass import Float32

from ..hardware import ptx


def relu(value: Float32) -> Float32:
    """It keeps NaN."""
    return ptx.asm("max.NaN.f32 $0, $1, 0.0;", value, outputs=[Float32], pure=True)[0]
