"""The regularised incomplete gamma and beta functions.

Each is the probability on one side of `x`. The side that is away from the mean is computed, as the
density times a series or a continued fraction, and the other side is one minus that. Those take
about √a terms, so large parameters integrate the density instead. No loop runs long.

The slope along `x` is the density. The slope along a parameter is that of the method itself.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpu_vectorize._functions.approximations.special_coefficients import HALF_LN_2PI, STIRLING_FROM
from gpu_vectorize._functions.primitives import exp, expm1, lgamma, log, log1p
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.beta import betaln, stirling_rest
from gpu_vectorize._functions.special.entropy import xlog1py, xlogy
from gpu_vectorize._functions.special.tools import (
    branch,
    continued_fraction,
    floats,
    in_float64,
    series,
)
from gpu_vectorize._ir import Value, f64, i32

_LARGE = 500  # parameters from here on are integrated
_NODES = 32
_DECAY = 50  # the integral stops about where the density has fallen by e^_DECAY
_SMALL_X = 1.1  # below this, the upper gamma function's continued fraction is slow


class Tails(NamedTuple):
    """The probability on each side of `x`, and the density there of its logarithm or its logit."""

    below: Value
    above: Value
    density: Value


def _tail_integral(slope: Value, *factors: tuple[Value, Value]) -> Value:
    """The integral over `u > 0` of `exp(-slope u - Σ weight _bend(u scale))`, by Gauss-Legendre.

    That is a density over its value at `u = 0`. Each factor is a weight and a scale.
    """
    curvature = sum((weight * scale * scale for weight, scale in factors), start=slope * 0)
    reach = 2 * _DECAY / (slope + op("hypot", slope, op("sqrt", 2 * _DECAY * curvature)))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    builder = slope.builder

    def step(index: Value, total: Value) -> list[Value]:
        u = builder.lookup((nodes + 1) / 2, index, f64) * reach
        fall = sum((weight * _bend(u * scale) for weight, scale in factors), start=slope * u)
        return [index + 1, op("fma", builder.lookup(weights / 2, index, f64), exp(-fall), total)]

    start = [builder.const(0, i32), builder.const(0, f64)]
    return builder.while_(start, lambda index, _: index < _NODES, step, brief=True)[1] * reach


def _bend(excess: Value, ratio: Value | None = None) -> Value:
    """`excess - log(ratio)`, where `ratio` is `1 + excess`, with no cancellation near 1."""
    # log(1 + e) = 2 atanh(s), where s = e / (2 + e), and e - 2 s = e s.
    s = excess / (2 + excess)
    odd_terms = floats(s).polynomial(s * s, {64: [2 / k for k in range(3, 37, 2)]})
    far = excess - log(1 + excess if ratio is None else ratio)
    return (abs(s) < 1 / 3).select(s * op("fma", -s * s, odd_terms, excess), far)


def _poisson(a: Value, x: Value) -> Value:
    """`x^a e^-x / Γ(a + 1)`."""

    def large() -> Value:
        fall = op("fma", a, _bend((x - a) / a, x / a), stirling_rest(a) + float(HALF_LN_2PI))
        return exp(-fall) / op("sqrt", a)

    return branch(a >= STIRLING_FROM, large, lambda: exp(a * log(x) - _lgamma1p(a) - x))


def _lgamma1p(a: Value) -> Value:
    """`lgamma(1 + a)`, with what the sum's rounding lost, which matters only for a tiny `a`."""
    rounded = 1 + a
    return op("fma", (a < 0.25).select(a - (rounded - 1), 0), -np.euler_gamma, lgamma(rounded))


def gamma_tails(a: Value, x: Value, *, exact_above: bool) -> Tails:
    """For positive, finite operands. Without `exact_above`, a tiny `a` loses the upper tail."""
    beyond = (x > a) & (x > _SMALL_X)

    def integrated() -> Value:
        toward = beyond.select(1 / x, -1 / x)
        return _tail_integral((x - a + 1) * toward, (a - 1, toward)) * (a / x)

    def term(n: Value) -> tuple[Value, Value, Value]:
        return n * (a - n), n * op("maximum", abs(a - n), 0.5), x - a + op("fma", n, 2, 1)

    def summed() -> Value:
        return branch(
            beyond,
            lambda: a * continued_fraction(x - a + 1, term),
            lambda: series(floats(a).const(1), lambda n: x / (a + n)),
        )

    def nearly_all_below() -> Value:
        # 1 - x^a / Γ(a + 1) (1 + a Σ (-x)^n / (n! (a + n))), with the ones cancelled exactly.
        exponent = a * log(x) - _lgamma1p(a)
        total = series(x / (a + 1), lambda n: -x * (a + n) / ((n + 1) * (a + n + 1)))
        return op("fma", a * total, exp(exponent), -expm1(exponent))

    mass = _poisson(a, x)
    is_integrated = (a >= _LARGE) & (abs(x - a) < a * 0.5)
    tail = op("minimum", mass * branch(is_integrated, integrated, summed), 1)
    below, above = beyond.select(1 - tail, tail), beyond.select(tail, 1 - tail)
    exact = branch((a < 1) & ~beyond, nearly_all_below, lambda: above) if exact_above else above
    return Tails(below, exact, a * mass)


