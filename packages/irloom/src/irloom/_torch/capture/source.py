"""Generating the small Python functions that each call of a fused module runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch


class Source:
    """The body of a function. Values reach it by name, and never as text."""

    def __init__(self, name: str, parameters: str) -> None:
        self._name, self._lines = name, [f"def {name}({parameters}):"]
        self._globals: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}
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
        function: Callable[..., Any] = self._globals[self._name]
        return function
