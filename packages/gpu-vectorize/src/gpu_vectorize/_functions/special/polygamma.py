"""The derivatives of lgamma. `primitives` needs them, so they name C's functions by opcode."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from gpu_vectorize._functions.approximations.special_coefficients import (
    DIGAMMA,
    DIGAMMA_FAR,
    DIGAMMA_LARGE,
    DIGAMMA_ROOT,
)
from gpu_vectorize._functions.record import MathFunction, composite, op
from gpu_vectorize._functions.special.tools import branch, floats, in_float64, polynomial
from gpu_vectorize._ir import Value

# Each order makes the code longer, so front ends offer no more than this.
HIGHEST_ORDER = 32
# From `_ASYMPTOTIC + order` on, this many terms of the asymptotic series fill a float64.
_ASYMPTOTIC = _TERMS = 10


def _cotangent(x: Value) -> Value:
    """cot(π x). Each half of the period takes the tangent of an angle within π/4."""
    t = x - op("rint", x)
    near = abs(t) < 0.25
    tangent = op("tan", math.pi * near.select(t, op("copysign", 0.5, t) - t))
    return near.select(1 / tangent, tangent)


def _digamma_slope(x: Value) -> Value:
    return polygamma(1)(x)


@composite(_digamma_slope, scipy="digamma psi", aten="digamma special_digamma special_psi")
def digamma(x: Value) -> Value:
    a = (x < 0).select(1 - x, x)

    def far() -> Value:
        inverse = 1 / a
        series = op("fma", inverse, polynomial(inverse * inverse, DIGAMMA_FAR), 0.5)
        return op("fma", -inverse, series, op("log", a))

    def near() -> Value:
        # Step into [1, 2] by f(x + 1) = f(x) + 1 / x. The steps are added as one fraction.
        shift = op("floor", a) - 1
        above, below = (a < 1).select(floats(a).const(-1), 0), (a < 1).select(a, 1)
        for k in range(1, int(DIGAMMA_LARGE) - 1):
            above = (shift >= k).select(op("fma", above, a - k, below), above)
            below = (shift >= k).select(below * (a - k), below)
        high, low = floats(a).split(DIGAMMA_ROOT)
        z = a - shift
        return (z - high - low) * polynomial(z - 1.5, DIGAMMA) / z + above / below

    right = branch(a >= DIGAMMA_LARGE, far, near)
    return branch(
        x < 0,
        lambda: op("rint", x).eq(x).select(math.nan, op("fma", -math.pi, _cotangent(x), right)),
        lambda: right,
    )


@functools.cache
def polygamma(order: int) -> MathFunction:
    """The derivative of digamma of this order."""
    if order == 0:
        return digamma
    definition = in_float64(functools.partial(_polygamma, order))
    slopes = (lambda x: polygamma(order + 1)(x),)
    return MathFunction(f"polygamma{order}", ("x",), definition, {}, slopes)


def _polygamma(n: int, x: Value) -> Value:
    """`(-1)^(n+1) n! Σ (x + k)^-(n+1)`: the first terms, and the rest by Euler and Maclaurin."""
    a, sign = (x < 0).select(1 - x, x), 1 if n % 2 else -1
    shift = _ASYMPTOTIC + n
    inverse = 1 / (a + shift)
    series = [
        float(_bernoulli(2 * k) * math.comb(2 * k + n - 1, n - 1) / n) for k in range(_TERMS + 1)
    ]
    rest = op("fma", inverse, 0.5, polynomial(inverse * inverse, {64: series}))
    total = _power(inverse, n) * rest
    for k in reversed(range(shift)):
        total = total + _power(1 / (a + k), n + 1)
    right = total * float(sign * math.factorial(n))

    def left() -> Value:
        # The derivatives of c = cot(π x) are polynomials in it, since c' = -π (1 + c²).
        terms = [0, 1]
        for _ in range(n):
            slope = [power * term for power, term in enumerate(terms)][1:]
            terms = [p + q for p, q in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
        scaled = [term * sign * math.pi ** (n + 1) for term in terms]
        return floats(x).horner(_cotangent(x), scaled) - right * sign

    return branch(x < 0, left, lambda: right)


def _power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)
