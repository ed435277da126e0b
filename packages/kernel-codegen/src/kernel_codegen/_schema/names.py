"""Spelling users' names in C++ and Python, where they might be keywords or macros."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Iterable
from itertools import count

_CPP_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t
    while xor xor_eq
"""
_CPP_KEYWORDS = frozenset(_CPP_WORDS.split())
# The C library's lower-case macros, and the names that generated code needs unshadowed.
_CPP_TAKEN = re.compile(
    r"errno|assert|std(in|out|err)|linux|unix|i386|math_errhandling|offsetof|alloca|va_\w+|s[ait]_\w+"
    r"|sched_priority|std|at|c10|torch|runtime|formulas|main|u?int\d+_t"
)
# Words that PyTorch's schema parser reserves, beyond Python's own.
_SCHEMA_KEYWORDS = frozenset({"Ellipsis", "NoneType", "__debug__"})


class Namer:
    """Hands out distinct identifiers. `spell` makes a name valid in the language."""

    def __init__(self, spell: Callable[[str], str], taken: Iterable[str] = ()) -> None:
        self._spell = spell
        self._taken = set(taken)

    def __call__(self, name: str) -> str:
        name = self._spell(name)
        numbered = (f"{name.rstrip('_')}_{number}" for number in count(len(self._taken)))
        while name in self._taken:
            name = next(numbered)
        self._taken.add(name)
        return name


def distinct(names: Iterable[str], spell: Callable[[str], str]) -> list[str]:
    """Spell names that differ so that they still do. A name that is valid stays as it is."""
    names = list(names)
    namer = Namer(spell, (name for name in names if spell(name) == name))
    return [name if spell(name) == name else namer(name) for name in names]


def cpp_declarable(name: str) -> str:
    """The name as torchgen writes it, unless that is a keyword."""
    return f"{name}_" if name in _CPP_KEYWORDS else name


def cpp_name(name: str) -> str:
    """A name that no keyword and no macro of the headers can be."""
    if re.match("_[_A-Z]", name):
        return f"v{name}"
    is_taken = name in _CPP_KEYWORDS or name[0].isupper() or _CPP_TAKEN.fullmatch(name)
    return f"{name}_" if is_taken else name


def python_name(name: str) -> str:
    """A name for Python and for the dispatcher, from whose schemas `torch.fx` writes Python."""
    return f"{name}_" if keyword.iskeyword(name) or name in _SCHEMA_KEYWORDS else name
