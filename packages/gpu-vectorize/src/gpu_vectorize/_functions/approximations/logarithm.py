"""Logarithms. Each writes its argument as `2^k (1 + g)`, with `1 + g` within a factor √2 of 1."""

from __future__ import annotations

import math
from fractions import Fraction

from gpu_vectorize._functions.approximations.coefficients import LN2, LN10, LOG
from gpu_vectorize._functions.approximations.floats import Floats, shared
from gpu_vectorize._ir import Value, f32


@shared
def decompose(f: Floats, x: Value) -> tuple[Value, Value]:
    """`k` and `g`. If log(x) is infinite or NaN then `k` is that value, and `g` is still small."""

    def unusual() -> tuple[Value, Value]:
        shift = f.fraction_bits
        k, g = _decompose_normal(f, x * 2.0**shift)
        return (x < 0).select(math.nan, (x < 1).select(k - shift, x)), g

    k, g = _decompose_normal(f, x)
    zero = x.eq(0)  # too common to be left to the branch
    lowest = f.encoding(f.smallest_normal)
    abnormal = f.to_bits(x) - lowest >= f.encoding(math.inf) - lowest
    k, g = f.unless(abnormal & ~zero, [zero.select(-math.inf, k), g], unusual)
    return k, g


def _decompose_normal(f: Floats, x: Value) -> tuple[Value, Value]:
    # Counting from the bits of √½ makes the exponent field step up at √2 instead of at 2.
    origin = f.encoding(math.sqrt(0.5))
    offset = f.to_bits(x) - origin
    g = f.from_bits((offset & (1 << f.fraction_bits) - 1) + origin) - 1
    if f.type == f32:
        return (offset.bitcast(f.signed) >> f.fraction_bits).cast(f32), g
    # Few CPUs convert vectors of int64, so the exponent is written into a float's last places.
    shifter = 2.0**f.fraction_bits
    biased = f.to_bits(x) + (f.encoding(1) - origin) >> f.fraction_bits
    return f.from_bits(biased | f.encoding(shifter)) - (shifter + f.bias), g


def _series(f: Floats, g: Value) -> tuple[Value, Value]:
    """Two factors whose product is `log(1 + g) - g`."""
    # log(1 + g) = 2 atanh(s) = 2 s + s^3 P(s^2). Since 2 s = g - s g, the first term is exact.
    s = g / (g + 2)
    z = s * s
    return s, f.mad(z, f.polynomial(z, LOG), -g)


def log(f: Floats, x: Value) -> Value:
    k, g = decompose(f, x)
    if f.has_fma:
        return f.mad(k, float(LN2), f.mad(*_series(f, g), g))
    return _assemble(f, k, g, f.const(0))


def log_corrected(f: Floats, x: Value, correction: Value) -> Value:
    """`log(x) + correction`, for an `x` whose relative error is known.

    The correction must be below 1, and is ignored if NaN, as it tends to be where `x` is special.
    """
    return _assemble(f, *decompose(f, x), (correction < 1).select(correction, 1))


def _assemble(f: Floats, k: Value, g: Value, correction: Value) -> Value:
    # Both parts of log(2) must be positive, or an infinite `k` would give NaN.
    ln2_high, ln2_low = _positive_parts(f, LN2)
    return f.mad(k, ln2_high, g + f.mad(*_series(f, g), f.mad(k, ln2_low, correction)))


def _positive_parts(f: Floats, number: Fraction) -> tuple[float, float]:
    """Split a constant so that the first part times any exponent is exact."""
    unit = Fraction(2) ** (f.bits - 2 * f.fraction_bits - 2 + math.frexp(number)[1])
    return float(number - number % unit), float(number % unit)


def log1p(f: Floats, x: Value) -> Value:
    rounded = x + 1
    result = log_corrected(f, rounded, (x - (rounded - 1)) / rounded)
    return f.op("copysign", result, x)


def log2(f: Floats, x: Value) -> Value:
    k, g = decompose(f, x)
    return k + _log1p_times(f, g, 1 / LN2)


def log10(f: Floats, x: Value) -> Value:
    k, g = decompose(f, x)
    high, low = _positive_parts(f, LN2 / LN10)
    return f.mad(k, high, f.mad(k, low, _log1p_times(f, g, 1 / LN10)))


def _log1p_times(f: Floats, g: Value, factor: Fraction) -> Value:
    high, low = f.split(factor)
    s, rest = _series(f, g)
    return f.fma(g, high, f.mad(s * rest, high, g * low))
