"""Bessel functions of any real order `v`.

| function | small operands                          | large operands                        |
| I        | the power series                        | Debye's expansion                     |
| K        | its integral, by the trapezoidal rule   | Debye's expansion                     |
| J and Y  | Hankel's integral for an order below 1  | Debye's expansion for an order below x |

J and Y then rise to their order by the recurrence. That is unstable for J once the order passes
`x`, so there J comes from its power series, or from Y by the Wronskian. Negative orders are
reflected. The slope along the order is that of the method itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from gpu_vectorize._functions.primitives import asin, atan, cos, exp, lgamma, log, log1p, sin, sinh
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.entropy import xlogy
from gpu_vectorize._functions.special.tools import (
    NEGLIGIBLE,
    branch,
    continued_fraction,
    floats,
    in_float64,
    is_odd,
    is_whole,
    series,
)
from gpu_vectorize._ir import Value

_DEBYE_TERMS = 14
_MODIFIED_FROM, _OSCILLATING_FROM = 40, 50  # of `hypot(v, x)` and of `x`, for so many terms
_TURNING_WIDTH = 13  # Debye's expansion fails within this many cube roots of `x` from `v = x`
_GREATEST_TURNING_ORDER = 1e12  # beyond which the recurrence would take too long


@functools.cache
def _debye_polynomials() -> list[list[float]]:
    """The coefficients of each `U_k(p) / p^k`, as a polynomial in `p²`."""
    rows = [[Fraction(1)]]
    for k in range(_DEBYE_TERMS - 1):
        row = [Fraction(0)] * (k + 2)
        for j, coefficient in enumerate(rows[-1]):
            power = k + 2 * j
            row[j] += coefficient * (Fraction(power, 2) + Fraction(1, 8 * (power + 1)))
            row[j + 1] -= coefficient * (Fraction(power, 2) + Fraction(5, 8 * (power + 3)))
        rows.append(row)
    return [[float(coefficient) for coefficient in row] for row in rows]


def _debye_sums(v: Value, root: Value, sign: int) -> tuple[Value, Value]:
    """The even and the odd terms of the expansion, where `root² = x² + sign v²`."""
    f, inverse = floats(v), 1 / root
    square, p_squared = sign * inverse * inverse, sign * (v * inverse) * (v * inverse)
    sums = [f.const(0), f.const(0)]
    for k, row in reversed([*enumerate(_debye_polynomials())]):
        sums[k % 2] = op("fma", sums[k % 2], square, f.horner(p_squared, row) if k else 1)
    return sums[0], sums[1] * inverse


def _power_series(v: Value, x: Value, sign: int) -> tuple[Value, Value]:
    """I, or with a negative sign J, as a factor's logarithm and a sum."""
    quarter = x * x * (sign / 4)
    total = series(floats(x).const(1), lambda n: quarter / (n * (n + v)))
    return xlogy(v, x * 0.5) - lgamma(v + 1), total


def _trapezoid(
    step: Value, at_zero: Sequence[Value], at: Callable[[Value], Sequence[Value]]
) -> list[Value]:
    """Integrals over the whole line. `at(t)` gives the sum of each integrand at `t` and at `-t`.

    The integrands are analytic and fall very fast, so the error is exponentially small.
    """

    def add(n: Value, _: Value, *totals: Value) -> list[Value]:
        terms = at(n * step)
        totals = tuple(total + term for total, term in zip(totals, terms, strict=True))
        term_size, total_size = (sum(map(abs, xs[1:]), abs(xs[0])) for xs in (terms, totals))
        return [n + 1, term_size > total_size * NEGLIGIBLE, *totals]

    one = floats(step).const(1)
    state = step.builder.while_([one, one > 0, *at_zero], lambda _, goes_on, *__: goes_on, add)
    return [total * step for total in state[2:]]


def _step_for(size: Value) -> Value:
    """The integrands have a width of `1 / √size`, and singularities at a distance of `π / 2`."""
    return 0.45 / op("sqrt", size + 8)


def _times_exp(factor: Value, exponent: Value) -> Value:
    root = exp(exponent * 0.5)  # the whole would overflow before the product does
    return factor * root * root


def _modified_debye(v: Value, x: Value, shift: Value, sign: int) -> Value:
    """`I exp(shift - x)`, or with a negative sign `K exp(shift + x)`."""
    root = op("hypot", v, x)
    even, odd = _debye_sums(v, root, 1)
    excess = v * (v / (root + x))  # of the root over x
    exponent = excess - v * log1p((v + excess) / x)
    factor = (even + sign * odd) / op("sqrt", root) * (math.pi**-sign / 2) ** 0.5
    return _times_exp(factor, sign * exponent + shift)


def _i(v: Value, x: Value, shift: Value) -> Value:
    """`I exp(shift - x)`, for operands that are not negative."""

    def small() -> Value:
        exponent, total = _power_series(v, x, 1)
        return _times_exp(total, exponent + (shift - x))

    is_large = (op("hypot", v, x) >= _MODIFIED_FROM) & (x > 0)
    return branch(is_large, lambda: _modified_debye(v, x, shift, 1), small)


