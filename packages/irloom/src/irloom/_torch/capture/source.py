"""Generating the small Python functions that each call of a fused module runs."""

from __future__ import annotations

import itertools
import marshal
import math
import types
from collections.abc import Callable
from typing import Any

import torch

_MODULES: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}


class Source:
    """The body of a function. Values reach it by name, and never as text."""

    def __init__(self, name: str, parameters: str) -> None:
        self._name, self._lines = name, [f"def {name}({parameters}):"]
        self._globals = dict(_MODULES)
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        name = f"c{next(self._numbers)}"
        self._globals[name] = value
        return name

    def variable(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.add(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        names = [f"v{next(self._numbers)}" for _ in range(count)]
        if names:
            self.add(f"{', '.join(names)}, = {expression}")
        return names

    def require(self, condition: str) -> None:
        """The function returns None unless this holds."""
        self.add(f"if not ({condition}): return None")

    def add(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def compile(self) -> Callable[..., Any]:
        exec(compile("\n".join(self._lines), f"<irloom {self._name}>", "exec"), self._globals)
        function: Callable[..., Any] = self._globals.pop(self._name)
        return function


def reduce(x: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` would give for a generated function. Only this Python can load that."""
    if type(x) is not types.FunctionType or not x.__code__.co_filename.startswith("<irloom "):
        return None
    names = x.__globals__.keys() - {*_MODULES, "__builtins__"}
    return _function, (marshal.dumps(x.__code__), {name: x.__globals__[name] for name in names})


def _function(code: bytes, constants: dict[str, Any]) -> Callable[..., Any]:
    return types.FunctionType(marshal.loads(code), _MODULES | constants)
