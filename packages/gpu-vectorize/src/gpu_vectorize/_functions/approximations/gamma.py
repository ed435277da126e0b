"""lgamma and tgamma. Both find `log |Γ(x)|` as the sum of two float64s, and tgamma raises it.

A small `x = n + t` steps to `2 + t`, where a polynomial serves, by `Γ(x + 1) = x Γ(x)`. A large one
takes Stirling's series. A negative one is reflected, by `Γ(x) Γ(-x) = -π / (x sin(π x))`.
"""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations.exponential import exp
from gpu_vectorize._functions.approximations.floats import Floats, two_sum
from gpu_vectorize._functions.approximations.logarithm import decompose, log
from gpu_vectorize._functions.approximations.power import log_pair
from gpu_vectorize._functions.approximations.special_coefficients import (
    HALF_LN_2PI,
    LGAMMA,
    SINC,
    STIRLING,
    STIRLING_FROM,
)
from gpu_vectorize._ir import Value, f32, f64, i32

# The factorials that float64 holds exactly. People compare them with `==`.
_FACTORIALS = tuple(map(math.factorial, range(23)))


def lgamma(f: Floats, x: Value) -> Value:
    high, low = _log_gamma(f, x.cast(f64))
    finite = (abs(high) < math.inf).select(high + low, math.inf).cast(f.type)
    return x.eq(x).select(finite, x)


def tgamma(f: Floats, x: Value) -> Value:
    high, low = _log_gamma(f, x.cast(f64))
    # Only a large positive `x` overflows, or a pole, of which all but zero give NaN below.
    high = (abs(high) < math.inf).select(high, math.inf)
    if f.type == f32:
        low = high - high.cast(f32).cast(f64)
    low = (abs(low) < 2**-10).select(low, 0)  # or else the result is 0 or infinite anyway
    size = exp(f, high.cast(f.type), low.cast(f.type))
    whole, half = f.op("floor", x).eq(x), f.op("floor", x) * 0.5
    negative = f.is_negative(x) & (f.op("floor", half).ne(half) | x.eq(0))
    result = (x.ne(x) | whole & (x < 0)).select(math.nan, negative.select(-size, size))
    return f.builder.if_(
        whole & (x > 0) & (x <= len(_FACTORIALS)),
        lambda: [f.builder.lookup(_FACTORIALS, x.cast(i32) - 1, f.type)],
        lambda: [result],
    )[0]


def _log_gamma(f: Floats, x: Value) -> tuple[Value, Value]:
    """The first part is infinite or NaN at a pole, on overflow, and where `x` is not finite."""
    wide, reflects = f.widened(), x < -0.5
    a = reflects.select(-x, x)
    large = a >= STIRLING_FROM
    n = f.op("rint", a)
    t = a - n
    factors = (n < 1).select(abs(a) * (1 + a), (n < 2).select(a, 1))
    for k in range(1, int(STIRLING_FROM) - 1):
        factors = (n > k + 1).select(factors * (a - k), factors)
    log_high, log_low = _log(f, large.select(a, factors))

    def stepped() -> tuple[Value, Value]:
        sign = (n < 2).select(wide.const(-1), 1)
        first, *rest = LGAMMA[f.bits]
        linear, lost = wide.two_product(t, wide.const(first))
        high, low = two_sum(sign * log_high, linear)
        tail = wide.mad(t * t, wide.polynomial(t, {64: rest}), wide.mad(sign, log_low, lost))
        return high, low + tail

    def stirling() -> tuple[Value, Value]:
        # (a - 1/2) (log(a) - 1) + (log(2π) - 1) / 2 + the series
        inverse = 1 / a
        series = inverse * wide.polynomial(inverse * inverse, {64: STIRLING[f.bits]})
        high, lost = wide.two_product(a - 0.5, log_high - 1)
        return high, wide.mad(a - 0.5, log_low, lost) + (series + float(HALF_LN_2PI - 0.5))

    high, low = f.builder.if_(large, stirling, stepped)

    def reflected() -> tuple[Value, Value]:
        sinc = wide.mad(t * t, wide.polynomial(t * t, {64: SINC[f.bits]}), 1)
        sine_high, sine_low = _log(f, a * abs(t) * sinc)
        total, lost = two_sum(-sine_high, -high)
        return total, lost - sine_low - low

    return two_sum(*f.builder.if_(reflects, reflected, lambda: (high, low)))


def _log(f: Floats, x: Value) -> tuple[Value, Value]:
    """A float64's logarithm, with a dozen more bits than the result needs."""
    wide = f.widened()
    return (log(wide, x), wide.const(0)) if f.type == f32 else log_pair(f, *decompose(wide, x))
