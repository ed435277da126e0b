"""Exponentials. Each writes its result as `2^n` times a polynomial in a small remainder."""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._functions.approximations.coefficients import EXP, EXP2, EXPM1, LN2
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import Value


class Reduced(NamedTuple):
    """`x = n log(2) + high + n * slack`, where `high` is exact and within about log(2) / 2 of 0."""

    n: Value
    bits: Value  # ends in `n` plus the offset that was asked for
    high: Value
    slack: float


def reduce(f: Floats, x: Value, *, offset: int) -> Reduced:
    """Take the nearest multiple of log(2) out of `x`, which must be in `exp`'s range."""
    n, bits = f.nearest(x, float(1 / LN2), offset=offset)
    ln2_high, ln2_low = split_ln2(f)
    return Reduced(n, bits, f.mad(n, -ln2_high, x), -ln2_low)


def split_ln2(f: Floats) -> list[float]:
    """log(2) in two parts. The first times any float's exponent is exact."""
    return f.split(LN2, spare_bits=f.bits - f.fraction_bits - 1)


def exponent_range(f: Floats) -> tuple[int, int]:
    """Exponents at which a power of two is 0, and infinity.

    At the first, `scale` multiplies by an exact 0. An underflow would take a slow path on Intel.
    """
    return -2 * f.bias, f.bias + 2


def exp(f: Floats, x: Value, correction: Value | None = None) -> Value:
    """`e^x`, or `e^(x + correction)` for a tiny correction."""
    lowest, highest = exponent_range(f)
    x = f.clamp(x, float(lowest * LN2), float(highest * LN2))
    n, bits, high, slack = reduce(f, x, offset=2 * f.bias)
    low = n * slack if correction is None else f.mad(n, slack, correction)
    if not f.has_fma:  # the short polynomial leaves no room for rounded products
        return f.scale(1 + (high + expm1_rest(f, high, low)), bits)
    r = f.mad(n, slack, high) if correction is None else high + low
    return f.scale(f.mad(r, f.polynomial(r, EXP), 1), bits)


def exp_above(f: Floats, x: Value, least: float) -> Value:
    """`e^x` for `x <= 0`, but 0 below `least`, whose exponential must be a normal number."""
    n, bits, high, slack = reduce(f, f.op("maximum", x, least), offset=f.bias)
    r = f.mad(n, slack, high)
    return f.mad(r, f.polynomial(r, EXP), 1) * (x < least).select(0, f.power_of_two(bits))


def exp2(f: Floats, x: Value) -> Value:
    x = f.clamp(x, *exponent_range(f))
    n, bits = f.nearest(x, offset=2 * f.bias)
    return exp2_reduced(f, x - n, bits)


def exp2_reduced(f: Floats, r: Value, twice_biased: Value) -> Value:
    """`2^(n + r)` for `|r| <= 1/2`, from bits that end in `n + 2 * bias`."""
    return f.scale(f.mad(r, f.polynomial(r, EXP2), 1), twice_biased)


def expm1(f: Floats, x: Value) -> Value:
    clamped = f.clamp(x, -float((f.fraction_bits + 4) * LN2), float((f.bias + 1.25) * LN2))
    n, bits, high, slack = reduce(f, clamped, offset=f.bias - 1)
    # e^x - 1 = (2^n - 1 + 2^n high) + 2^n rest, and the bracket is exact where it cancels.
    # Everything is halved, because 2^n may overflow where the result does not.
    scale = f.power_of_two(bits)
    half = f.mad(scale, expm1_rest(f, high, n * slack), f.mad(scale, high, scale - 0.5))
    return (abs(x) < f.epsilon / 4).select(x, half + half)


def expm1_rest(f: Floats, high: Value, low: Value) -> Value:
    """`e^(high + low) - 1 - high`, for a reduced argument."""
    r = high + low
    return f.mad(r * r, f.polynomial(r, EXPM1), low)
