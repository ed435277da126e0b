"""The functions and variables of an LLVM module, read from the text that LLVM prints.

That text is regular, and scanning it is many times quicker than llvmlite's walk over instructions.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import graph_protocol as gp

NAME = r'(?:"[^"]*"|[-\w$.]+)'
_SYMBOL = re.compile(
    rf"^(?:define [^@\n]*@({NAME})[^\n]*\n(?:[^}}\n][^\n]*\n|\n)*\}}"
    rf"|declare [^@\n]*@({NAME})[^\n]*|@({NAME}) = [^\n]*)",
    re.MULTILINE,
)
_REFERENCE = re.compile(rf'"[^"]*"|@({NAME})')


@dataclass(frozen=True)
class Symbol:
    """A function or a global variable. `name` keeps the quotes that LLVM gives an unusual one."""

    name: str
    text: str

    @cached_property
    def keywords(self) -> list[str]:
        """The words that say what kind of symbol it is, such as `internal` or `ptx_kernel`."""
        if self.text.startswith("@"):
            return self.text[len(self.name) + 1 :].split()[:6]
        return self.text[: self.text.index("@")].split()

    @property
    def is_declared_only(self) -> bool:
        return "declare" in self.keywords or "external" in self.keywords

    @property
    def is_local(self) -> bool:
        return "internal" in self.keywords or "private" in self.keywords

    @property
    def is_kernel(self) -> bool:
        return "ptx_kernel" in self.keywords

    @cached_property
    def references(self) -> list[str]:
        """The names that it mentions after its own."""
        return [name for name in _REFERENCE.findall(self.text) if name][1:]


def reachable_symbols(text: str) -> list[Symbol]:
    """What a module defines for others to use, and all that those need."""
    symbols = {
        name: Symbol(name, match[0])
        for match in _SYMBOL.finditer(text)
        for name in filter(None, match.groups())
    }
    roots = [
        name
        for name, symbol in symbols.items()
        if symbol.is_kernel or not (symbol.is_local or symbol.is_declared_only)
    ]
    graph = gp.DependencyGraph({name: symbol.references for name, symbol in symbols.items()}, roots)
    return [symbols[name] for name in gp.ancestors(graph, roots)]
