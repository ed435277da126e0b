"""The one kind that numbers take where paths meet, in a loop's variable, or in a list.

That is their `result_type`, except that a Python int never takes a type that cannot hold it:

    best = -1                   `best` stays a Python int. With 0 for -1 it would be a uint8.
    for v in uint8_row:
        best = max(best, v)

A scalar argument has no known size, so it takes the type and is checked against it at run time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from gpu_vectorize._ir import Value, i64
from gpu_vectorize._python.ufuncs import (
    ANY_TYPE,
    PYTHON_INTS,
    Kind,
    Numeric,
    Scalar,
    TypeRules,
    Weak,
    bounds_of,
    kind_of,
    limits,
    storage,
)

_NARROWEST = Weak(bool)


@dataclass(frozen=True)
class CommonKind:
    """`promoted` is the `result_type`, and the Python ints among the numbers span `must_fit`."""

    kind: Kind = _NARROWEST
    promoted: Kind = _NARROWEST
    must_fit: tuple[int, int] = field(default=ANY_TYPE, compare=False)
    array_sites: frozenset[Hashable] = frozenset()

    def admitting(self, rules: TypeRules, numbers: Iterable[Numeric]) -> CommonKind:
        """The common kind of these numbers too."""
        numbers = list(numbers)
        promoted = rules.unify([self.promoted, *map(kind_of, numbers)])
        sites = self.array_sites.union(*(x.array_sites for x in numbers if isinstance(x, Scalar)))
        common = _resolved(promoted, [self.must_fit, *map(must_fit, numbers)])
        return replace(common, array_sites=sites)

    def joined(self, rules: TypeRules, other: CommonKind) -> CommonKind:
        promoted = rules.unify([self.promoted, other.promoted])
        return _resolved(promoted, [self.must_fit, other.must_fit])

    def settled(self) -> CommonKind:
        """The same kind. If it is Python's int, its numbers may now be of any size."""
        return replace(self, must_fit=limits(i64)) if self.promoted == Weak(int) else self

    def number(self, parts: tuple[Value, ...]) -> Scalar:
        """A number of this kind, which may be any of those that it was found for."""
        return Scalar(self.kind, parts, None, self.must_fit, self.array_sites)


def common_kind(rules: TypeRules, numbers: Iterable[Numeric]) -> Kind:
    return CommonKind().admitting(rules, numbers).kind


def must_fit(x: Numeric) -> tuple[int, int]:
    if kind_of(x) not in PYTHON_INTS:
        return ANY_TYPE
    return (isinstance(x, Scalar) and x.must_fit) or bounds_of(x)


def _resolved(promoted: Kind, spans: list[tuple[int, int]]) -> CommonKind:
    span = low, high = min(low for low, _ in spans), max(high for _, high in spans)
    kind, type_ = promoted, storage(promoted)
    if type_.is_integer and type_ != i64:
        lowest, highest = limits(type_)
        if low < lowest or high > highest:
            kind = Weak(int, is_unsigned=high > limits(i64)[1])
    return CommonKind(kind, promoted, span)
