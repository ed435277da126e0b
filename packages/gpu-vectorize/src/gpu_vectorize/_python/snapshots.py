"""A function as it is now, for a call that runs later.

Its types may not be known yet, so it cannot be translated to learn what it reads. Instead all that
its text could reach is copied: the globals that it names, and theirs in turn. Modules and other
objects stay themselves, and each of their attributes whose name occurs in the text is pinned.
"""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._python.arrays.array import MAX_TABLE
from gpu_vectorize._python.control.guards import ABSENT, Guards
from gpu_vectorize._python.errors import library_of
from gpu_vectorize._python.functions import (
    Definition,
    Detacher,
    Function,
    Vectorized,
    cells_of,
    is_users,
)
from gpu_vectorize._python.generators import random_name

# Nobody changes the attributes of these libraries' modules and classes.
_LIBRARIES = {"numpy", "scipy", "numba", "gpu_vectorize", *sys.stdlib_module_names} - {"__main__"}
# A property may give a new object each time, so a chain of attributes need never end.
_LONGEST_CHAIN = 8


class Snapshot(NamedTuple):
    """Copies of a function and of some values. `is_current()` is false once an original changes."""

    function: Function
    values: tuple[Any, ...]
    is_current: Callable[[], bool]


def take_snapshot(function: Function, values: Sequence[Any]) -> Snapshot:
    """`values` are the arguments that will be compiled in."""
    copier = _Copier(function)
    target, *copies = map(copier.detach, (function.target, *values))
    copy = Function(target, function.name, function.doc, copier.pin_attributes())
    return Snapshot(copy, tuple(copies), copier.guards.compile())


class _Copier(Detacher):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.guards = Guards(function.pinned)
        self._names: set[str] = set()  # of the attributes in the text that has been copied
        self._owners: dict[int, tuple[Any, int]] = {}  # each with the length of its chain
        self._homes: set[str | None] = {None}  # the libraries that this text is from
        self._depth = 0
        self._pinned: list[tuple[Any, str, Any]] = []

    def detach(self, value: Any) -> Any:
        guards = self.guards
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, np.ndarray) and value.size <= MAX_TABLE:
            guards.array(value)
            return value.copy("K")
        if isinstance(value, Mapping):
            pairs = zip(guards.contents(value), guards.contents(value.values()), strict=True)
            entries = self._copies[id(value)] = {}
            entries.update((key, self.detach(item)) for key, item in pairs)
            return entries
        if isinstance(value, list | set):
            return (list if isinstance(value, list) else set)(
                map(self.detach, guards.contents(value))
            )
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple.__new__(self.detach(type(value)), map(self.detach, value))
        if random_name(value):
            return value
        if isinstance(value, Vectorized):
            return self._inline(value, value.function.target, value.result_types)
        copy = value if isinstance(value, ModuleType) else super().detach(value)
        if copy is value and _may_change(value):
            self._copies[id(value)], self._owners[id(value)] = value, (value, self._depth)
            if is_users(method := type(value).__call__) and self._is_own(method):
                self._pinned.append((type(value), "__call__", self.detach(method)))
        return copy

    def pin_attributes(self) -> tuple[tuple[Any, str, Any], ...]:
        """An attribute may be a function, whose text has more names, or an object with its own."""
        seen: set[tuple[int, str]] = set()
        while pending := [
            (key, name)
            for key in self._owners
            for name in sorted(self._names)
            if (key, name) not in seen
        ]:
            seen.update(pending)
            for key, name in pending:
                owner, depth = self._owners[key]
                self._depth, value = depth + 1, ABSENT
                # A property that fails may be one that the function never reads.
                with contextlib.suppress(Exception):
                    value = self.guards.attribute(owner, name) if depth < _LONGEST_CHAIN else ABSENT
                if value is not ABSENT and (isinstance(owner, ModuleType) or self._is_own(value)):
                    self._pinned.append((owner, name, self.detach(value)))
        return tuple(self._pinned)

    def _is_own(self, member: Any) -> bool:
        """A method from some other library only shares a name, and its text would lead far."""
        function = getattr(member, "__func__", member)
        return not is_users(function) or library_of(function.__code__.co_filename) in self._homes

    def _read(self, function: FunctionType) -> Definition:
        definition, cells = super()._read(function), cells_of(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.guards.attribute(function, name)
        for name in definition.syntax.outer_names():
            if name in cells:
                self.guards.attribute(cells[name], "cell_contents")
            else:
                self.guards.item(function.__globals__, name)
        return definition

    def _define(self, original: object, definition: Definition) -> Definition:
        self._homes.add(library_of(definition.syntax.filename))
        for node in ast.walk(definition.syntax.node):
            if isinstance(node, ast.Attribute):
                self._names.add(node.attr)
            elif isinstance(node, ast.alias):
                self._names.add(node.name)
            elif isinstance(node, ast.Import):
                self.detach([sys.modules.get(alias.name) for alias in node.names])
            elif isinstance(node, ast.ImportFrom):
                self.detach(sys.modules.get(node.module or ""))
        return super()._define(original, definition)


def _may_change(value: Any) -> bool:
    """Whether the user may give this object's attributes new values."""
    if value is None or isinstance(value, Number | str | np.generic | np.ndarray | np.dtype):
        return False
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in _LIBRARIES
    if not callable(value):
        return True
    home = (value if isinstance(value, type) else type(value)).__module__
    return str(home).partition(".")[0] not in _LIBRARIES
