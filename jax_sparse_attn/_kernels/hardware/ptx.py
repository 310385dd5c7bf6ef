"""Single instructions that the DSL lacks, and small arithmetic helpers, for every architecture."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import AddressSpace, BFloat16, Boolean, Float16, Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

INF, NAN = float("inf"), float("nan")
LOG2_E = 1.4426950408889634
DTYPES = {"bfloat16": BFloat16, "float16": Float16, "float32": Float32}
SUFFIXES = {BFloat16: "bf16", Float16: "f16"}
_CONSTRAINTS = {Int32: "r", cutlass.Uint32: "r", Int64: "l", Float32: "f"}


class Static:
    """Marks an object of compile-time choices, so that run-time control flow may use it."""

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "Static":
        return self


def struct_bytes(struct: Any) -> int:
    """The size of a `cute.struct`, whose methods a type checker cannot see."""
    return struct.size_in_bytes()


def asm(text: str, *inputs: Any, outputs: Sequence[Any] = (), pure: bool = False) -> list[Any]:
    """Inline PTX. `$0`, `$1`, ... name the outputs and then the inputs."""
    values = [Int32(x) if isinstance(x, int | Boolean) else cutlass.as_numeric(x) for x in inputs]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in outputs]
    constraints += [_CONSTRAINTS[type(value)] for value in values]
    types = [kind.mlir_type for kind in outputs]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    result = llvm.inline_asm(
        packed,
        [value.ir_value() for value in values],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [outputs[0](result)]
    return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(outputs)]


def operands(first: int, count: int) -> str:
    """A vector operand for `asm`, such as `{$0, $1}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def keep(*values: Any) -> None:
    """Count as a use of the values here, at no cost."""
    asm("", *values)


def thread_in_grid() -> Int32:
    return cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]


def fresh(register: str) -> Int32:
    """A special register, read anew so that what follows from it is not held across a loop."""
    return asm(f"mov.u32 $0, %{register};", outputs=[Int32])[0]


def table(address: Int64) -> cute.Tensor:
    """View global memory as a list of int32."""
    pointer = cute.make_ptr(Int32, address, AddressSpace.gmem, assumed_align=4)
    return cute.make_tensor(pointer, cute.make_layout(2**31 - 1))


def address_of(tensor: cute.Tensor, index: Any = 0) -> Int32 | Int64:
    """An element's address: 32 bits in shared memory, 64 in global memory."""
    return (tensor.iterator + index).toint()


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A branch-free choice. One of the values may be a Python number."""
    kind = type(cutlass.as_numeric(if_false if isinstance(if_true, int | float) else if_true))
    return kind(cutlass.select_(Boolean(condition), kind(if_true), kind(if_false)))


def divide(a: Any, b: Any) -> tuple[Int32, Int32]:
    """Quotient and remainder of values that are not negative, without sign corrections."""
    quotient = Int32(cutlass.Uint32(a) // cutlass.Uint32(b))
    return quotient, a - quotient * b


def divide_by(a: Int32, reciprocal: Int64) -> Int32:
    """A quotient in a few instructions, given `reciprocal` of params.py."""
    shifted = Int64(cutlass.Uint32(a)) << 2
    return Int32(asm("mul.hi.u64 $0, $1, $2;", shifted, reciprocal, outputs=[Int64], pure=True)[0])


def step_address(address: Int64, count: Int32, size: int) -> Int64:
    """`address + count * size`, opaque so that a series of them is not hoisted into registers."""
    return asm(f"mad.wide.s32 $0, $2, {size}, $1;", address, count, outputs=[Int64])[0]


def load(address: Int64, kind: type = Int32, width: str = "b32") -> Any:
    """Read up to 32 bits that no thread of this kernel writes."""
    return asm(f"ld.global.nc.{width} $0, [$1];", address, outputs=[kind], pure=True)[0]


def load_if(
    condition: Any, address: Int64, default: Any, kind: str = "b32", pure: bool = False
) -> Any:
    """Read up to 32 bits, or give `default` without touching memory. `pure` is as for `load`."""
    read = f"mov.b32 $0, $3; @p ld.global{'.nc' * pure}.{kind} $0, [$2];"
    text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; {read} }}"
    return asm(text, condition, address, default, outputs=[type(default)], pure=pure)[0]


def load_optional(array: Int64, index: Int32 | int, default: Any = 0) -> Int32:
    """One of an operand's int32 values, or `default` if its address is null."""
    return load_if(array != 0, array + 4 * Int64(index), Int32(default), pure=True)


def load_factor(address: Int64, index: Int32 | int = 0) -> Float32:
    """One of some float32 values, or 1 if their address is null."""
    return load_if(address != 0, address + 4 * Int64(index), Float32(1))


def times_factor(value: Float32, address: Int64) -> Float32:
    """The same in all lanes, so that the product can stay in a uniform register."""
    product = value * load_factor(address)
    return cute.arch.make_warp_uniform(product.bitcast(Int32)).bitcast(Float32)


def load_words_if(condition: Any, address: Int64, count: int = 4, hint: str = "") -> list[Int32]:
    """Read one, two or four words, or give zeros without touching memory."""
    clear = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    read = f"@p ld.global{hint}{_vector(count)}.b32 {operands(0, count)}, [${count + 1}];"
    text = f"{{ .reg .pred p; setp.ne.b32 p, ${count}, 0; {clear} {read} }}"
    return asm(text, condition, address, outputs=[Int32] * count)


def stream_in_if(condition: Any, address: Int64) -> list[Int32]:
    """Read 16 bytes once, which this kernel does not write; or give zeros without reading."""
    return load_words_if(condition, address, hint=".nc.L1::no_allocate")


def store_if(condition: Any, address: Int64, words: Sequence[Any], hint: str = "") -> None:
    """Write one, two or four 32-bit values. The hint ".cs" marks them as first to leave L2."""
    write = f"@p st.global{hint}{_vector(len(words))}.b32 [$1], {operands(2, len(words))};"
    asm(f"{{ .reg .pred p; setp.ne.b32 p, $0, 0; {write} }}", condition, address, *words)


def add(address: Int64, values: Sequence[Float32], vectors: bool) -> None:
    """Add four values to global memory atomically. `vectors` needs sm_90 or later."""
    scalars = " ".join(f"red.global.add.f32 [$0 + {4 * i}], ${1 + i};" for i in range(4))
    asm(f"red.global.add.v4.f32 [$0], {operands(1, 4)};" if vectors else scalars, address, *values)


def load_shared(address: Int32, count: int = 1, kind: type = Int32) -> list[Any]:
    """Read one, two or four 32-bit values."""
    text = f"ld.shared{_vector(count)}.b32 {operands(0, count)}, [${count}];"
    return asm(text, address, outputs=[kind] * count)


def store_shared(address: Int32, words: Sequence[Any]) -> None:
    asm(f"st.shared{_vector(len(words))}.b32 [$0], {operands(1, len(words))};", address, *words)


def store_shared_if(condition: Any, address: Int32, word: Int32) -> None:
    text = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.shared.b32 [$1], $2; }"
    asm(text, condition, address, word)


def fence_async_proxy() -> None:
    """Let TMA and the tensor cores see what threads have written to shared memory."""
    cute.arch.fence_view_async_shared()


def copy_async_if(
    condition: Any, shared: Int32, source: Int64, size: int = 16, hint: str = ""
) -> None:
    """Start a copy of 4, 8 or 16 bytes to shared memory, or write zeros without reading."""
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{hint} [$1], [$2], {size}, p;"
    asm(f"{{ .reg .pred p; setp.eq.b32 p, $0, 0; {copy} }}", condition, shared, source)


def copy_with_priority_if(condition: Any, shared: Int32, source: Int64, priority: str) -> None:
    """`copy_async_if` for 16 bytes, with a priority for leaving L2 such as "evict_first"."""
    copy = "cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, p, policy;"
    policy = f".reg .b64 policy; createpolicy.fractional.L2::{priority}.b64 policy;"
    asm(f"{{ .reg .pred p; {policy} setp.eq.b32 p, $0, 0; {copy} }}", condition, shared, source)


def prefetch_if(condition: Any, address: Int64) -> None:
    """Start bringing a line into L2."""
    asm("{ .reg .pred p; setp.ne.b32 p, $0, 0; @p prefetch.global.L2 [$1]; }", condition, address)


def load_matrices(shared: Int32, transposed: bool = False) -> list[Int32]:
    """ldmatrix of four 8 x 8 matrices; lanes 8i to 8i + 7 name the rows of matrix i."""
    text = (
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {operands(0, 4)}, [$4];"
    )
    return asm(text, shared, outputs=[Int32] * 4)


def store_matrices(shared: Int32, words: Sequence[Int32]) -> None:
    """The inverse of `load_matrices`, from sm_90 on."""
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};", shared, *words)


def rounded_product(a: Float32, b: Float32) -> Float32:
    """Never fused with an addition."""
    return asm("mul.rn.f32 $0, $1, $2;", a, b, outputs=[Float32], pure=True)[0]


def reciprocal(x: Float32) -> Float32:
    """Approximate, but over the whole range of float32."""
    return asm("rcp.approx.f32 $0, $1;", x, outputs=[Float32], pure=True)[0]


def exp2(x: Float32) -> Float32:
    return asm("ex2.approx.ftz.f32 $0, $1;", x, outputs=[Float32], pure=True)[0]


def log2(x: Float32) -> Float32:
    return asm("lg2.approx.ftz.f32 $0, $1;", x, outputs=[Float32], pure=True)[0]


def pack(dtype: type, values: Sequence[Float32]) -> list[Int32]:
    """Round to `dtype` and return the bits, in memory order, as 32-bit words."""
    if dtype is Float32:
        return [value.bitcast(Int32) for value in values]
    text = f"cvt.rn.{SUFFIXES[dtype]}x2.f32 $0, $2, $1;"
    pairs = zip(values[::2], values[1::2], strict=True)
    return [asm(text, *pair, outputs=[Int32], pure=True)[0] for pair in pairs]


def unpack(dtype: type, words: Sequence[Int32]) -> list[Float32]:
    """The inverse of `pack`."""
    if dtype is Float32:
        return [word.bitcast(Float32) for word in words]
    if dtype is BFloat16:
        return [half.bitcast(Float32) for word in words for half in (word << 16, word & -65536)]
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return [x for word in words for x in asm(text, word, outputs=[Float32] * 2, pure=True)]


def permute(a: Int32, b: Int32 | int, selector: int) -> Int32:
    return asm(f"prmt.b32 $0, $1, $2, {selector};", a, b, outputs=[Int32], pure=True)[0]


def interleave(a: Int32, b: Int32) -> list[Int32]:
    """The two low halves, and the two high halves."""
    return [permute(a, b, 0x5410), permute(a, b, 0x7632)]


def warp_prefix_sum(value: Int32) -> tuple[Int32, Int32]:
    """The sum over lower lanes, and the sum over the warp."""
    running = value
    for distance in (1, 2, 4, 8, 16):
        below = cute.arch.shuffle_sync_up(running, distance)
        running += select(cute.arch.lane_idx() >= distance, below, 0)
    return running - value, cute.arch.shuffle_sync(running, 31)
