"""NumPy's loops for float32 and float64, and the few that 16-bit floats have of their own."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from gpu_vectorize._functions import named_in
from gpu_vectorize._functions.loops.integers import (
    ARITHMETIC,
    COMPARISONS,
    Loops,
    identity,
    opcode,
    repeated,
)
from gpu_vectorize._ir import Value, f32, i32, scalar_type

# Up to this whole exponent, a product with its rounding errors carried beats a call of `pow`.
_LARGEST_PRODUCT = 16

sqrt, fma = opcode("sqrt"), opcode("fma")
minimum, maximum = opcode("minimum"), opcode("maximum")


def widened(value: Value) -> Value:
    """A value in a type that has arithmetic: float32 for a 16-bit float."""
    return value.cast(f32) if value.type.is_narrow_float else value


def like(x: Value, number: float) -> Value:
    return x.builder.const(number, x.type)


def copysign(magnitude: Value | float, sign: Value) -> Value:
    return sign.builder.op("copysign", magnitude, sign)


def isnan(x: Value) -> Value:
    return x.ne(x)


def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf)


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def _bits(x: Value) -> Value:
    return x.bitcast(scalar_type("int", x.type.bits))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = opcode("fmod")(a, b)
    quotient = (a - rest) / b
    if b.constant:
        wrong = rest < 0 if b.constant > 0 else rest > 0
    else:
        wrong = rest.ne(0) & ((b < 0) ^ (rest < 0))
    # The quotient is whole but for the rounding of the division, so snap it to the nearest.
    quotient = wrong.select(quotient - 1, quotient)
    whole = opcode("floor")(quotient)
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    whole = quotient.eq(0).select(copysign(0.0, a / b), whole)
    if not b.constant:
        whole = b.eq(0).select(a / b, whole)
    return whole, rest.eq(0).select(copysign(0.0, b), wrong.select(rest + b, rest))


# What NumPy does instead of calling `pow`, when the exponent is one scalar for the whole array.
SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    0.5: sqrt,
    -1: lambda x: 1 / x,
    1: identity,
    0: lambda x: like(x, 1),
}


def _power(base: Value, exponent: Value) -> Value:
    known = exponent.constant
    if known is not None and known in SHORTCUTS:
        return SHORTCUTS[known](base)
    if known and known in range(3, _LARGEST_PRODUCT + 1):
        return _whole_power(base, int(known))
    return opcode("pow")(base, exponent)


def _whole_power(x: Value, count: int) -> Value:
    if x.builder.fastmath:
        return repeated(operator.mul, x, count)

    def multiply(a: tuple[Value, ...], b: tuple[Value, ...]) -> tuple[Value, ...]:
        """Each number is a rounded value, and then its error if it has one."""
        product = a[0] * b[0]
        error = fma(a[0], b[0], -product)
        for one, other in ((a, b), (b, a)):
            error = fma(one[1], other[0], error) if one[1:] else error
        return product, error

    exact: tuple[Value, ...] = (x,)
    rounded, error = repeated(multiply, exact, count)
    return (abs(error) < abs(rounded)).select(rounded + error, rounded)


def scalar_power(base: Value, exponent: Value) -> Value:
    """`power` for an exponent that is a Python number, but known only at run time."""

    def first_of(cases: list[float]) -> list[Value]:
        if not cases:
            return [opcode("pow")(base, exponent)]
        shortcut, rest = SHORTCUTS[cases[0]], functools.partial(first_of, cases[1:])
        return list(base.builder.if_(exponent.eq(cases[0]), lambda: [shortcut(base)], rest))

    return first_of([2, 0.5, -1])[0]


def _logaddexp(exp: str, log_of_base: float) -> Callable[[Value, Value], Value]:
    def loop(a: Value, b: Value) -> Value:
        excess = opcode("log1p")(opcode(exp)(-abs(a - b)))
        excess = excess if log_of_base == 1 else excess * (1 / log_of_base)
        # Equal infinities have no difference.
        return a.eq(b).select(a + math.log(2) / log_of_base, maximum(a, b) + excess)

    return loop


def _ldexp(x: Value, exponent: Value) -> Value:
    info = np.finfo(x.type.dtype)
    highest, lowest = info.maxexp - 1, info.minexp

    def two_to(n: Value) -> Value:
        return ((n.cast(_bits(x).type) + highest) << info.nmant).bitcast(x.type)

    # A step down stops short of the subnormals, so that only the last product rounds.
    for _ in range(2):
        down = (exponent < lowest).select(like(exponent, lowest + info.nmant + 1), 0)
        step = (exponent > highest).select(highest, down)
        x, exponent = x * two_to(step), exponent - step
    return x * two_to(minimum(maximum(exponent, lowest), highest))


def _frexp(x: Value) -> tuple[Value, Value]:
    info = np.finfo(x.type.dtype)
    subnormal = abs(x) < float(info.smallest_normal)
    bits = _bits(subnormal.select(x * 2.0**info.nmant, x))
    field, half = (1 << info.nexp) - 1, info.maxexp - 2
    exponent = ((bits >> info.nmant) & field).cast(i32) - half
    exponent = subnormal.select(exponent - info.nmant, exponent)
    fraction = (bits & ~(field << info.nmant) | half << info.nmant).bitcast(x.type)
    ordinary = x.ne(0) & isfinite(x)
    return ordinary.select(fraction, x), ordinary.select(exponent, 0)


def _modf(x: Value) -> tuple[Value, Value]:
    whole = opcode("trunc")(x)
    return copysign(isinf(x).select(0, x - whole), x), whole


def _nextafter(x: Value, toward: Value) -> Value:
    a, b, bits = widened(x), widened(toward), _bits(x)
    moved = ((a < b) ^ (a < 0)).select(bits + 1, bits - 1)
    smallest = _bits(toward) & 1 << x.type.bits - 1 | 1
    moved = a.eq(0).select(smallest, moved).bitcast(x.type)
    stays = x if x.type.is_narrow_float else toward
    return (isnan(a) | isnan(b)).select((a + b).cast(x.type), a.eq(b).select(stays, moved))


def _spacing(x: Value) -> Value:
    wide, infinity = widened(x), like(x, math.inf)
    # NumPy steps away from zero, but always upwards for float16.
    toward = infinity if x.type.is_narrow_float else (x < 0).select(-infinity, infinity)
    return isinf(wide).select(math.nan, widened(_nextafter(x, toward)) - wide).cast(x.type)


def _scale(numerator: float, denominator: float) -> Callable[[Value], Value]:
    def loop(x: Value) -> Value:
        real = x.type.dtype.type
        return x * float(real(numerator) / real(denominator))

    return loop


FLOAT: Loops = {
    **COMPARISONS,
    **ARITHMETIC,
    **named_in("numpy"),
    "sqrt": sqrt,
    **{name: opcode(name) for name in ("floor", "ceil", "trunc", "rint", "minimum", "maximum")},
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "divmod": _divmod,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "power": _power,
    **dict.fromkeys(("absolute", "fabs"), abs),
    "copysign": copysign,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, abs(x))),
    "signbit": lambda x: _bits(x) < 0,
    "heaviside": lambda x, at_zero: x.eq(0).select(at_zero, FLOAT["sign"](maximum(x, 0))),
    "fmax": lambda a, b: ((a > b) | isnan(b)).select(a, b),
    "fmin": lambda a, b: ((a < b) | isnan(b)).select(a, b),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": isfinite,
    "logaddexp": _logaddexp("exp", 1),
    "logaddexp2": _logaddexp("exp2", math.log(2)),
    **dict.fromkeys(("deg2rad", "radians"), _scale(math.pi, 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scale(180, math.pi)),
    "ldexp": _ldexp,
    "frexp": _frexp,
    "modf": _modf,
    "nextafter": _nextafter,
    "spacing": _spacing,
}


def _first_wins(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: FLOAT[name](widened(b), widened(a))


# These take 16-bit floats as they are. Any other loop gets them as float32.
NARROW: Loops = {
    "nextafter": _nextafter,
    "spacing": _spacing,
    **{name: _first_wins(name) for name in ("minimum", "maximum", "fmin", "fmax")},
}
