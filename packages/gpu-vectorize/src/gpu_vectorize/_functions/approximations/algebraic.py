"""cbrt, hypot and fmod."""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations.coefficients import CBRT
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._functions.approximations.logarithm import decompose
from gpu_vectorize._ir import Value

_UP, _DOWN = math.cbrt(2), math.cbrt(0.5)
# The parabola through cbrt(2^j) at j = -1, 0 and 1.
_CBRT_OF_POWER = (1, (_UP - _DOWN) / 2, (_UP + _DOWN) / 2 - 1)


def cbrt(f: Floats, x: Value) -> Value:
    # |x| = 2^(3 q + j) (1 + g), so its root is 2^q cbrt(w), where w = 2^j (1 + g).
    k, g = decompose(f, abs(x))
    q, bits = f.nearest(k, 1 / 3, offset=f.bias)
    j = f.mad(q, -3, k)
    w = (g + 1) * f.power_of_two(f.nearest(j, offset=f.bias)[1])
    guess = f.polynomial(g, CBRT) * f.horner(j, _CBRT_OF_POWER)
    # One step of Halley's method triples the correct digits.
    residual = f.fma(-guess, guess * guess, w)
    root = f.mad(guess, residual / f.mad(w, 3, residual * -2), guess)
    return (abs(k) < math.inf).select(f.flip(root * f.power_of_two(bits), f.sign(x)), x)


def hypot(f: Floats, x: Value, y: Value) -> Value:
    def rescaled() -> list[Value]:
        step = 2.0 ** (3 * f.bias // 4)
        scale = (square < 1).select(f.const(step), 1 / step)
        result = f.op("sqrt", _sum_of_squares(f, x * scale, y * scale)) / scale
        return [(abs(x).eq(math.inf) | abs(y).eq(math.inf)).select(math.inf, result)]

    square = _sum_of_squares(f, x, y)
    in_range = (square > f.smallest_normal / f.epsilon) & (square < math.inf)
    origin = f.from_bits(f.to_bits(x) | f.to_bits(y)).eq(0)
    return f.unless(~(in_range | origin), [f.op("sqrt", square)], rescaled)[0]


def _sum_of_squares(f: Floats, x: Value, y: Value) -> Value:
    return f.mad(x, x, y * y)


def fmod(f: Floats, x: Value, y: Value) -> Value:
    # While floats hold every integer, the rounded quotient is right or one too large, and either
    # way the remainder is a float. Beyond that it takes a long division: the C library's.
    a, b = abs(x), abs(y)
    quotient = f.op("trunc", a / b)
    r = f.fma(-quotient, b, a)
    result = f.op("copysign", r + (r < 0).select(b, 0), x)
    easy = (quotient < 1 / f.epsilon) & (a + b < f.largest / 2)
    return f.unless(~easy, [result], lambda: [f.op("fmod", x, y)])[0]
