"""Asynchronous matrix products that one warp issues, with the result in tensor memory."""

from collections.abc import Sequence

from cutlass import AddressSpace, Boolean, Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from . import ptx
from .swizzle import major_mode


def pinned(address: Int32, turn: Int32) -> Int32:
    """The address, as if each turn changed it. Or ptxas would keep all its descriptors live."""
    return address + ptx.asm("shr.u32 $0, $1, 31;", turn, outputs=[Int32], pure=True)[0]


def multiply(
    result: Int32,
    a: cute.Tensor | Int32,
    b: cute.Tensor,
    rows: int,
    accumulate: Boolean | bool,
    scales: Sequence[Int32] = (),
) -> None:
    """`result` (+)= a @ b.T. `a` is a tile, or an address in tensor memory like `result`.

    NVFP4 tiles have 128 rows, and `scales` has where each one's are: four columns for 64 channels.
    """
    in_shared = isinstance(a, cute.Tensor)
    columns, depth = cute.size(b, mode=[0]), cute.size(b, mode=[1])
    source = tcgen05.OperandSource.SMEM if in_shared else tcgen05.OperandSource.TMEM
    shape, group = (rows, columns, 256 // b.element_type.width), tcgen05.CtaGroup.ONE
    majors = major_mode(a) if in_shared else OperandMajorMode.K, major_mode(b)
    dtype, form = b.element_type, (shape, group, source)
    if dtype.width == 16:
        mma = cute.make_tiled_mma(tcgen05.MmaF16BF16Op(dtype, Float32, *form, *majors))
    elif dtype.width == 8:
        mma = cute.make_tiled_mma(tcgen05.MmaF8F6F4Op(dtype, dtype, Float32, *form, *majors))
    else:
        mma = cute.make_tiled_mma(tcgen05.MmaMXF4NVF4Op(Float8E4M3FN, *form))

    def in_tensor_memory(address: Int32, like: cute.Tensor) -> cute.Tensor:
        pointer = cute.make_ptr(Float32, address, AddressSpace.tmem, assumed_align=16)
        return cute.make_tensor(cute.recast_ptr(pointer, dtype=like.element_type), like.layout)

    if in_shared:
        left = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
    else:
        left = in_tensor_memory(a, mma.make_fragment_A(mma.partition_shape_A((rows, depth))))
    right = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
    sums = in_tensor_memory(result, mma.make_fragment_C(mma.partition_shape_C(shape[:2])))
    for k in range(depth // shape[2]):
        mma.set(tcgen05.Field.ACCUMULATE, True if k else accumulate)
        for field, address in zip((tcgen05.Field.SFA, tcgen05.Field.SFB), scales, strict=False):
            first = cute.make_ptr(Float32, address + 4 * k, AddressSpace.tmem, assumed_align=16)
            mma.set(field, cute.recast_ptr(first, dtype=Float8E4M3FN))
        cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
