"""Rules of the PTX manual that emulation cannot see, checked along every path through a kernel."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"(?P<label>[$\w]+):(?!:)|(?P<statement>[@.\w][^;]*);|[{}]")


class Statement(NamedTuple):
    op: str
    operands: str
    guarded: bool
    successors: list  # indices of statements


class Rule(NamedTuple):
    """After `opens`, one of `closes` must come before any of `needs`. All match opcodes."""

    opens: str
    closes: str
    needs: str


_SYNC = r"mbarrier\.arrive|bar(rier)?\.sync"
_ACCESS = r"tcgen05\.(mma|ld|st|dealloc)"
_DEQUANTIZE = r"cvt\.rn\.f16x2\.e4m3x2"  # both quantized formats need it on their way to a tile
RULES = {
    "load not waited for": Rule(r"tcgen05\.ld", r"tcgen05\.wait::ld", rf"{_SYNC}|tcgen05\.st|ret"),
    "store not waited for": Rule(r"tcgen05\.st", r"tcgen05\.wait::st", rf"{_SYNC}|ret"),
    "no fence before a sync": Rule(r"tcgen05\.(ld|st)", r"tcgen05\.fence::before", _SYNC),
    "no fence after a sync": Rule(
        r"mbarrier\.try_wait|bar\.sync", r"tcgen05\.fence::after", _ACCESS
    ),
    "no proxy fence": Rule(rf"cp\.async\.wait|{_DEQUANTIZE}", r"fence\.proxy\.async", _SYNC),
    "no barrier fence": Rule(r"mbarrier\.init", r"fence\.mbarrier_init", _SYNC),
}


def parse(ptx):
    """The kernel's instructions and control flow. Labels belong to their braces."""
    body = re.sub(r"//.*|\.loc .*", "", ptx[ptx.index("{", ptx.index(".reqntid")) :])
    statements, scopes, branches = [], [], []
    for token in _TOKEN.finditer(body):
        if token[0] == "{":
            scopes.append({})
        elif token[0] == "}":
            scopes.pop()
        elif token["label"]:
            scopes[-1][token["label"]] = len(statements)
        elif not token[0].startswith("."):
            guard, op, operands = re.match(
                r"(@\S+\s+)?(\S+)\s*(.*)", token["statement"], re.S
            ).groups()
            assert not op.startswith("brx"), "indirect branches are not followed"
            leaves = op.split(".")[0] in ("bra", "ret", "exit") and not guard
            successors = [] if leaves else [len(statements) + 1]
            statements.append(Statement(op, operands, bool(guard), successors))
            if op.startswith("bra"):
                branches.append((successors, operands.strip(), list(scopes)))
    for successors, label, visible in branches:
        successors.append(next(scope[label] for scope in reversed(visible) if label in scope))
    return statements


def _reached(statements, starts, closes):
    """The statements that can follow one of `starts` with no `closes` in between."""
    seen, pending = set(), [i for start in starts for i in start.successors]
    while pending:
        if (index := pending.pop()) not in seen and index < len(statements):
            seen.add(index)
            statement = statements[index]
            if statement.guarded or not re.match(closes, statement.op):
                yield statement
                pending += statement.successors


def _uses_a_load_early(statements):
    for load in (s for s in statements if s.op.startswith("tcgen05.ld")):
        loaded = set(re.findall(r"%\w+", load.operands.partition("}")[0]))
        for later in _reached(statements, [load], r"tcgen05\.wait::ld"):
            if loaded & set(re.findall(r"%\w+", later.operands)):
                return True
    return False


def violations(ptx):
    """The names of the rules that a tcgen05 kernel breaks."""
    statements, broken = parse(ptx), set()
    for name, rule in RULES.items():
        starts = [s for s in statements if re.match(rule.opens, s.op)]
        if any(re.match(rule.needs, s.op) for s in _reached(statements, starts, rule.closes)):
            broken.add(name)
    # Where copies report to a barrier and no other warp reads them first, the MMA warp must fence.
    if "cp.async.mbarrier.arrive" in ptx and not re.search(f"{_DEQUANTIZE}|block_scale", ptx):
        unfenced = _reached(statements, statements[:1], r"fence\.proxy\.async")
        broken |= {"no proxy fence" for s in unfenced if s.op.startswith("tcgen05.mma")}
    if _uses_a_load_early(statements):
        broken.add("load used early")
    return broken


def register_budget_fits(ptx, launch_registers, givers=1):
    """Whether the others can grow by what `givers` warpgroups give up. If not, they wait forever.

    Where they grow or shrink to two sizes, only one warpgroup takes the larger.
    """
    warpgroups = int(re.search(r"\.reqntid (\d+)", ptx)[1]) // 128
    highs, lows = (
        sorted({int(count) for count in re.findall(rf"setmaxnreg\.{way}\S*\s+(\d+);", ptx)})
        for way in ("inc", "dec")
    )
    allowed = not lows or all(count % 8 == 0 and 24 <= count <= 256 for count in (*lows, *highs))
    lows, highs = lows or [launch_registers], highs or [launch_registers]
    givers = max(givers, len(lows))
    wanted = highs[-1] + (warpgroups - 1 - givers) * highs[0] + lows[-1] + (givers - 1) * lows[0]
    return (
        allowed
        and lows[-1] <= launch_registers <= highs[0]
        and wanted <= warpgroups * launch_registers <= 512
    )