def _incomplete_gamma(a: Value, x: Value, *, upper: bool) -> Value:
    def inside() -> Value:
        tails = gamma_tails(a, x, exact_above=upper)
        return tails.above if upper else tails.below

    def edge() -> Value:
        none, whole = x.eq(0) | a.eq(math.inf), a.eq(0) | x.eq(math.inf)
        return ((a >= 0) & (x >= 0) & (none ^ whole)).select(
            (none if upper else whole).cast(f64), math.nan
        )

    return branch((op("minimum", a, x) > 0) & (op("maximum", a, x) < math.inf), inside, edge)


@in_float64
def _gamma_density(a: Value, x: Value) -> Value:
    return branch(
        (a >= STIRLING_FROM) & (x > 0) & (x < math.inf),
        lambda: _poisson(a, x) * a / x,
        lambda: x.eq(math.inf).select(0, exp(xlogy(a - 1, x) - lgamma(a) - x)),
    )


@composite(None, _gamma_density, scipy="gammainc", aten="igamma special_gammainc")
@in_float64
def gammainc(a: Value, x: Value) -> Value:
    return _incomplete_gamma(a, x, upper=False)


@composite(
    None, lambda a, x: -_gamma_density(a, x), scipy="gammaincc", aten="igammac special_gammaincc"
)
@in_float64
def gammaincc(a: Value, x: Value) -> Value:
    return _incomplete_gamma(a, x, upper=True)


def _shortfall(a: Value, b: Value, x: Value) -> Value:
    """`a - (a + b) x`, or how far `x` is below the mean, with no rounding before it cancels."""
    high, low = floats(x).two_product(b, x)
    rest = 1 - x
    return op("fma", a, rest, -high) + op("fma", a, (1 - rest) - x, -low)


def _binomial(a: Value, b: Value, x: Value) -> Value:
    """`x^a (1 - x)^b / B(a, b)`."""

    def large() -> Value:
        total, gap = a + b, _shortfall(a, b, x)
        fall = a * _bend(-gap / a, x * total / a) + b * _bend(gap / b, (1 - x) * total / b)
        rest = stirling_rest(a) + stirling_rest(b) - stirling_rest(total) + float(HALF_LN_2PI)
        return exp(-fall - rest) * op("sqrt", a / total * b)

    return branch(
        op("minimum", a, b) >= STIRLING_FROM,
        large,
        lambda: exp(a * log(x) + b * log1p(-x) - betaln(a, b)),
    )


def beta_tails(a: Value, b: Value, x: Value) -> Tails:
    """For positive, finite parameters, and an `x` between 0 and 1."""
    # I(a, b, x) = 1 - I(b, a, 1 - x), so only the lower tail of `p`, `q` and `u` is needed.
    below = _shortfall(a, b, x)
    beyond = below + 1 < x + x
    p, q, gap = beyond.select(b, a), beyond.select(a, b), beyond.select(-below, below)
    u, v = beyond.select(1 - x, x), beyond.select(x, 1 - x)

    def integrated() -> Value:
        slope = (gap + u - v) / (u * v)
        return _tail_integral(slope, (p - 1, -1 / u), (q - 1, 1 / v)) / (u * v)

    def term(n: Value) -> tuple[Value, Value, Value]:
        """DiDonato and Morris's fraction (1992), which stays accurate for a `u` near 1."""
        middle = p + (n + n - 1)
        share = n * u / middle
        common = (p + (n - 1)) / middle * (p + q + (n - 1)) * u * share
        rest = (p + n) / (middle + 2) * (gap + 1 + n * (1 + v))
        return (
            common * (q - n),
            common * op("maximum", abs(q - n), 0.5),
            n + share * (q - n) + rest,
        )

    def summed() -> Value:
        return continued_fraction(p / (p + 1) * (gap + 1), term)

    lesser = op("minimum", a, b)
    is_integrated = (lesser >= _LARGE) & (abs(gap) < lesser * 0.5)
    mass = _binomial(a, b, x)
    tail = op("minimum", mass * branch(is_integrated, integrated, summed), 1)
    return Tails(beyond.select(1 - tail, tail), beyond.select(tail, 1 - tail), mass)


def _incomplete_beta(a: Value, b: Value, x: Value, *, upper: bool) -> Value:
    def inside() -> Value:
        tails = beta_tails(a, b, x)
        return tails.above if upper else tails.below

    def edge() -> Value:
        # With a parameter at its limit, all the probability is at one end.
        at_0, at_1 = a.eq(0) | b.eq(math.inf), b.eq(0) | a.eq(math.inf)
        both = a.eq(b) & (at_0 | at_1)
        defined = (op("minimum", a, b) >= 0) & (x >= 0) & (x <= 1) & ~both
        whole = x.eq(1) | at_0 & (x > 0)
        return defined.select((~whole if upper else whole).cast(f64), math.nan)

    positive = op("minimum", op("minimum", a, b), x) > 0
    return branch(positive & (op("maximum", a, b) < math.inf) & (x < 1), inside, edge)


@in_float64
def _beta_density(a: Value, b: Value, x: Value) -> Value:
    return branch(
        (op("minimum", a, b) >= STIRLING_FROM) & (x > 0) & (x < 1),
        lambda: _binomial(a, b, x) / (x * (1 - x)),
        lambda: exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)),
    )


@composite(None, None, _beta_density, scipy="betainc")
@in_float64
def betainc(a: Value, b: Value, x: Value) -> Value:
    return _incomplete_beta(a, b, x, upper=False)


@composite(None, None, lambda a, b, x: -_beta_density(a, b, x), scipy="betaincc")
@in_float64
def betaincc(a: Value, b: Value, x: Value) -> Value:
    return _incomplete_beta(a, b, x, upper=True)
