"""Hyperbolic functions and their inverses. They work on `a = |x|`, and restore the sign last."""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations.coefficients import COSH, COTH, LN2, SINH, TANH_SMALL
from gpu_vectorize._functions.approximations.exponential import reduce
from gpu_vectorize._functions.approximations.floats import Floats, fast_two_sum
from gpu_vectorize._functions.approximations.logarithm import log_corrected
from gpu_vectorize._ir import Value


def sinh(f: Floats, x: Value) -> Value:
    a = abs(x)
    result = _addition_formula(f, a, odd=True)
    return (a < f.epsilon).select(x, f.flip(result, f.sign(x)))


def cosh(f: Floats, x: Value) -> Value:
    return _addition_formula(f, abs(x), odd=False)


def _addition_formula(f: Floats, a: Value, *, odd: bool) -> Value:
    """`h(b + r) = h(b) cosh(r) + h'(b) sinh(r)`, for `b = n log(2)` and `h` sinh or cosh."""
    a = f.op("minimum", a, float((f.bias + 2.25) * LN2))
    n, bits, high, slack = reduce(f, a, offset=f.bias - 2)
    # h(b) and h'(b) are halved, because they may overflow where the result does not.
    rising = f.power_of_two(bits)
    falling = (-1 / 16 if odd else 1 / 16) / rising
    value, slope = rising + falling, rising - falling
    low = n * slack
    r = high + low
    z = r * r
    sinh_rest = f.mad(r * z, f.polynomial(z, SINH), low)
    rest = f.mad(slope, sinh_rest, value * (z * f.polynomial(z, COSH)))
    # sinh's leading terms cancel, and are best added first. cosh is summed from its small end.
    half = f.fma(slope, high, value) + rest if odd else rising + f.mad(slope, high, rest + falling)
    return half + half


def tanh(f: Floats, x: Value) -> Value:
    a = f.op("minimum", abs(x), float((f.fraction_bits + 5) * LN2 / 2))
    # a = n log(2) / 2 + r. Holding n at 0 until tanh passes 1/2 avoids a cancellation below.
    small = a < TANH_SMALL[f.bits]
    n, bits = f.nearest(small.select(0, a), float(2 / LN2), offset=f.bias)
    r = f.mad(n, -float(LN2 / 2), a)
    z = r * r
    # With b = r coth(r) - r, e^2r = 1 + 2 r / b. So with s = 2^n and d = b (s + 1) / 2 + s r,
    # tanh(a) = (d - b) / d. The error of d largely cancels, and so does that of b.
    b = f.mad(z, f.polynomial(z, COTH), 1) - r
    s = f.power_of_two(bits)
    d = f.fma(b, f.mad(s, 0.5, 0.5), s * r)
    return f.flip(small.select(a, d - b) / d, f.sign(x))


def asinh(f: Floats, x: Value) -> Value:
    # asinh(a) = log(a + h), where h^2 = a^2 + 1.
    a = abs(x)
    h = f.op("sqrt", f.mad(a, a, 1))
    residual = f.mad(a, a, f.fma(-h, h, 1))
    result = _log_of_sum(f, a, h, residual, fast_two_sum(h, a))
    return f.flip(result, f.sign(x))


def acosh(f: Floats, x: Value) -> Value:
    # acosh(a) = log(a + h), where h^2 = a^2 - 1. Every x below 1 must make h NaN.
    a = f.op("maximum", x, 0)
    square = f.fma(a, a, -1)
    h = f.op("sqrt", square)
    return _log_of_sum(f, a, h, f.fma(-h, h, square), fast_two_sum(a, h))


def _log_of_sum(
    f: Floats, a: Value, h: Value, residual: Value, exact_sum: tuple[Value, Value]
) -> Value:
    """`log(a + sqrt(h^2 + residual))`, where the root tends to `a` as `a` grows."""
    total, lost = exact_sum
    twice = h + h
    correction = f.mad(twice, lost, residual) / f.mad(twice, total, f.smallest_normal)
    huge = a > 1 / f.epsilon  # the result is log(2 a), and a^2 may have overflowed
    return log_corrected(f, huge.select(a, total), huge.select(float(LN2), correction))


def atanh(f: Floats, x: Value) -> Value:
    # atanh(a) = log(q) / 2, where q = (1 + a) / (1 - a), and all three roundings are undone.
    a = abs(x)
    (above, above_lost), (below, below_lost) = fast_two_sum(1, a), fast_two_sum(1, -a)
    q = above / below
    residual = f.fma(-q, below, above) + f.mad(-q, below_lost, above_lost)
    result = log_corrected(f, q, residual / above) * 0.5
    return (a < math.sqrt(f.epsilon) / 2).select(x, f.flip(result, f.sign(x)))
