"""The beta function, and other relatives of gamma."""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations.special_coefficients import (
    HALF_LN_2PI,
    STIRLING,
    STIRLING_FROM,
)
from gpu_vectorize._functions.primitives import exp, lgamma, log, log1p
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.polygamma import digamma
from gpu_vectorize._functions.special.tools import (
    branch,
    floats,
    in_float64,
    is_odd,
    is_whole,
    polynomial,
)
from gpu_vectorize._ir import Value


def stirling_rest(a: Value) -> Value:
    """What `lgamma(a)` has beyond Stirling's formula, for a float64 from `STIRLING_FROM` on."""
    inverse = 1 / a
    return inverse * polynomial(inverse * inverse, STIRLING)


@composite(scipy="gammasgn")
def gammasgn(x: Value) -> Value:
    sign = ((x < 0) & is_odd(op("floor", x))).select(floats(x).const(-1), 1)
    undefined = x.ne(x) | (x < 0) & is_whole(x)
    return undefined.select(math.nan, x.eq(0).select(op("copysign", 1, x), sign))


@composite(digamma, scipy="loggamma")
def loggamma(x: Value) -> Value:
    return (x < 0).select(math.nan, lgamma(x))


def _arranged(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """The lesser operand and the greater, and whether their beta has the opposite sign.

    Where the poles of Γ(a) and Γ(a + b) cancel, the limit is `(-1)^b B(1 - a - b, b)`.
    """
    a, b = op("minimum", a, b), op("maximum", a, b)
    cancels = is_whole(a) & is_whole(b) & (b > 0) & (a + b <= 0)
    a = cancels.select(1 - a - b, a)
    return op("minimum", a, b), op("maximum", a, b), cancels & is_odd(b)


def _log_beta(a: Value, b: Value) -> Value:
    """For `a <= b`. Stirling's formula cancels the large terms before they are computed."""
    total = a + b

    def both_large() -> Value:
        rest = stirling_rest(a) + stirling_rest(b) - stirling_rest(total) + float(HALF_LN_2PI)
        return rest - 0.5 * log(b) - (a - 0.5) * log1p(b / a) - b * log1p(a / b)

    def one_large() -> Value:
        rest = stirling_rest(b) - stirling_rest(total)
        return rest + (a - (total - 0.5) * log1p(a / b)) - a * log(b)

    def a_small() -> Value:
        large = op("minimum", b, total) >= STIRLING_FROM
        first = lgamma(a)
        ratio = branch(large, one_large, lambda: lgamma(b) - lgamma(total))
        return first.eq(math.inf).select(first, first + ratio)

    value = branch(a >= STIRLING_FROM, both_large, a_small)
    is_pole = (b <= 0) & is_whole(b)
    return is_pole.select(math.inf, (b.eq(math.inf) & (a > 0)).select(-math.inf, value))


@in_float64
def _log_slope(a: Value, b: Value) -> Value:
    return digamma(a) - digamma(a + b)


@composite(_log_slope, lambda a, b: _log_slope(b, a), scipy="betaln")
@in_float64
def betaln(a: Value, b: Value) -> Value:
    return _log_beta(*_arranged(a, b)[:2])


@in_float64
def _beta_slope(a: Value, b: Value) -> Value:
    return beta(a, b) * _log_slope(a, b)


@composite(_beta_slope, lambda a, b: _beta_slope(b, a), scipy="beta")
@in_float64
def beta(a: Value, b: Value) -> Value:
    a, b, negated = _arranged(a, b)
    size = exp(_log_beta(a, b))
    sign = gammasgn(a) * gammasgn(b) * gammasgn(a + b)  # NaN at a pole, which counts as positive
    return ((sign < 0) ^ negated).select(-size, size)
