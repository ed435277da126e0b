"""What the special functions are built from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._functions.record import op
from gpu_vectorize._ir import Value, f64

NEGLIGIBLE = 2.0**-55
_MOST_TERMS = 1000  # several times what a sum needs, wherever it is the method

# Given `n`, a continued fraction's nth numerator, a bound on its size, and the nth denominator.
_Term = Callable[[Value], tuple[Value, Value, Value]]


def floats(x: Value) -> Floats:
    """The tools for the type of `x`. A composite knows no target, so it always uses `fma`."""
    return Floats(x.builder, x.type, has_fma=True)


def polynomial(x: Value, table: Mapping[int, Sequence[float]]) -> Value:
    return floats(x).polynomial(x, table)


def branch(condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """A choice between forms that are too long to compute both where only one is needed."""
    return condition.builder.if_(condition, lambda: [then()], lambda: [otherwise()])[0]


def in_float64(definition: Callable[..., Value]) -> Callable[..., Value]:
    """Compute in float64 whatever the operands' type, and round once."""

    @functools.wraps(definition)
    def widened(*operands: Value) -> Value:
        return definition(*(x.cast(f64) for x in operands)).cast(operands[0].type)

    return widened


def is_whole(x: Value) -> Value:
    return op("floor", x).eq(x)


def is_odd(whole: Value) -> Value:
    return ~is_whole(whole * 0.5)


def series(first: Value, ratio: Callable[[Value], Value]) -> Value:
    """The sum of terms of which the nth is `ratio(n)` times the one before."""

    def goes_on(n: Value, term: Value, total: Value) -> Value:
        return (abs(term) > abs(total) * NEGLIGIBLE) & (n < _MOST_TERMS)

    def step(n: Value, term: Value, total: Value) -> list[Value]:
        term = term * ratio(n)
        return [n + 1, term, total + term]

    state = [floats(first).const(1), first, first]
    return first.builder.while_(state, goes_on, step, brief=True)[-1]


def continued_fraction(first: Value, term: _Term, most_terms: float = _MOST_TERMS) -> Value:
    """`1 / (first + a1 / (b1 + a2 / (b2 + ...)))`, as a sum of differences (Steed's method).

    It stops by a bound on the differences. They vanish themselves once a numerator does, while
    their slopes do not.
    """

    def goes_on(n: Value, _: Value, __: Value, bound: Value, total: Value) -> Value:
        return (bound > abs(total) * NEGLIGIBLE) & (n < most_terms)

    def step(n: Value, last: Value, change: Value, bound: Value, total: Value) -> list[Value]:
        above, size, below = term(n)
        ratio = 1 / op("fma", above, last, below)
        change = change * (-above * last * ratio)
        return [n + 1, ratio, change, bound * abs(size * last * ratio), total + change]

    start = 1 / first
    state = [floats(first).const(1), start, start, abs(start), start]
    return first.builder.while_(state, goes_on, step, brief=most_terms <= _MOST_TERMS)[-1]