def _k(v: Value, x: Value, shift: Value) -> Value:
    """`K exp(shift + x)`, where `K` is half the integral of `exp(v t - x cosh t)`."""

    def at(t: Value) -> list[Value]:
        half = sinh(t * 0.5)
        fall = 2 * x * half * half
        return [exp(v * t - fall) + exp(-v * t - fall)]

    def small() -> Value:
        return _trapezoid(_step_for(size), [floats(x).const(1)], at)[0] * (exp(shift) * 0.5)

    def inside() -> Value:
        return branch(size >= _MODIFIED_FROM, lambda: _modified_debye(v, x, shift, -1), small)

    size, infinity = op("hypot", v, x), floats(x).const(math.inf)
    return branch(x > 0, inside, lambda: (x.eq(0) & v.eq(v)).select(infinity, math.nan))


def _rotated(number: Sequence[Value], by: Sequence[Value]) -> list[Value]:
    """A product of complex numbers, each as its two parts."""
    (real, imag), (cosine, sine) = number, by
    return [real * cosine - imag * sine, real * sine + imag * cosine]


def _half_turns(v: Value) -> tuple[Value, Value]:
    """`cos(π v)` and `sin(π v)`, each with exact zeros."""
    whole = op("rint", v)
    rest, sign = (v - whole) * math.pi, is_odd(whole).select(floats(v).const(-1), 1)
    return sign * sin((0.5 - abs(v - whole)) * math.pi), sign * sin(rest)


def _hankel_integrals(v: Value, x: Value) -> list[Value]:
    """`(J + iY) exp(-ix)` for the orders `v` and `v + 1`, along the path of steepest descent.

    That is the integral of `exp(-x sinh t tanh t - v w) w' / (π i)`, for `w = t + i (π/2 + gd t)`.
    """

    def at(t: Value) -> list[Value]:
        sine, growth = sinh(t), exp(t)
        sech = 1 / (growth - sine)
        tanh, angle = sine * sech, v * atan(sine)
        fall, cosine, turn = x * sine * tanh, cos(angle), sin(angle)
        sides = []
        for sign, scale in (1, 1 / growth), (-1, growth):
            size = exp(-fall - sign * v * t)
            own = _rotated((size, size * sech), (cosine, -sign * turn))
            sides.append([*own, *_rotated(own, (sech * scale, -sign * tanh * scale))])
        return [right + left for right, left in zip(*sides, strict=True)]

    parts = _trapezoid(_step_for(x), [floats(x).const(1)] * 4, at)
    cosine, sine = (y / math.pi for y in _half_turns((v + 1) * -0.5))
    return [*_rotated(parts[:2], (cosine, sine)), *_rotated(parts[2:], (sine, -cosine))]


def _hankel_debye(v: Value, x: Value) -> list[Value]:
    """`(J + iY) exp(-ix)`, for an order that is well below `x`."""
    root = op("sqrt", x - v) * op("sqrt", x + v)
    even, odd = _debye_sums(v, root, -1)
    size = math.sqrt(2 / math.pi) / op("sqrt", root)
    turned = _rotated((even * size, -odd * size), _half_turns(-0.25 - v * 0.5))
    angle = v * (asin(v / x) - v / (x + root))
    return _rotated(turned, (cos(angle), sin(angle)))


def _j_and_y(v: Value, x: Value) -> Sequence[Value]:
    """For finite operands, a positive `x`, and an order that is not negative."""
    b, is_far = x.builder, x >= _OSCILLATING_FROM
    highest = x - _TURNING_WIDTH * exp(log(x) / 3) - 1
    steps = is_far.select(op("maximum", op("ceil", v - highest), 0), op("floor", v))
    is_beyond = v > 2 * x + 400  # where J underflows and Y overflows
    is_hopeless = (steps > 0) & (v > _GREATEST_TURNING_ORDER)
    first = (is_beyond | is_hopeless).select(0, v - steps)
    parts = b.if_(
        is_far,
        lambda: [*_hankel_debye(first, x), *_hankel_debye(first + 1, x)],
        lambda: _hankel_integrals(first, x),
    )
    phase = cos(x), sin(x)

    def goes_on(n: Value, _: Value, y: Value, *__: Value) -> Value:
        return (n < steps) & (abs(y) < math.inf) & ~(is_beyond | is_hopeless)

    def rise(n: Value, j: Value, y: Value, j_next: Value, y_next: Value) -> list[Value]:
        factor = 2 * (first + n + 1) / x
        return [n + 1, j_next, y_next, op("fma", factor, j_next, -j), op("fma", factor, y_next, -y)]

    state = [floats(x).const(0), *_rotated(parts[:2], phase), *_rotated(parts[2:], phase)]
    _, j, y, _, y_next = b.while_(state, goes_on, rise)
    overflows = is_beyond | ~(abs(y) < math.inf)

    def by_wronskian() -> Value:
        def term(n: Value) -> tuple[Value, Value, Value]:
            return floats(x).const(-1), floats(x).const(1), 2 * (v + n + 1) / x

        ratio = continued_fraction(2 * (v + 1) / x, term, most_terms=math.inf)  # of J's to `v + 1`
        return (abs(y_next) < math.inf).select(2 / math.pi / x / (ratio * y - y_next), 0)

    j = branch((v > x) & ~overflows & ~is_hopeless, by_wronskian, lambda: overflows.select(0, j))
    is_unknown = is_hopeless & ~is_beyond
    return is_unknown.select(math.nan, j), is_unknown.select(
        math.nan, overflows.select(-math.inf, y)
    )


