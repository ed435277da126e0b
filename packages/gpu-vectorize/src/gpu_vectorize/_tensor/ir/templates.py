"""Data that holds symbolic sizes, and putting a call's numbers in their places.

That happens for each new size that a server sees, so a template is compiled to one straight-line
Python function. For `[(n, 384), 384*n]` and the guard `512 - n >= 0`, that is:

    def fill(numbers):
        a0 = numbers[0]
        if not -a0 + 512 >= 0: return None
        v0 = (a0, c0, )
        v1 = 384*a0
        return [v0, v1, ]

The text holds only integers and operators. Any other part of the data is a variable, as `c0` is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from gpu_vectorize._tensor.ir.sizes import OPERATIONS, Guard, Size, Symbolic, format_size

_T = TypeVar("_T")
Template: TypeAlias = Callable[[Sequence[Size]], _T]

_ATOMS = {
    "symbol": "numbers[{0}]",
    "//": "({0}) // ({1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
}


def template(data: _T, *, symbolic: bool = False) -> Template[_T]:
    """For sizes in nested tuples, named tuples, lists and the values of dictionaries.

    With `symbolic`, the numbers may themselves be sizes, of another class.
    """
    writer = _Writer()
    result = writer.expression(data)
    if result is None:
        return lambda numbers: data
    return writer.compile(result, OPERATIONS if symbolic else {})


def membership(guards: Iterable[Guard]) -> Template[bool]:
    """Whether numbers meet all the guards. Each may rely on those before it, as a divisor does."""
    writer = _Writer()
    for size, relation in guards:
        writer.lines.append(f"if not {writer.size(size)} {relation} 0: return False")
    return writer.compile("True", {})


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._atoms: set[int] = set()
        self._variables: dict[str, str] = {}  # by their expressions
        self._constants: dict[int, tuple[str, Any]] = {}  # by identity

    def compile(self, result: str, functions: Any) -> Template[Any]:
        scope = {**functions, **dict(self._constants.values())}
        exec("\n    ".join(["def fill(numbers):", *self.lines, f"return {result}"]), scope)
        return scope.pop("fill")  # type: ignore[no-any-return]

    def size(self, size: Size) -> str:
        if isinstance(size, Symbolic):
            for number in self._new_atoms(size):
                opcode, operands, *_ = size.owner.atoms[number]
                parts = (format_size(x, "a{}".format) for x in operands)
                self.lines.append(f"a{number} = {_ATOMS[opcode].format(*parts)}")
        return format_size(size, "a{}".format)

    def _new_atoms(self, size: Symbolic) -> list[int]:
        """The atoms of a size that have no variable yet. Each follows those of its operands."""
        found, pending = [], [size]
        while pending:
            for number in {x for atoms in pending.pop().terms for x in atoms} - self._atoms:
                self._atoms.add(number)
                found.append(number)
                pending += (x for x in size.owner.atoms[number].operands if isinstance(x, Symbolic))
        return sorted(found)

    def expression(self, data: Any) -> str | None:
        """The variable that holds the data once it is filled in, or None if it has no symbols."""
        if isinstance(data, Symbolic):
            return self._variable(self.size(data))
        if not isinstance(data, tuple | list | dict):
            return None
        items = list(data.values() if isinstance(data, dict) else data)
        parts = list(map(self.expression, items))
        if not any(parts):
            return None
        text = "".join(f"{x or self._constant(y)}, " for x, y in zip(parts, items, strict=True))
        if isinstance(data, dict):
            return self._variable(f"dict(zip({self._constant(data)}, ({text})))")
        if type(data) in (tuple, list):
            return self._variable(f"({text})" if type(data) is tuple else f"[{text}]")
        return self._variable(f"tuple.__new__({self._constant(type(data))}, ({text}))")

    def _variable(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def _constant(self, value: Any) -> str:
        if type(value) is int:
            return str(value)
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]
