"""The error for code that cannot become a kernel."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from graph_protocol import InputError

# A longer source line is cut down to the part around the caret.
_WIDTH = 100

_OWN = "gpu_vectorize"
_INSTALLED = ("site-packages", "dist-packages")
_REWRITE = "Write that part yourself, with `math`, NumPy and `scipy.special`."


@functools.lru_cache(1024)
def library_of(filename: str) -> str | None:
    """The installed package or standard module that a file belongs to. The user's has none."""
    from pathlib import Path  # which is slow to import

    path, own, standard = Path(filename), Path(__file__).parents[1], Path(functools.__file__).parent
    for root in path.parents:
        if root == own:
            return _OWN
        if root.name in _INSTALLED or root == standard:
            return path.relative_to(root).parts[0].removesuffix(".py")
    return None


@dataclass(frozen=True)
class Place:
    """Some characters of one source line. Lines and columns count from 1."""

    filename: str
    line: int
    text: str = ""
    column: int = 1
    width: int = 1

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    def excerpt(self) -> list[str]:
        """The line, and carets under it."""
        indent = len(self.text) - len(self.text.lstrip())
        start = max(min(indent, self.column - 1), self.column - 1 - _WIDTH // 2)
        shown = self.text[start : start + _WIDTH].replace("\t", " ").rstrip()
        offset = self.column - 1 - start
        carets = "^" * max(1, min(self.width, len(shown) - offset))
        return [f"    {shown}", f"    {' ' * offset}{carets}"] if shown else []


class CompileError(InputError, TypeError):
    """A function uses something that kernels do not have, or its source cannot be found."""

    def __init__(self, reason: str, remedy: str | None, place: Place) -> None:
        lines = [f"{place}: {reason}", *place.excerpt(), *filter(None, [remedy])]
        super().__init__("\n".join(lines))
        self.reason, self.remedy, self.place = reason, remedy, place
        self.filename, self.line, self.column = place.filename, place.line, place.column

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.remedy, self.place)


class ShapeError(CompileError):
    """The shape of a result depends on values. It may compile once those are constants."""


class LayoutNeeded(Exception):
    """A result may depend on how an argument lies in memory, and its kind does not say."""


class Outgrown(MemoryError):
    """A kernel needs more room along an axis of a buffer. The message is the axis's label."""


def seen_from(place: Place, error: CompileError) -> CompileError:
    """An error that is in a library, at the place that calls the library."""
    library = library_of(error.place.filename)
    if library in (None, _OWN):
        return CompileError(error.reason, error.remedy, place)
    return CompileError(f"in code from {library}: {error.reason}", _REWRITE, place)