def _oscillating(v: Value, x: Value, *, second_kind: bool) -> Value:
    f, order = floats(x), (v < 0).select(-v, v)
    is_near = x * x < 4 * (order + 1)
    is_wanted = (x > 0) & (op("maximum", order, x) < math.inf)
    if not second_kind:
        is_wanted &= ~is_near | (v < 0)

    def edge() -> list[Value]:
        return [f.const(math.nan), (x.eq(0) & v.eq(v)).select(f.const(-math.inf), math.nan)]

    def near() -> Value:
        exponent, total = _power_series(order, x, -1)
        return total * exp(exponent)

    j, y = x.builder.if_(is_wanted, lambda: _j_and_y(order, x), edge)
    j = branch(is_near if not second_kind else is_near & (v < 0), near, lambda: j)
    cosine, sine = _half_turns(order)
    if second_kind:
        return (v < 0).select(sine * j + _weighted(cosine, y), y)
    return (v < 0).select(cosine * j - _weighted(sine, y), j)


def _weighted(weight: Value, y: Value) -> Value:
    """A product that is zero where the weight is, even if `y` has overflowed."""
    return (weight.eq(0) & abs(y).eq(math.inf)).select(0, weight * y)


def _with_parity(v: Value, x: Value, at_abs: Value) -> Value:
    """Only a whole order is real for a negative `x`."""
    mirrored = is_whole(v).select(is_odd(v).select(-at_abs, at_abs), math.nan)
    return (x < 0).select(mirrored, at_abs)


def _first_modified(v: Value, x: Value, *, scaled: bool) -> Value:
    order, size = (v < 0).select(-v, v), abs(x)
    shift = floats(x).const(0) if scaled else size
    value = _i(order, size, shift)

    def reflected() -> Value:
        weight = _half_turns(order)[1] * (2 / math.pi)
        return value + _weighted(weight, _k(order, size, shift - 2 * size))

    at_size = branch(v < 0, reflected, lambda: value)
    is_limit = size.eq(math.inf) & (order < math.inf)
    return _with_parity(v, x, is_limit.select(0 if scaled else math.inf, at_size))


def _neighbours(function: Callable[..., Value], v: Value, x: Value, sign: int) -> Value:
    """Half the sum or the difference of the next lower and the next higher order."""
    return (function(v - 1, x) + sign * function(v + 1, x)) * 0.5


@in_float64
def _jv_slope(v: Value, x: Value) -> Value:
    return _neighbours(jv, v, x, -1)


@composite(None, _jv_slope, scipy="jv")
@in_float64
def jv(v: Value, x: Value) -> Value:
    return _with_parity(v, x, _oscillating(v, abs(x), second_kind=False))


@in_float64
def _yv_slope(v: Value, x: Value) -> Value:
    return _neighbours(yv, v, x, -1)


@composite(None, _yv_slope, scipy="yv")
@in_float64
def yv(v: Value, x: Value) -> Value:
    return _oscillating(v, x, second_kind=True)


@in_float64
def _iv_slope(v: Value, x: Value) -> Value:
    return _neighbours(iv, v, x, 1)


@composite(None, _iv_slope, scipy="iv")
@in_float64
def iv(v: Value, x: Value) -> Value:
    return _first_modified(v, x, scaled=False)


@in_float64
def _ive_slope(v: Value, x: Value) -> Value:
    return _neighbours(ive, v, x, 1) - x.eq(0).select(0, op("copysign", 1, x)) * ive(v, x)


@composite(None, _ive_slope, scipy="ive")
@in_float64
def ive(v: Value, x: Value) -> Value:
    return _first_modified(v, x, scaled=True)


@in_float64
def _kv_slope(v: Value, x: Value) -> Value:
    return -_neighbours(kv, v, x, 1)


@composite(None, _kv_slope, scipy="kv")
@in_float64
def kv(v: Value, x: Value) -> Value:
    return (x.eq(math.inf) & (abs(v) < math.inf)).select(0, _k(abs(v), x, -x))


@in_float64
def _kve_slope(v: Value, x: Value) -> Value:
    return kve(v, x) - _neighbours(kve, v, x, 1)


@composite(None, _kve_slope, scipy="kve")
@in_float64
def kve(v: Value, x: Value) -> Value:
    return _k(abs(v), x, floats(x).const(0))
