"""Rewrite sm_100f PTX into sm_90a PTX that calls the software model in model.cu.

Unknown tcgen05 forms raise Unsupported; any other SM100-only instruction is left for ptxas to
reject. The model's reports carry line numbers of the original PTX.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ENGINE_THREADS = 128  # added to the block
ADDED_PARAMETERS = (64, 32, 32, 32, 32, 32, 32)  # in bits: the arguments of sm100_enter
_LANES = 128
_STATE = "%sm100_cta"  # a register that points to the block's state

_STATEMENT = re.compile(
    r"(?<![\w.%$])(?:@(?P<guard>!?[%\w]+)\s+)?"
    r"(?P<op>(?:tcgen05|mbarrier|setmaxnreg|bar|barrier|cp|add|sub|mul|fma|min|max)\.[\w.:]+"
    r"|ret\b|exit\b)(?P<args>[^;]*);"
)
_CELLS = "%sm100_cells"  # and a line: where that load will read, or 0 if it is not in flight
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


class Unsupported(Exception):
    """The kernel uses something that the model does not implement."""


@dataclass(frozen=True)
class Instruction:
    op: str
    args: list[str]
    line: int


@dataclass(frozen=True)
class Shape:
    """Where register i of thread t lies in a tcgen05.ld/st region."""

    lanes: int
    columns_per_repeat: int
    threads_per_lane: int  # thread t starts at lane t // this ...
    column_step: int  # ... and at column (t % threads_per_lane) * this
    register: Callable[[int], tuple[int, int]]  # i -> (lane, column) from that start


_SHAPES = {
    "32x32b": Shape(32, 1, 1, 0, lambda i: (0, i)),
    "16x128b": Shape(16, 4, 4, 1, lambda i: (i % 2 * 8, i // 2 * 4)),
    "16x256b": Shape(16, 8, 4, 2, lambda i: (i // 2 % 2 * 8, i // 4 * 8 + i % 2)),
}


def _vector(operand: str) -> list[str]:
    return [item.strip() for item in operand.strip("{}").split(",")]


def _address(name: str, operand: str) -> str:
    """Evaluate `[base + offset]` into a new 32-bit register."""
    base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
    return f".reg .b32 {name}; mov.b32 {name}, {base}; add.s32 {name}, {name}, {offset or 0};"


def _call(
    hook: str, *args: object, wide: Sequence[int] = (), result: tuple[str, int] | None = None
) -> str:
    """Call `hook(state, *args)`. `wide` indexes 64-bit `args`; `result` is (register, bits)."""
    typed = [(64, _STATE), *((64 if i in wide else 32, arg) for i, arg in enumerate(args))]
    setup = " ".join(
        f".param .b{bits} _p{i}; st.param.b{bits} [_p{i}], {arg};"
        for i, (bits, arg) in enumerate(typed)
    )
    call = f"sm100_{hook}, ({', '.join(f'_p{i}' for i in range(len(typed)))});"
    if result is None:
        return f"{{ {setup} call {call} }}"
    register, bits = result
    fetch = f"ld.param.b{bits} {register}, [_out];"
    return f"{{ {setup} .param .b{bits} _out; call (_out), {call} {fetch} }}"


def _load_store(
    ins: Instruction, direction: str, shape: Shape, repeats: int, landings: list[str]
) -> str:
    """A load only finds its cells. What reads them goes to `landings`, for the next wait."""
    registers, taddr = ins.args if direction == "ld" else ins.args[::-1]
    columns, cells = shape.columns_per_repeat * repeats, f"{_CELLS}{ins.line}"
    lines = [
        _address("_taddr", taddr),
        ".reg .b64 _cell; .reg .b32 _lane, _column;",
        _call(direction, "_taddr", shape.lanes, columns, ins.line, result=("_cell", 64)),
        f"mov.u32 _lane, %laneid; rem.u32 _column, _lane, {shape.threads_per_lane};",
        f"div.u32 _lane, _lane, {shape.threads_per_lane};",
        f"mad.lo.u32 _lane, _column, {shape.column_step * _LANES}, _lane;",
        f"cvta.to.global.u64 _cell, _cell; mad.wide.u32 {cells}, _lane, 4, _cell;",
    ]
    reads = []
    for i, register in enumerate(_vector(registers)):
        lane, column = shape.register(i)
        cell = f"[{cells}+{4 * (column * _LANES + lane)}]"
        if direction == "ld":
            lines.append(f"mov.b32 {register}, 0xFFFFFFFF;")
            reads.append(f"@_on ld.global.b32 {register}, {cell};")
        else:
            lines.append(f"st.global.b32 {cell}, {register};")
    if reads:
        landings.append(f"setp.ne.b64 _on, {cells}, 0; {' '.join(reads)} mov.b64 {cells}, 0;")
    return "\n".join([*lines, "bar.warp.sync -1;"])


def _land(landings: list[str]) -> str:
    """A wait lands the loads that the text has before it. Any other load stays NaN."""
    text = " ".join([".reg .pred _on;", _call("stall"), *landings, "bar.warp.sync -1;"])
    landings.clear()
    return text


def _mma(ins: Instruction) -> str:
    d, a, b, idesc, *rest = ins.args
    masks = _vector(rest.pop(0)) if rest[0].startswith("{") else []
    is_scaled = "block_scale" in ins.op
    scales = [rest.pop(0) if is_scaled else "[0]" for _ in range(2)]
    if len(rest) != 1:
        raise Unsupported(f"line {ins.line}: scale-input-d")
    in_tmem, narrow = a.startswith("["), "kind::f16" not in ins.op
    if in_tmem and narrow:
        raise Unsupported(f"line {ins.line}: a narrow operand in tensor memory")
    op = 2 + is_scaled if narrow else int(in_tmem)  # an Op of state.h
    lines = [
        *map(_address, ("_d", "_sa", "_sb"), (d, *scales)),
        ".reg .b64 _a; .reg .b32 _acc, _mask; .reg .pred _on;",
        _address("_ta", a) + " cvt.u64.u32 _a, _ta;" if in_tmem else f"mov.b64 _a, {a};",
        f"mov.pred _on, {rest[0]}; selp.b32 _acc, 1, 0, _on; mov.b32 _mask, 0;",
        *(f"or.b32 _mask, _mask, {mask};" for mask in masks),
        _call(
            "mma", op, "_d", "_a", b, idesc, "_acc", "_mask", "_sa", "_sb", ins.line, wide=(2, 3)
        ),
    ]
    return " ".join(lines)


def _commit(ins: Instruction, set_mask: str) -> str:
    call = _call("commit", "_bar", "_mask", ins.line)
    return f"{_address('_bar', ins.args[0])} .reg .b32 _mask; {set_mask} {call}"


def _tcgen05(ins: Instruction, landings: list[str]) -> str:
    form = ins.op.removeprefix("tcgen05.").replace(".cta_group::1", "").replace(".sync.aligned", "")
    if (m := re.fullmatch(r"(ld|st)\.(\w+)\.x(\d+)\.b32", form)) and m[2] in _SHAPES:
        return _load_store(ins, m[1], _SHAPES[m[2]], int(m[3]), landings)
    match form.removesuffix(".collector::a::discard"):  # which is the default
        case "mma.kind::f16" | "mma.kind::f8f6f4":
            return _mma(ins)
        case (
            "mma.kind::mxf4nvf4.block_scale.scale_vec::4X"
            | "mma.kind::mxf4nvf4.block_scale.block16"
        ):
            return _mma(ins)
        case "commit.mbarrier::arrive::one.shared::cluster.b64":
            return _commit(ins, "mov.b32 _mask, 0;")
        case "commit.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64":
            return _commit(ins, f"cvt.u32.u16 _mask, {ins.args[1]};")
        case "alloc.shared::cta.b32":
            return _address("_to", ins.args[0]) + _call("alloc", "_to", ins.args[1], ins.line)
        case "dealloc.b32":
            return _call("dealloc", *ins.args, ins.line)
        case "relinquish_alloc_permit":
            return _call("relinquish")
        case "wait::st":
            return _call("wait_st", ins.line)
        case "wait::ld":
            return _land(landings)
        case "fence::before_thread_sync" | "fence::after_thread_sync":
            return "fence.acq_rel.cta;"
    raise Unsupported(f"line {ins.line}: {ins.op}")


def _arithmetic(ins: Instruction) -> str | None:
    """Expand SM100's packed, three-input and mixed-precision forms into scalar f32 ones."""
    if ins.op.endswith(".f32x2"):
        d, *sources = ins.args
        text = ".reg .b64 _x; .reg .b32 _lo<4>, _hi<4>;"
        for i, source in enumerate(sources):
            text += f" mov.b64 _x, {source}; mov.b64 {{_lo{i}, _hi{i}}}, _x;"
        for half in ("_lo", "_hi"):
            operands = ", ".join(f"{half}{i}" for i in range(len(sources)))
            text += f" {ins.op.removesuffix('x2')} {half}3, {operands};"
        return f"{text} mov.b64 {d}, {{_lo3, _hi3}};"
    if re.fullmatch(r"(min|max)(\.ftz)?(\.NaN)?\.f32", ins.op) and len(ins.args) == 4:
        d, a, b, c = ins.args
        return f".reg .b32 _x; {ins.op} _x, {a}, {b}; {ins.op} {d}, _x, {c};"
    if m := re.fullmatch(r"((?:add|sub)(?:\.r[nzmp])?\.f32)\.(b?f16)", ins.op):
        d, a, c = ins.args
        return f".reg .b32 _x; cvt.f32.{m[2]} _x, {a}; {m[1]} {d}, _x, {c};"
    return None


