"""Products for SM100 from another compiler, Triton's Gluon, to calibrate the model against."""

import functools
import re
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell

_SHARED_COMMIT = r"{ .reg .b32 _at; cvt.u32.u64 _at, \3; \1 \2.shared::cluster.b64 [_at]; }"


class Product(NamedTuple):
    """[M, K] @ [K, N], in instructions of `columns` columns."""

    M: int
    N: int
    K: int
    columns: int
    load_shape: str = "16x256b"
    store_shape: str = ""  # if given, A is in tensor memory
    a_mn_major: bool = False
    b_mn_major: bool = False
    narrow: bool = False  # e4m3, not bfloat16


class ScaledProduct(NamedTuple):
    """[M, K] @ [N, K].T, both in NVFP4."""

    M: int
    N: int
    K: int
    load_shape: str = "16x256b"


@gluon.jit
def _indices(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))
    return row[:, None] * columns + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _to_shared(pointer, rows: gl.constexpr, columns: gl.constexpr, transposed: gl.constexpr):
    dtype: gl.constexpr = pointer.dtype.element_ty
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(
        128, dtype.primitive_bitwidth, rank=2, transposed=transposed
    )
    values = gl.load(pointer + _indices(rows, columns, plain))
    return gl.allocate_shared_memory(dtype, [rows, columns], swizzled, values)


@gluon.jit
def _new_barrier():
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    return done


@gluon.jit
def _write_sums(
    d, sums, done, M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr, load_shape: gl.constexpr
):
    blackwell.tcgen05_commit(done)
    blackwell.mbarrier.wait(done, phase=0)
    loaded: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (M, N), layout, 4, load_shape)
    gl.store(d + _indices(M, N, loaded), sums.load(loaded))


@gluon.jit
def product(
    a, b, d, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, columns: gl.constexpr,
    load_shape: gl.constexpr, store_shape: gl.constexpr,
    a_mn_major: gl.constexpr, b_mn_major: gl.constexpr, narrow: gl.constexpr,
):  # fmt: skip
    right = _to_shared(b, K, N, not b_mn_major)
    if store_shape == "":
        left = _to_shared(a, M, K, a_mn_major)
    else:
        packed: gl.constexpr = blackwell.TensorMemoryLayout([M, K], col_stride=1)
        held: gl.constexpr = blackwell.get_tmem_reg_layout(
            gl.bfloat16, (M, K), packed, 4, store_shape
        )
        values = gl.load(a + _indices(M, K, held))
        left = blackwell.allocate_tensor_memory(gl.bfloat16, [M, K], packed, values)
    layout: gl.constexpr = blackwell.TensorMemoryLayout([M, columns], col_stride=1)
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, N], layout)
    done = _new_barrier()
    blackwell.tcgen05_mma(left, right, sums, use_acc=False)
    _write_sums(d, sums, done, M, N, layout, load_shape)


@gluon.jit
def _scales(pointer, rows: gl.constexpr, columns: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout()
    held: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float8e4nv, (rows, columns), layout, 4)
    values = gl.load(pointer + _indices(rows, columns, held))
    return blackwell.allocate_tensor_memory(gl.float8e4nv, [rows, columns], layout, values)


@gluon.jit
def scaled_product(
    a, b, a_scales, b_scales, d, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr,
    load_shape: gl.constexpr,
):  # fmt: skip
    left, right = _to_shared(a, M, K // 2, False), _to_shared(b, N, K // 2, False).permute((1, 0))
    left_scales, right_scales = _scales(a_scales, M, K // 16), _scales(b_scales, N, K // 16)
    layout: gl.constexpr = blackwell.TensorMemoryLayout([M, N], col_stride=1)
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, N], layout)
    done = _new_barrier()
    blackwell.tcgen05_mma_scaled(
        left, right, sums, left_scales, right_scales, "e2m1", "e2m1", use_acc=False
    )
    _write_sums(d, sums, done, M, N, layout, load_shape)


@functools.cache
def compile_product(case):
    """Return the PTX, as `rewrite` takes it, and the bytes of shared memory. Needs no GPU."""
    if is_scaled := isinstance(case, ScaledProduct):
        pointers = {"a": "*u8", "b": "*u8", "a_scales": "*fp8e4nv", "b_scales": "*fp8e4nv"}
    else:
        pointers = dict.fromkeys("ab", "*fp8e4nv" if case.narrow else "*bf16")
    pointers["d"], function = "*fp32", scaled_product if is_scaled else product
    signature = pointers | dict.fromkeys(case._fields, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = GluonASTSource(function, signature, case._asdict(), aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_warps": 4})
    ptx = kernel.asm["ptx"].partition("\t.section\t.debug")[0]
    ptx = re.sub(r"^\s*\.(loc|file)\s.*", "", ptx, flags=re.M)
    # Triton names no state space here, but passes a shared address, widened to 64 bits.
    commit = r"(tcgen05\.commit\S*one)\.b64 \[(%rd\d+)\];"
    ptx = re.sub(r"(@%p\d+) " + commit, _SHARED_COMMIT, ptx)
    return re.sub(r"(\.reqntid \d+)\s", r"\1, 1, 1\n", ptx), kernel.metadata.shared
