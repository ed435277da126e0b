"""Arithmetic on sizes that may be named, or not known at all.

A shape stores a `Dim`: a number, a name, a `Formula` or None. To compute, `size` turns that into a
`Size`, which is an `int` or a SymPy expression, and `dim` turns the result back. `+`, `-` and `*`
work on sizes as they are, and the functions here do the rest. On numbers they never import
SymPy, which takes longer than starting a session.

The compiler's symbolic sizes answer every question as an int does, so they count as numbers here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Dim: TypeAlias = int | str | None
Size: TypeAlias = Any

# A dimension whose formula would be longer is unknown. Formulas can double at every node.
LONGEST_DIM = 200


class Mismatch(ValueError):
    """Sizes that an operator cannot take, whatever the named dimensions are."""


class Formula(str):
    """A size in terms of named dimensions, as Python text such as `2*B*((H + 1)//2)`."""

    expression: Size


def size(dim: Dim) -> Size:
    """An unknown dimension becomes a symbol of its own, which equals no other."""
    if dim is None:
        return _sympy().Dummy(integer=True, nonnegative=True)
    if isinstance(dim, Formula):
        return dim.expression
    return dim if isinstance(dim, int) else _sympy().Symbol(dim, integer=True, nonnegative=True)


def element(dim: Dim) -> Size:
    """As `size`, for an element of a tensor, which may be negative."""
    return _sympy().Dummy(integer=True) if dim is None else size(dim)


def dim(size: Size) -> Dim:
    result = show(size)
    return None if isinstance(result, Formula) and len(result) > LONGEST_DIM else result


def show(size: Size) -> Dim:
    """As `dim`, however long the formula is."""
    if size is None or isinstance(size, int):
        return size
    if size.is_Integer:
        return int(size)
    return None if not is_known(size) else size.name if size.is_Symbol else _formula(size)


def is_known(size: Size) -> bool:
    """Whether a size follows from the named dimensions alone."""
    return isinstance(size, int) or not size.has(_sympy().Dummy)


def _is_number(size: Size) -> bool:
    return not (hasattr(size, "free_symbols") or isinstance(size, str))


def number(size: Size) -> int | None:
    if _is_number(size):
        return size  # type: ignore[no-any-return]
    return int(size) if isinstance(size, _sympy().Integer) else None


def at_least(first: Size, second: Size) -> bool:
    """Whether `first >= second` for certain."""
    if _is_number(difference := first - second):
        return bool(difference >= 0)
    sympy = _sympy()
    if isinstance(first, sympy.Min):
        return all(at_least(each, second) for each in first.args)
    if isinstance(second, sympy.Max):
        return all(at_least(first, each) for each in second.args)
    return bool(
        difference.is_nonnegative
        or (isinstance(first, sympy.Max) and any(at_least(x, second) for x in first.args))
        or (isinstance(second, sympy.Min) and any(at_least(first, x) for x in second.args))
    )


def below(first: Size, second: Size) -> bool:
    """Whether `first < second` for certain."""
    return at_least(second, first + 1)


def differ(first: Size, second: Size) -> bool:
    """Whether two sizes are different numbers. Exporters' names are too loose to find fault by."""
    return None not in (number(first), number(second)) and bool(first != second)


def add(sizes: Iterable[Size]) -> Size:
    """`sum`, which would take quadratic time on formulas."""
    sizes = list(sizes)
    return sum(sizes) if all(isinstance(each, int) for each in sizes) else _sympy().Add(*sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("Max", at_least, sizes)


def minimum(*sizes: Size) -> Size:
    return _extreme("Min", lambda first, second: at_least(second, first), sizes)


def _extreme(kind: str, beats: Callable[[Size, Size], bool], sizes: Sequence[Size]) -> Size:
    kept: list[Size] = []
    for new in (
        x for each in sizes for x in (each.args if type(each).__name__ == kind else [each])
    ):
        if not any(beats(old, new) for old in kept):
            kept = [*(old for old in kept if not beats(new, old)), new]
    return _unsimplified(kind, kept)


def largest_of(sizes: Sequence[Size]) -> Size:
    """`maximum`, for sizes that the caller has compared already."""
    return _unsimplified("Max", sizes)


def _unsimplified(kind: str, sizes: Sequence[Size]) -> Size:
    # SymPy's own search for redundant arguments takes milliseconds for each pair.
    return sizes[0] if len(sizes) == 1 else getattr(_sympy(), kind)(*sizes, evaluate=False)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """Quotients by numbers are merged, so that five strides of 2 leave one `(H + 31)//32`."""
    if divisor == 0:
        raise ZeroDivisionError
    if _is_number(dividend) and _is_number(divisor):
        return dividend // divisor
    sympy = _sympy()
    if (quotient := sympy.factor_terms(dividend) / sympy.factor_terms(divisor)).is_integer:
        return quotient
    if number(divisor) is None or divisor < 0:
        return sympy.floor(quotient)
    offset, rest = sympy.sympify(dividend).as_coeff_Add()
    inner = rest.args[0] if isinstance(rest, sympy.floor) else rest
    constant, variable = ((inner + offset) / divisor).as_coeff_Add()
    return sympy.floor(variable + constant % 1) + constant // 1


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return floor_divide(dividend + divisor - 1, divisor)


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    """NumPy's broadcasting. Of two different names, one may be 1, so the larger is the size."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        numbers = [each for each in map(number, sizes) if each is not None]
        for other in numbers:
            if other != numbers[0]:
                low, high = sorted([numbers[0], other])
                raise Mismatch(f"sizes of {low} and {high} do not broadcast")
        result.append(numbers[0] if numbers else maximum(*sizes) if sizes else 1)
    return tuple(result)


@functools.lru_cache(maxsize=4096)
def _formula(size: Size) -> Formula:
    from onnx_analysis._formulas import text

    formula = Formula(text(size))
    formula.expression = size
    return formula


@functools.cache
def _sympy() -> Any:
    import sympy

    return sympy
