"""Comparing and printing the sizes that are SymPy expressions."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy
from sympy.printing.str import StrPrinter

Size: TypeAlias = Any


def terms(size: Size) -> dict[Size, int]:
    """The coefficient of each product in a sum."""
    return {term: int(n) for term, n in sympy.sympify(size).as_coefficients_dict().items()}


def covers(first: Mapping[Size, int], second: Mapping[Size, int]) -> bool:
    """Whether one sum of `terms` is at least another, wherever no named dimension is 0.

    With each name `n` replaced by `n + 1`, it is if the difference has no negative coefficient.
    """
    shifted: Counter[Size] = Counter()
    for term in first.keys() | second.keys():
        count = first.get(term, 0) - second.get(term, 0)
        for each, factor in _shifted(term, is_subtracted=count < 0).items() if count else ():
            shifted[each] += count * factor
    return all(count >= 0 for count in shifted.values())


@functools.lru_cache(maxsize=4096)
def _shifted(term: Size, *, is_subtracted: bool) -> dict[Size, int]:
    if is_subtracted:  # The minimum of a size and a limit is no more than that size.
        limited = (x for x in sympy.Mul.make_args(term) if isinstance(x, sympy.Min))
        term = term.xreplace({x: x.args[-1] for x in limited})
    opaque = {x: x for x in term.atoms(sympy.floor, sympy.Min, sympy.Max)}
    return terms(sympy.expand(term.xreplace({x: x + 1 for x in term.free_symbols} | opaque)))


def text(size: Size) -> str:
    """The size as Python text, such as `2*B*((H + 1)//2)`."""
    printed: str = _Printer().doprint(size)
    return printed[1:-1] if isinstance(size, sympy.floor) else printed


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Symbol(self, symbol: Size) -> str:
        return str(symbol.name) if symbol.name.isidentifier() else repr(symbol.name)

    def _print_floor(self, floor: Size) -> str:
        parts = floor.args[0].as_numer_denom()
        above, under = (self._print(x) if x.is_Atom else f"({self._print(x)})" for x in parts)
        return f"({above}//{under})"

    def _print_LatticeOp(self, extreme: Size) -> str:
        arguments = sorted(map(self._print, extreme.args))
        return f"{type(extreme).__name__.lower()}({', '.join(arguments)})"

    _print_Max = _print_Min = _print_LatticeOp