def _hooked(ins: Instruction, threads: int, landings: list[str]) -> str | None:
    """Instructions that the model replaces or must see."""
    original = f"{ins.op} {', '.join(ins.args)};"
    if ins.op.startswith("tcgen05."):
        return _tcgen05(ins, landings)
    if ins.op in ("ret", "exit"):
        return _call("exit") + original
    if ins.op.startswith("setmaxnreg."):
        return ""  # the model needs registers in warps that gave theirs away
    if re.match(r"mbarrier\.(try|test)_wait", ins.op):
        if not re.fullmatch(r"mbarrier\.\w+\.parity(\.acquire\.cta)?\.shared(::cta)?\.b64", ins.op):
            raise Unsupported(f"line {ins.line}: {ins.op}")
        done, barrier, parity = ins.args[:3]
        wait = _call("try_wait", "_bar", parity, ins.line, result=("_done", 32))
        return f"{_address('_bar', barrier)} .reg .b32 _done; {wait} setp.ne.b32 {done}, _done, 0;"
    if re.match(r"mbarrier\.arrive|cp\.(reduce\.)?async\.(bulk\.tensor|wait_group)", ins.op):
        return _call("stall") + original
    if ins.op.startswith("barrier.cluster.arrive"):
        return _call("cluster_arrive") + original
    if re.fullmatch(r"bar(rier)?(\.cta)?\.sync(\.aligned)?", ins.op) and len(ins.args) == 1:
        return f"{ins.op} {ins.args[0]}, {threads};"  # "all threads" must not include the engine
    if re.match(r"bar(rier)?(\.cta)?\.red", ins.op) and len(ins.args) == 3:
        return f"{ins.op} {ins.args[0]}, {ins.args[1]}, {threads}, {ins.args[2]};"
    return None


