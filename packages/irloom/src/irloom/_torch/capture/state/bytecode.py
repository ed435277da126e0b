"""Which instructions of a function can read or write state that outlives a call."""

from __future__ import annotations

import dis
import enum
import functools
import types
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_CONTAINER_METHODS = frozenset({
    "__delitem__", "__setitem__", "add", "append", "appendleft", "clear", "discard", "extend",
    "extendleft", "insert", "move_to_end", "pop", "popitem", "popleft", "remove", "reverse",
    "rotate", "setdefault", "sort", "update",
})  # fmt: skip
_ATTRIBUTE_SETTERS = frozenset({"__delattr__", "__setattr__", "delattr", "setattr"})


class Action(enum.Enum):
    MENTION = enum.auto()  # of an attribute or a free variable, or of a string that may name one
    READ_GLOBAL = enum.auto()
    IMPORT = enum.auto()
    WRITE_GLOBAL = enum.auto()
    WRITE_FREE_VARIABLE = enum.auto()
    WRITE_ATTRIBUTE = enum.auto()  # of any name, if the step has none
    WRITE_ITEMS = enum.auto()
    ASK_TYPE = enum.auto()  # the load of a local variable `x` in `type(x)`
    ASK_CLASS = enum.auto()  # of any value, in a way whose answer cannot be changed


class Step(NamedTuple):
    """`attributes` are those that are taken from a global at once, as in `np.random.rand`."""

    action: Action
    name: str = ""
    attributes: tuple[str, ...] = ()


@functools.lru_cache(4096)
def steps_of(code: types.CodeType) -> dict[int, Step]:
    """The steps, by the offsets of their instructions."""
    starts: list[list[int]] = [[]]  # an instruction may be reported at the offset of its prefix
    instructions = []
    for instruction in dis.get_instructions(code):
        starts[-1].append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
            starts.append([])
    steps = {}
    for n in range(len(instructions)):
        if step := _step(code, instructions, n):
            steps.update(dict.fromkeys(starts[n], step))
    return steps


def _step(code: types.CodeType, instructions: Sequence[dis.Instruction], n: int) -> Step | None:
    op, name = instructions[n].opname, instructions[n].argval
    if op == "MATCH_CLASS" or (op in _LOAD_ATTRIBUTE and name in ("__class__", "isscalar")):
        return Step(Action.ASK_CLASS, "" if op == "MATCH_CLASS" else name)
    if op in _LOAD_ATTRIBUTE or op == "IMPORT_FROM" or (op == "LOAD_CONST" and type(name) is str):
        return Step(Action.MENTION, name)
    if op == "LOAD_DEREF" and name in code.co_freevars:
        return Step(Action.MENTION, name)
    if op == "LOAD_GLOBAL":
        chain = takewhile(lambda x: x.opname in _LOAD_ATTRIBUTE, instructions[n + 1 : n + 5])
        return Step(Action.READ_GLOBAL, name, tuple(x.argval for x in chain))
    if op == "IMPORT_NAME":
        return Step(Action.IMPORT, name)
    if op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return Step(Action.WRITE_GLOBAL, name)
    if op in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
        return Step(Action.WRITE_FREE_VARIABLE, name)
    if op in ("STORE_ATTR", "DELETE_ATTR"):
        return Step(Action.WRITE_ATTRIBUTE, name)
    if op in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
        return Step(Action.WRITE_ITEMS)
    if op == "BINARY_OP" and instructions[n].argrepr.endswith("="):
        return Step(Action.WRITE_ITEMS)
    if op in _CALLS:
        callees = _names_in_call(instructions, n)
        if not callees.isdisjoint(_ATTRIBUTE_SETTERS):
            return Step(Action.WRITE_ATTRIBUTE)
        if not callees.isdisjoint(_CONTAINER_METHODS):
            return Step(Action.WRITE_ITEMS)
    if op.startswith("LOAD_FAST") and type(name) is str and n > 0:
        before, after = instructions[n - 1], instructions[n + 1]
        is_type = (before.opname, before.argval) == ("LOAD_GLOBAL", "type")
        if is_type and after.opname in ("PRECALL", "CALL") and after.arg == 1:
            return Step(Action.ASK_TYPE, name)
    return None


def _names_in_call(instructions: Sequence[dis.Instruction], n: int) -> set[str]:
    """The names that are loaded on the lines of a call, one of which is the callee's."""
    first_line = _line(instructions[n])
    names = set()
    for earlier in reversed(instructions[:n]):
        if _line(earlier) < first_line:
            break
        if earlier.opname in (*_LOAD_ATTRIBUTE, "LOAD_GLOBAL"):
            names.add(earlier.argval)
    return names


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0
