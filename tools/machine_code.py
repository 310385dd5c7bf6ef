"""Read a cubin's machine code, and find a loop's usual lap in it."""

import heapq
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import nvidia

_LABEL = r"^(?P<label>\.L_\w+):"
_TEXT = r"/\*\w{4,}\*/\s+(?P<guard>@\S+\s+)?(?P<op>[\w.]+)(?P<operands>[^;]*);"
_INSTRUCTION = _TEXT + r".*\n\s*/\* (?P<high>0x\w+)"  # the upper 64 bits are on the next line


class Instruction(NamedTuple):
    op: str
    operands: list[str]
    stall: int  # clocks before its warp may issue again
    successors: list[int]


def parse(listing: str) -> list[Instruction]:
    """Of `nvdisasm -hex`. The stall count is bits 105 to 108."""
    code: list[Instruction] = []
    labels, branches = {}, []
    for line in re.finditer(f"{_LABEL}|{_INSTRUCTION}", listing, re.MULTILINE):
        if line["label"]:
            labels[line["label"]] = len(code)
            continue
        op, operands = line["op"], [operand.strip() for operand in line["operands"].split(",")]
        op = "NOP" if (line["guard"] or "").strip() == "@!PT" else op  # ptxas pads fences so
        conditional = line["guard"] or len(operands) > 1
        leaves = re.match("BRA|EXIT|RET|BPT", op) and not conditional
        successors = [] if leaves else [len(code) + 1]
        if op.startswith("BRA"):
            branches.append((successors, operands[-1].strip("`()")))
        code.append(Instruction(op, operands, max(1, int(line["high"], 16) >> 41 & 15), successors))
    for successors, label in branches:
        successors.append(labels[label])
    return code


def read(cubin: Path) -> list[Instruction]:
    [tool] = [path for root in nvidia.__path__ for path in Path(root).glob("cu*/bin/nvdisasm")]
    command = tool, "-c", "-hex", cubin
    return parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def usual_lap(code: Sequence[Instruction], marks: Mapping[str, int]) -> list[int]:
    """The closed path with the least stalls that has exactly so many opcodes of each pattern.

    So it takes no rare branch and waits at no barrier, and it repeats an inner loop as needed.
    """
    hits = [[bool(re.match(mark, x.op)) for mark in marks] for x in code]
    starts = [i for i, hit in enumerate(hits) if hit[0]]
    laps = [lap for start in starts if (lap := _lap_from(code, hits, start, (*marks.values(),)))]
    if not laps:
        raise ValueError(f"no loop has {dict(marks)}")
    return min(laps, key=lambda lap: sum(code[i].stall for i in lap))


def _lap_from(
    code: Sequence[Instruction], hits: list[list[bool]], start: int, wanted: tuple[int, ...]
) -> list[int]:
    State = tuple[int, tuple[int, ...]]  # the next instruction, and the marks that are still due
    before: dict[State, State] = {}
    first, goal = (start, wanted), (start, (0,) * len(wanted))
    queue = [(0, first, first)]
    while queue and goal not in before:
        stalls, state, previous = heapq.heappop(queue)
        if state in before or (index := state[0]) == len(code):
            continue
        before[state] = previous
        due = state[1]
        if any(hits[index]):
            due = tuple(count - hit for count, hit in zip(due, hits[index], strict=True))
        for following in code[index].successors if min(due) >= 0 else ():
            heapq.heappush(queue, (stalls + code[index].stall, (following, due), state))
    lap, state = [], goal
    while goal in before and state != first:
        state = before[state]
        lap.append(state[0])
    return lap[::-1]


def constant(code: Sequence[Instruction], index: int, register: str) -> int:
    """What a register holds at an instruction, if every path sets it to the same number."""
    predecessors: dict[int, list[int]] = {}
    for i, instruction in enumerate(code):
        for following in instruction.successors:
            predecessors.setdefault(following, []).append(i)
    values, seen, pending = set(), set(), [(index, register)]
    while pending:
        at, name = pending.pop()
        for i in predecessors.get(at, ()):
            if (i, name) in seen:
                continue
            seen.add((i, name))
            op, (target, *sources) = code[i][:2]
            if target != name:
                pending.append((i, name))
            elif not re.match(r"U?MOV|IMAD\.MOV|IMAD\.U32|R2UR", op):
                raise ValueError(f"{register} is computed by {op}")
            elif sources[-1].startswith("0x"):
                values.add(int(sources[-1], 16))
            else:
                pending.append((i, sources[-1].removesuffix(".reuse")))
    if len(values) != 1:
        raise ValueError(f"{register} may hold any of {sorted(values)}")
    return values.pop()