def _rewrite_statements(ptx: str, translate: Callable[[Instruction], str | None]) -> str:
    position, line = 0, 1

    def replace(m: re.Match[str]) -> str:
        nonlocal position, line
        line += ptx.count("\n", position, m.start("op"))
        position = m.start("op")
        ins = Instruction(m["op"], [arg.strip() for arg in _OPERAND.findall(m["args"])], line)
        body = translate(ins)
        if body is None:
            return m[0]
        if guard := m["guard"]:
            inverse = guard[1:] if guard.startswith("!") else "!" + guard
            return f"{{ @{inverse} bra _skip; {body} _skip: }}"
        return f"{{ {body} }}"

    return _STATEMENT.sub(replace, ptx)


def _prologue(threads: int, cells: Sequence[str]) -> str:
    """Turn the added parameters into the state pointer, and send the added warps to the engine."""
    loads = " ".join(
        f".reg .b{bits} _in{i}; ld.param.b{bits} _in{i}, [sm100_launch{i}];"
        for i, bits in enumerate(ADDED_PARAMETERS)
    )
    rest = [f"_in{i}" for i in range(1, len(ADDED_PARAMETERS))]
    return f"""
    .reg .b64 {_STATE};
    {" ".join(f".reg .b64 {name}; mov.b64 {name}, 0;" for name in cells)}
    {{ {loads} mov.b64 {_STATE}, _in0; {_call("enter", *rest, result=(_STATE, 64))} }}
    {{ .reg .b32 _tid; .reg .pred _own; mov.u32 _tid, %tid.x; setp.lt.u32 _own, _tid, {threads};
       @_own bra _kernel; {_call("engine")} ret; _kernel: }}"""


def retarget(ptx: str) -> str:
    """For a kernel without tcgen05: the same PTX for sm_90a, with SM100's arithmetic expanded."""
    return re.sub(r"\.target .*", ".target sm_90a", _rewrite_statements(ptx, _arithmetic))


def rewrite(ptx: str, model_ptx: str) -> str:
    """Return one sm_90a module: the model, then the kernel with more threads and parameters."""
    ptx = re.sub(r"//.*|\.(version|target|address_size) .*|\.(minnctapersm|maxnreg) \d+", "", ptx)
    if ptx.count(".entry ") != 1 or re.search(r"\.func\b[^;{]*\{", ptx):
        raise Unsupported("expected one kernel, with every device function inlined")
    block = re.search(r"\.reqntid (\d+), 1, 1\s", ptx)
    if not block or (threads := int(block[1])) % 32 or threads + ENGINE_THREADS > 1024:
        raise Unsupported("expected a one-dimensional block of whole warps, at most 896 threads")
    landings: list[str] = []
    ptx = _rewrite_statements(ptx, lambda ins: _arithmetic(ins) or _hooked(ins, threads, landings))
    cells = sorted(set(re.findall(rf"{_CELLS}\d+", ptx)))
    ptx = ptx.replace("%ntid.x", str(threads))
    ptx = ptx.replace(block[0], f".reqntid {threads + ENGINE_THREADS}, 1, 1\n")
    added = "".join(
        f",\n.param .b{bits} sm100_launch{i}" for i, bits in enumerate(ADDED_PARAMETERS)
    )
    entry = r"(\.entry \w+\([^)]*?)\s*(\)[^{]*\{)"
    return model_ptx + re.sub(entry, rf"\1{added}\n\2{_prologue(threads, cells)}", ptx)
