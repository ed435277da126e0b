"""`pow`, as `exp(y log(x))`.

The exponential turns an absolute error into a relative one, so the logarithm needs as many extra
bits as an exponent has. float32 borrows them from float64, and float64 from pairs of floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from gpu_vectorize._functions.approximations.coefficients import POW_LOG, POW_LOG2
from gpu_vectorize._functions.approximations.exponential import (
    exp,
    exp2,
    exp2_reduced,
    exponent_range,
    split_ln2,
)
from gpu_vectorize._functions.approximations.floats import Floats, fast_two_sum
from gpu_vectorize._functions.approximations.logarithm import decompose
from gpu_vectorize._ir import Value, f32, f64

# Above this, multiplying out a constant exponent saves little.
_LARGEST_UNROLLED = 32


def _root_base(x: Value) -> Value:
    """`pow` with a fractional exponent takes -0 and -inf as positive, and `sqrt` does not."""
    return x.eq(-math.inf).select(math.inf, x + 0)


# Constant exponents that take at most two roundings, and overflow only if the result does.
_SHORTCUTS: dict[float, Callable[[Floats, Value], Value]] = {
    0: lambda f, x: f.const(1),
    1: lambda f, x: x,
    2: lambda f, x: x * x,
    3: lambda f, x: x * x * x,
    -1: lambda f, x: 1 / x,
    -2: lambda f, x: 1 / x / x,
    0.5: lambda f, x: f.op("sqrt", _root_base(x)),
    1.5: lambda f, x: f.op("sqrt", _root_base(x)) * abs(x),
    -0.5: lambda f, x: 1 / f.op("sqrt", _root_base(x)),
}


def pow_(f: Floats, x: Value, y: Value) -> Value:
    if y.constant is not None and _is_multiplied_out(y):
        if y.constant in _SHORTCUTS:
            return _SHORTCUTS[y.constant](f, x)
        return _integer_power(f, x, int(y.constant))
    if x.constant == 2:
        return exp2(f, y)
    result = (_magnitude32 if f.type == f32 else _magnitude64)(f, *decompose(f, abs(x)), y)
    if x.constant is not None and 0 < x.constant < math.inf and x.constant != 1:
        return result
    unusual = f.is_negative(x) | result.ne(result)
    return f.unless(unusual, [result], lambda: [_special_cases(f, x, y, result)])[0]


def _special_cases(f: Floats, x: Value, y: Value, magnitude: Value) -> Value:
    """C's rules for a negative base, and for where `y log|x|` is zero times infinity or NaN."""
    magnitude = (y.eq(0) | abs(x).eq(1)).select(1, magnitude)
    whole, half = f.op("trunc", y).eq(y), y * 0.5
    odd = whole & f.op("trunc", half).ne(half)
    result = odd.select(f.flip(magnitude, f.sign(x)), magnitude)
    return ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)


def _magnitude32(f: Floats, k: Value, g: Value, y: Value) -> Value:
    wide = f.widened()
    g = g.cast(f64)
    s = g / (g + 2)
    log2 = wide.mad(s, wide.horner(s * s, POW_LOG2[f.bits]), k.cast(f64))
    exponent = log2 * y.cast(f64)
    n, bits = f.nearest(f.clamp(exponent.cast(f32), *exponent_range(f)), offset=2 * f.bias)
    # Where n was clamped, any positive value of the polynomial overflows or vanishes alike.
    return exp2_reduced(f, f.clamp((exponent - n.cast(f64)).cast(f32), -0.51, 0.51), bits)


def _magnitude64(f: Floats, k: Value, g: Value, y: Value) -> Value:
    high, low = log_pair(f, k, g)
    exponent, lost = f.two_product(y, high)
    correction = f.mad(y, low, lost)
    # The correction is large or NaN only where the result is already 0 or infinite.
    return exp(f, exponent, (abs(correction) < 2**-20).select(correction, 0))


def log_pair(f: Floats, k: Value, g: Value) -> tuple[Value, Value]:
    """`log(2^k (1 + g))` to 64 bits, as `k log(2) + 2 s + s^3 q`, where `s = g / (2 + g)`."""
    inverse = 1 / (g + 2)
    s = g * inverse
    twice = s + s
    s_low = f.fma(-s, g, g - twice) * inverse
    z, z_low = f.two_product(s, s)
    cube, cube_low = f.two_product(z, s)
    q_high, q_low = f.split(Fraction(2, 3))
    q, q_lost = fast_two_sum(q_high, z * f.polynomial(z, POW_LOG))
    term, low = f.two_product(cube, q)
    low = f.mad(cube, q_lost + q_low, f.mad(q, f.mad(z_low, s, cube_low), low))
    low = f.mad(s_low, f.horner(z, [2, 2, 2]), low)  # the slope of 2 atanh(s) is 2 / (1 - z)
    ln2_high, ln2_low = split_ln2(f)
    partial, first_lost = fast_two_sum(k * ln2_high, twice)
    high, second_lost = fast_two_sum(partial, term)
    return high, f.mad(k, ln2_low, low) + (first_lost + second_lost)


def has_shortcut(base: Value, exponent: Value) -> bool:
    """Whether a constant operand lets this power do without a logarithm."""
    return base.constant == 2 or _is_multiplied_out(exponent)


def _is_multiplied_out(exponent: Value) -> bool:
    return exponent.constant in (*_SHORTCUTS, *range(1, _LARGEST_UNROLLED + 1))


def _integer_power(f: Floats, x: Value, exponent: int) -> Value:
    """Square and multiply, with enough precision that only the last rounding counts."""
    steps = f"{exponent:b}"[1:]
    if f.type == f32:
        power = base = x.cast(f64)
        for bit in steps:
            power = power * power * base if bit == "1" else power * power
        return power.cast(f32)
    high, low = x, f.const(0)
    for bit in steps:
        square, lost = f.two_product(high, high)
        high, low = square, f.mad(high + high, low, lost)
        if bit == "1":
            high, lost = f.two_product(high, x)
            low = f.mad(low, x, lost)
    # An overflow leaves `low` infinite or NaN, and adding a zero could change the sign of one.
    return (abs(low) < abs(high)).select(high + low, high)
