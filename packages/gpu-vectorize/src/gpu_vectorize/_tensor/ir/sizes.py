"""Symbolic sizes. A size is an int, or a polynomial in the dimensions of a program's inputs.

A program is traced at one call's sizes, the *hints*. A `Symbolic` does all that an int does. Where
Python needs a truth value or a number from one, it answers as its hint would, and records a
*guard*: the condition under which that answer holds. The guards define a *class* of sizes, for all
of which the trace is right. So code that was written for ints is never wrong, but may narrow the
class:

    n * 384 // 32     12*n, with no guard
    n <= 512          True, with the guard 512 - n >= 0
    range(n)          range(7), with the guard n - 7 == 0

The functions below record no guard that could split a class for nothing. Code that only looks for
a better schedule uses them: `same` for `==`, `minimum` for `min`, and `typical` in a heuristic.
None of them reads a hint unguarded, so the plan for a class is the same whichever call came first.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeGuard

import numpy as np

# To a type checker every size is an int. A real subclass would let C code read it with no guard.
Size: TypeAlias = int
Shape: TypeAlias = tuple[Size, ...]
Ints: TypeAlias = tuple[int, ...]  # never symbolic
if TYPE_CHECKING:
    _Int = int
else:
    _Int = object

Relation: TypeAlias = Literal["==", "!=", ">="]
_Monomial: TypeAlias = tuple[int, ...]  # the numbers of its atoms, in order
_Terms: TypeAlias = Mapping[_Monomial, int]

# Two sets of typical sizes, which have little in common: what holds for both holds in general.
_TYPICAL = (251, 263, 277, 293, 311, 331, 349), (448, 320, 384, 192, 576, 256, 640)


class Guard(NamedTuple):
    """`size` stands in this relation to zero."""

    size: Size
    relation: Relation

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


class Atom(NamedTuple):
    """What a polynomial cannot take apart: a `symbol`, or `//`, `min` or `max` of two sizes.

    A symbol's only operand is its position among a call's numbers. `samples` are the atom's values
    at the hints and at the two sets of typical sizes.
    """

    opcode: str
    operands: tuple[Size, ...]
    samples: tuple[int, ...]
    lower_bound: int | None
    name: str = ""


class Symbolic(_Int):
    """A size that varies within its class. Equal polynomials are one object."""

    __slots__ = ("owner", "samples", "terms")
    # NumPy must not take it for a number in arithmetic, which would fix its value.
    __array_ufunc__ = None

    owner: SizeClass
    terms: _Terms
    samples: tuple[int, ...]

    def __add__(self, other: Any) -> Any:
        return self.owner.apply(_add, self, other)

    def __mul__(self, other: Any) -> Any:
        return self.owner.apply(_multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self.owner.apply(_floor_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.owner.apply(_floor_divide, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        return int(self) ** exponent

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __ge__(self, other: Any) -> bool:
        return self.owner.is_nonnegative(self - _bound(other, math.ceil))

    def __le__(self, other: Any) -> bool:
        return self.owner.is_nonnegative(_bound(other, math.floor) - self)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, float):
            return self >= other and self <= other
        return self is other or (is_size(other) and self.owner.is_zero(self - other))

    def __bool__(self) -> bool:
        return not self.owner.is_zero(self)

    def __hash__(self) -> int:
        """So a set or a dictionary compares sizes as `same` does."""
        return object.__hash__(self)

    def __index__(self) -> int:
        self.owner.guards[Guard(self - self.samples[0], "==")] = None
        return self.samples[0]

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return format_size(self, self.owner.atom_text)

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self


def _bound(number: Any, rounding: Callable[[float], int]) -> Any:
    """The integer to compare with, in the place of a float."""
    if not isinstance(number, float):
        return number
    return rounding(max(-(2.0**80), min(number, 2.0**80)))


class SizeClass:
    """The symbols of one trace, and the guards that it has recorded.

    `definitions` has the symbols that a guard has shown to follow from others, as a mask's length
    follows from those of the tokens and the cache. A trace that finds one is worth repeating, on
    `inputs` that no longer use that symbol.

    In a class that `is_broad`, small sizes get no algorithms of their own. That suits training,
    where a short batch is too rare to repay a plan.
    """

    def __init__(
        self, numbers: Sequence[int], names: Sequence[str | None] = (), *, is_broad: bool = False
    ) -> None:
        """Numbers of one name share a symbol if they are equal. 0 and 1 are never symbolic."""
        self.is_broad = is_broad
        self.atoms: list[Atom] = []
        self.guards: dict[Guard, None] = {}
        self.definitions: dict[int, Size] = {}
        self.lower_bounds: dict[Size, int | None] = {}  # those that have been asked for
        # Polynomials by their terms, and results by their operands.
        self._known: dict[Any, Any] = {}
        self._inputs: list[Size] = []
        named: defaultdict[str | None, list[Symbolic]] = defaultdict(list)
        for position, number in enumerate(numbers):
            name = names[position] if position < len(names) else None
            self._inputs.append(self._input(position, number, name, named[name] if name else []))

    def _input(self, position: int, number: int, name: str | None, alike: list[Symbolic]) -> Size:
        count = sum(isinstance(x, Symbolic) for x in set(self._inputs))
        samples = number, *(sizes[count % len(sizes)] + count // len(sizes) for sizes in _TYPICAL)
        label = name if name and name.isidentifier() and not alike else f"s{position}"
        symbol: Any = self.atom(Atom("symbol", (position,), samples, 2, label))
        if number < 2:
            self.guards[Guard(symbol - number, "==")] = None
            return number
        for earlier in alike:
            is_equal = earlier.samples[0] == number
            self.guards[Guard(symbol - earlier, "==" if is_equal else "!=")] = None
            if is_equal:
                return earlier
        self.guards[Guard(symbol - 2, ">=")] = None
        alike.append(symbol)
        return symbol  # type: ignore[no-any-return]

    @property
    def inputs(self) -> list[Size]:
        """The size that stands for each of the call's numbers."""
        return list(map(self._refined, self._inputs))

    def _refined(self, size: Size) -> Size:
        if not (isinstance(size, Symbolic) and self.definitions):
            return size

        def value(number: int) -> Size:
            opcode, operands, *_ = self.atoms[number]
            if number in self.definitions:
                return self._refined(self.definitions[number])
            if opcode == "symbol":
                return self.polynomial({(number,): 1})
            return OPERATIONS[opcode](*map(self._refined, operands))

        return sum(factor * math.prod(map(value, atoms)) for atoms, factor in size.terms.items())

    def atom(self, atom: Atom) -> Size:
        self.atoms.append(atom)
        return self.polynomial({(len(self.atoms) - 1,): 1})

    def atom_text(self, number: int) -> str:
        opcode, operands, _, _, name = self.atoms[number]
        if opcode == "//":
            return f"({_bracketed(operands[0])}//{_bracketed(operands[1])})"
        return name or f"{opcode}({operands[0]}, {operands[1]})"

    def polynomial(self, terms: _Terms) -> Size:
        ordered = tuple(sorted([pair for pair in terms.items() if pair[1]]))
        if not ordered or not ordered[-1][0]:
            return ordered[0][1] if ordered else 0
        if (size := self._known.get(ordered)) is None:
            size = self._known[ordered] = object.__new__(Symbolic)
            size.owner, size.terms = self, dict(ordered)
            size.samples = tuple(
                sum(
                    k * math.prod([self.atoms[x].samples[n] for x in atoms]) for atoms, k in ordered
                )
                for n in range(1 + len(_TYPICAL))
            )
        return size

    def apply(self, operation: Callable[..., Size], a: Any, b: Any) -> Any:
        if not (is_size(a) and is_size(b)):  # a float, say
            a, b = (int(x) if isinstance(x, Symbolic) else x for x in (a, b))
            return _ON_NUMBERS[operation](a, b)
        if (result := self._known.get(key := (operation, a, b))) is None:
            a, b = (x if isinstance(x, Symbolic) else int(x) for x in (a, b))
            result = self._known[key] = operation(self, a, b)
        return result

    def is_nonnegative(self, size: Size) -> bool:
        if (known := _known_nonnegative(size)) is not None:
            return known
        holds = hint(size) >= 0
        self.guards[Guard(size if holds else -size - 1, ">=")] = None
        self._tighten(size if holds else -size - 1)
        return holds

    def is_zero(self, size: Size) -> bool:
        if not isinstance(size, Symbolic):
            return size == 0
        if _known_nonnegative(size - 1) or _known_nonnegative(-size - 1):
            return False
        holds = hint(size) == 0
        self.guards[Guard(size, "==" if holds else "!=")] = None
        if holds:
            self._solve(self._refined(size))
        else:
            for signed in filter(_known_nonnegative, (size, -size)):
                self._tighten(signed - 1)
        return holds

    def _tighten(self, nonnegative: Size) -> None:
        """Take a guard on one atom as its lower bound, so that what follows from it needs none."""
        terms = dict(_terms(nonnegative))
        constant = terms.pop((), 0)
        match list(terms.items()):
            case [((number,), factor)] if factor > 0:
                atom, least = self.atoms[number], -(constant // factor)
                if atom.lower_bound is None or atom.lower_bound < least:
                    self.atoms[number] = atom._replace(lower_bound=least)
                    self.lower_bounds.clear()

    def _solve(self, zero: Size) -> None:
        """Define one symbol by the others: if there is a choice, the one that is their sum."""
        terms = _terms(zero)
        used = [number for atoms in terms for number in atoms]
        if any(self.atoms[number].opcode != "symbol" for number in used):
            return
        solutions = [
            (number, self.polynomial({(number,): 1}) - zero * factor)
            for number in sorted(set(used), reverse=True)
            if used.count(number) == 1 and abs(factor := terms.get((number,), 0)) == 1
        ]
        solutions.sort(key=lambda solution: lower_bound(solution[1]) is None)
        self.definitions.update(solutions[:1])


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Symbolic) else {(): size} if size else {}


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> dict[_Monomial, int]:
    total: dict[_Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    return total


def _add(owner: SizeClass, a: Size, b: Size) -> Size:
    return owner.polynomial(_sum([*_terms(a).items(), *_terms(b).items()]))


def _multiply(owner: SizeClass, a: Size, b: Size) -> Size:
    left, right = _terms(a).items(), _terms(b).items()
    return owner.polynomial(_sum((tuple(sorted(x + y)), j * k) for x, j in left for y, k in right))


def _floor_divide(owner: SizeClass, a: Size, b: Size) -> Size:
    """Whole multiples of `b` stay outside the atom, so that equal quotients look alike."""
    is_positive = hint(b) > 0 and _known_nonnegative(b)
    if not is_positive and b <= 0:
        if not b:
            raise ZeroDivisionError("a size is divided by zero")
        return -a // -b
    whole, rest = divide(a, b)
    if is_static(rest) and (is_static(b) or not rest):
        return whole + (rest and rest // b)
    if is_static(b):
        if all(factor < 0 for atoms, factor in _terms(rest).items() if atoms):
            return whole - (b - 1 - rest) // b
        common = math.gcd(b, *(factor for atoms, factor in _terms(rest).items() if atoms))
        rest = owner.polynomial({atoms: factor // common for atoms, factor in _terms(rest).items()})
        b //= common
        match [(atoms, factor) for atoms, factor in _terms(rest).items() if atoms]:
            case [((number,), 1)] if inner := _static_quotient(owner.atoms[number]):
                return whole + (inner[0] + inner[1] * _terms(rest).get((), 0)) // (inner[1] * b)
    else:
        whole, rest = 0, a
    least = lower_bound(rest)
    if least is not None:
        least = least // b if is_static(b) else min(least, 0)
    return whole + _compound(owner, "//", rest, b, least)


def _static_quotient(atom: Atom) -> tuple[Size, int] | None:
    """The dividend and the divisor of a division by a number."""
    is_one = atom.opcode == "//" and is_static(atom.operands[1])
    return (atom.operands[0], atom.operands[1]) if is_one else None


def _compound(owner: SizeClass, opcode: str, a: Size, b: Size, least: int | None) -> Size:
    if (size := owner._known.get(key := (opcode, a, b))) is None:
        pairs = zip(_samples(a), _samples(b), strict=True)
        # Typical sizes may lie outside the class, where a divisor can be anything.
        samples = tuple(OPERATIONS[opcode](x, max(y, 1) if opcode == "//" else y) for x, y in pairs)
        size = owner._known[key] = owner.atom(Atom(opcode, (a, b), samples, least))
    return size


def _samples(size: Size) -> Sequence[int]:
    return size.samples if isinstance(size, Symbolic) else [size] * (1 + len(_TYPICAL))


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """A quotient and the rest, by long division. The rest need not lie between 0 and `b`."""
    owner = owner_of(a, b)
    if owner is None:
        return divmod(a, b)

    def degree(atoms: _Monomial) -> tuple[int, _Monomial]:
        return len(atoms), atoms[::-1]

    lead, lead_factor = max(_terms(b).items(), key=lambda term: degree(term[0]))
    quotient, passed = 0, set[_Monomial]()
    while pending := _terms(a).keys() - passed:
        passed.add(atoms := max(pending, key=degree))
        factor, others = _terms(a)[atoms], _without(atoms, lead)
        if others is not None and (factor % lead_factor == 0 or atoms == lead):
            step = owner.polynomial({others: factor // lead_factor})
            quotient, a = quotient + step, a - step * b
    return quotient, a


def _without(atoms: _Monomial, factors: _Monomial) -> _Monomial | None:
    rest = list(atoms)
    for number in factors:
        if number not in rest:
            return None
        rest.remove(number)
    return tuple(rest)


def lower_bound(size: Size) -> int | None:
    """A number that a size is never under, if one is evident.

    Each atom is its own lower bound plus something nonnegative. If the polynomial in those excesses
    has no negative factor, its constant is a bound: `m*n - n` is `2 + 2*x + y + x*y`.
    """
    if not isinstance(size, Symbolic):
        return size
    known = size.owner.lower_bounds
    if size not in known:
        least = _constant_after_shift(size)
        known[size] = _bound_by_quotient(size) if least is None else least
    return known[size]


def upper_bound(size: Size) -> int | None:
    least = lower_bound(-size)
    return None if least is None else -least


def _bound_by_quotient(size: Symbolic) -> int | None:
    """Eliminate the newest quotient: `k * (x // k)` lies between `x - k + 1` and `x`."""
    number = max(x for atoms in size.terms for x in atoms)
    quotient, factor = _static_quotient(size.owner.atoms[number]), size.terms.get((number,))
    if not (quotient and factor) or sum(number in atoms for atoms in size.terms) > 1:
        return None
    (dividend, divisor), others = quotient, size - size.owner.polynomial({(number,): factor})
    least = lower_bound(others * divisor + factor * (dividend - (divisor - 1 if factor > 0 else 0)))
    return None if least is None else -(-least // divisor)


def _constant_after_shift(size: Symbolic) -> int | None:
    shifted = []
    for atoms, factor in size.terms.items():
        parts: list[tuple[_Monomial, int]] = [((), factor)]
        for number in atoms:
            if (least := size.owner.atoms[number].lower_bound) is None:
                return None
            parts = [part for x, k in parts for part in (((*x, number), k), (x, k * least))]
        shifted += parts
    terms = _sum(shifted)
    return terms.pop((), 0) if all(k >= 0 for atoms, k in terms.items() if atoms) else None


def _known_nonnegative(size: Size) -> bool | None:
    if (least := lower_bound(size)) is not None and least >= 0:
        return True
    return False if (least := lower_bound(-size)) is not None and least > 0 else None


def owner_of(*sizes: Size) -> SizeClass | None:
    return next((size.owner for size in sizes if isinstance(size, Symbolic)), None)


def symbols_of(sizes: Iterable[Size]) -> dict[int, Size]:
    """The symbols that some sizes use, by their positions among a call's numbers."""
    found: dict[int, Size] = {}
    for size in sizes:
        if isinstance(size, Symbolic):
            for number in sorted({x for atoms in size.terms for x in atoms}):
                opcode, operands, *_ = size.owner.atoms[number]
                if opcode == "symbol":
                    found[operands[0]] = size.owner.polynomial({(number,): 1})
                else:
                    found |= symbols_of(operands)
    return found


def is_size(value: object) -> TypeGuard[Size]:
    return isinstance(value, int | Symbolic | np.integer)


def is_static(*sizes: Size) -> bool:
    return Symbolic not in map(type, sizes)


def hint(size: Size) -> int:
    """The value in the call that is being traced. Only messages may use it."""
    return size.samples[0] if isinstance(size, Symbolic) else size


def typical(size: Size) -> int:
    """The value where every dimension is some hundreds, for a choice that is right either way."""
    return (size.samples[1] or 1) if isinstance(size, Symbolic) else size


def is_broad(size: Size) -> bool:
    return isinstance(size, Symbolic) and size.owner.is_broad


def judged(size: Size) -> Size:
    """What a choice of algorithm compares: the size, or in a broad class its typical value."""
    return typical(size) if is_broad(size) else size


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal whatever the dimensions are, and not just by chance."""
    return a is b or (type(a) is not Symbolic and type(b) is not Symbolic and a == b)


def same_sizes(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return first is second or (len(first) == len(second) and all(map(same, first, second)))


def generally_at_most(a: Size, b: Size) -> bool:
    """`a <= b`, if that holds in general. What holds only for some sizes counts as false.

    That is enough for a caller which has a slower way that is always right.
    """
    if is_static(room := b - a):
        return room >= 0
    return min(_samples(room)[1:]) >= 0 and room >= 0


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a // b`, if that leaves no remainder whatever the dimensions are."""
    quotient, rest = divide(a, b)
    return quotient if same(rest, 0) else None


def minimum(first: Size, *others: Size) -> Size:
    for other in others:
        first = _extreme("min", first, other)
    return first


def maximum(first: Size, *others: Size) -> Size:
    for other in others:
        first = _extreme("max", first, other)
    return first


def _extreme(opcode: str, a: Size, b: Size) -> Size:
    if type(a) is int is type(b):
        return a if (a < b) == (opcode == "min") else b
    if _known_nonnegative(b - a):
        return a if opcode == "min" else b
    if _known_nonnegative(a - b):
        return b if opcode == "min" else a
    owner, bounds = owner_of(a, b), [x for x in map(lower_bound, (a, b)) if x is not None]
    assert owner is not None
    least = OPERATIONS[opcode](*bounds) if len(bounds) == 2 else None
    return _compound(
        owner, opcode, a, b, bounds[0] if opcode == "max" and len(bounds) == 1 else least
    )


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(size: Size, multiple: Size) -> Size:
    return ceildiv(size, multiple) * multiple


def format_size(size: Size, atom_text: Callable[[int], str]) -> str:
    """A size as a Python expression."""
    terms = []
    for atoms, factor in sorted(_terms(size).items(), key=lambda term: -len(term[0])):
        shown = [] if abs(factor) == 1 and atoms else [str(abs(factor))]
        terms.append(("- " if factor < 0 else "+ ") + "*".join([*shown, *map(atom_text, atoms)]))
    text = " ".join(terms) or "+ 0"
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def _bracketed(size: Size) -> str:
    text = repr(size)
    return text if text.isalnum() else f"({text})"


OPERATIONS: Mapping[str, Callable[..., Size]] = {
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
}
_ON_NUMBERS: Mapping[Any, Callable[[Any, Any], Any]] = {
    _add: operator.add,
    _multiply: operator.mul,
    _floor_divide: operator.floordiv,
}
