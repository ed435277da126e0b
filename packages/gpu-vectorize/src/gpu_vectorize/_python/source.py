"""The source of one function, and finding it for a function that Python has compiled."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import linecache
import re
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from gpu_vectorize._python.errors import CompileError, Place

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda

TOO_DEEP = "this is nested too deeply to compile"
FLATTEN = "Split it into several statements, or use a loop."

_SCOPES = (ast.Lambda, ast.ClassDef, ast.comprehension)
_FROM_SOURCE = 'Pass it as text instead: `from_source("lambda x: ...")`.'


@dataclass(frozen=True)
class Syntax:
    """The lines of one `def` or `lambda`. Any other code that shares them is blanked out."""

    filename: str
    first_line: int
    lines: tuple[str, ...]
    start: int  # in bytes, on the first line
    end: int  # in bytes, on the last line
    is_lambda: bool

    @classmethod
    def of(cls, node: FunctionNode, filename: str, lines: list[str], offset: int = 0) -> Syntax:
        """Cut a function out of parsed lines, the first of which is line `offset + 1`."""
        own = tuple(lines[node.lineno - 1 : node.end_lineno])
        span = node.col_offset, node.end_col_offset or 0
        return cls(filename, node.lineno + offset, own, *span, isinstance(node, ast.Lambda))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.filename, self.first_line, self.lines, self.start, self.end, self.is_lambda
        return Syntax, fields

    def enclosed(self, header: str) -> str:
        """The function as a module. It starts on line 2, after a `header` that opens a block."""
        lines = [line.encode() for line in self.lines]
        lines[-1] = lines[-1][: self.end]
        if self.is_lambda:
            lines[0] = b" " * self.start + lines[0][self.start :]
        text = b"\n".join(lines).decode()
        if self.is_lambda:
            return f"{header} (\n{text}\n)\n"
        return f"{header if self.start else ''}\n{text}\n"

    @functools.cached_property
    def node(self) -> FunctionNode:
        tree = parse_quietly(self.enclosed("if 1:"))
        return next(node for node in ast.walk(tree) if isinstance(node, FunctionNode))

    def outer_names(self) -> set[str]:
        """The names that the function reads from outside itself."""
        pending, names = [_last_code(compile_quietly(self.enclosed("if 1:")))], set()
        while pending:
            code = pending.pop()
            names |= {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
            pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        return names

    def place(self, node: Any) -> Place:
        """Where a node of this function is."""
        return place_of(node, self.filename, self.lines, node.lineno - 2, self.first_line)


def place_of(node: Any, filename: str, lines: Any, index: int, first_line: int = 1) -> Place:
    """The place of a node that starts in `lines[index]`."""
    text = lines[index].encode()
    end = node.end_col_offset if node.end_lineno == node.lineno else len(text)
    before, own = text[: node.col_offset].decode(), text[node.col_offset : end].decode()
    return Place(filename, first_line + index, lines[index], len(before) + 1, len(own))


def split_lines(text: str) -> list[str]:
    """Lines as Python's parser counts them, which `str.splitlines` does not."""
    return re.split(r"\r\n|\r|\n", text)


def parse_quietly(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def compile_quietly(text: str, flags: int = 0) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(text, "<text>", "exec", flags, dont_inherit=True)
    return code


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that this code assigns in its own scope."""
    names: list[str] = []
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
    return sorted(set(names))


_FOUND: dict[int, Syntax] = {}


def syntax_of(function: FunctionType) -> Syntax:
    """The source that a function's code was compiled from.

    The file may have changed since, and a line may hold several lambdas. So each candidate is
    compiled again, and counts only if it gives the same instructions.
    """
    code = function.__code__
    if id(code) not in _FOUND:
        _FOUND[id(code)] = _search(function)
        weakref.finalize(code, _FOUND.pop, id(code), None)
    return _FOUND[id(code)]


def _search(function: FunctionType) -> Syntax:
    code, filename = function.__code__, function.__code__.co_filename
    place = Place(filename, code.co_firstlineno)
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise CompileError("a kernel cannot be `async`", "Use a plain `def`.", place)
    for attempt in range(2):
        if attempt:
            linecache.checkcache(filename)
        lines = linecache.getlines(filename, function.__globals__)
        text = "".join(line.rstrip("\r\n") + "\n" for line in lines)
        candidates = _functions(filename, text, code.co_name == "<lambda>").get(code.co_name, [])
        for syntax in sorted(candidates, key=lambda s: abs(s.first_line - code.co_firstlineno)):
            if _compiles_to(syntax, code):
                return syntax
    if not lines:
        raise CompileError(f"Python has no source for `{code.co_name}`", _FROM_SOURCE, place)
    reason = f"the source of `{code.co_name}` has changed since it was imported"
    raise CompileError(reason, f"Reload its module. {_FROM_SOURCE}", place)


@functools.lru_cache(maxsize=16)
def _functions(filename: str, text: str, lambdas: bool) -> dict[str, list[Syntax]]:
    try:
        tree = parse_quietly(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    lines = split_lines(text)
    found: dict[str, list[Syntax]] = {}
    for node in ast.walk(tree) if lambdas else _statements(tree):
        if isinstance(node, FunctionNode):
            name = getattr(node, "name", "<lambda>")
            found.setdefault(name, []).append(Syntax.of(node, filename, lines))
    return found


def _statements(tree: ast.AST) -> list[ast.AST]:
    """All the nodes that could be a `def`, which are a small part of the tree."""
    nodes = [tree]
    for node in nodes:
        for field in ("body", "orelse", "handlers", "finalbody", "cases"):
            nodes += getattr(node, field, ())
    return nodes


def _compiles_to(syntax: Syntax, code: CodeType) -> bool:
    if "@pytest_ar" in code.co_names:  # pytest has rewritten its assertions
        return 0 <= syntax.first_line - code.co_firstlineno < 8
    header = f"def _({', '.join(code.co_freevars)}):" if code.co_freevars else "if 1:"
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        module = compile_quietly(syntax.enclosed(header), flags)
    except (SyntaxError, RecursionError):
        return False
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2].lstrip("_")
    again = _last_code(_last_code(module) if code.co_freevars else module)
    return _fingerprint(again, owner) == _fingerprint(code, owner)


def _last_code(code: CodeType) -> CodeType:
    """The function that some code defines. Lambdas among its defaults come before it."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


# What the compiler does differently according to the code around a function.
_IGNORED = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS"}
_ALIKE = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_DEREF": "LOAD_GLOBAL"}


def _fingerprint(code: CodeType, owner: str) -> list[object]:
    """The parameters and the instructions. `owner` is the class that mangles private names."""
    kept: list[dis.Instruction] = []
    positions = {}
    for instruction in dis.get_instructions(code):
        positions[instruction.offset] = len(kept)
        if instruction.opname not in _IGNORED:
            kept.append(instruction)

    def argument(instruction: dis.Instruction) -> object:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return positions.get(value)
        if isinstance(value, CodeType):
            return _fingerprint(value, owner)
        if isinstance(value, str):
            return value.removeprefix(f"_{owner}") if value.startswith(f"_{owner}__") else value
        return value if isinstance(value, frozenset) or type(value) is int else repr(value)

    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    steps = [(_ALIKE.get(each.opname, each.opname), argument(each)) for each in kept]
    return [counts, code.co_varnames[: sum(counts[1:])], *steps]
