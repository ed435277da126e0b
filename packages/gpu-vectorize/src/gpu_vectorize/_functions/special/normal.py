"""The scaled and inverse error functions, and the normal distribution."""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations.special_coefficients import (
    ERFCX,
    ERFCX_CENTRE,
    ERFINV,
    ERFINV_CENTRAL,
    ERFINV_TAIL,
    ERFINV_TAIL_CENTRE,
)
from gpu_vectorize._functions.primitives import exp, log, log1p
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.tools import branch, floats, polynomial
from gpu_vectorize._ir import Value, f64

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
# Beyond this, exp(±x² / 2) has left the range of float64.
_GAUSSIAN_RANGE = 40


def _gaussian(x: Value, factor: float) -> Value:
    """`exp(factor x²)` for a power of two `factor`, with what the square's rounding lost."""
    a = op("minimum", abs(x), _GAUSSIAN_RANGE)
    high, low = floats(x).two_product(a * factor, a)
    return exp(high) * (1 + low)


def _erfcx_right(a: Value) -> Value:
    centre = ERFCX_CENTRE[a.type.bits]
    near = op("minimum", a, 2.0**60)
    return op("fma", polynomial((near - centre) / (near + centre), ERFCX), 0.5, 0.5) / (a + 0.5)


def _erfcx_slope(x: Value) -> Value:
    # Far out the two terms cancel, and the asymptotic series takes over.
    far = x > {32: 5, 64: 14}[x.type.bits]
    z = far.select(0.5 / x / x, 0)
    series = floats(x).horner(z, [math.prod(range(-1, -2 * k - 2, -2)) for k in range(12)])
    return far.select(z * series * (2 / _ROOT_PI), op("fma", x + x, erfcx(x), -2 / _ROOT_PI))


@composite(_erfcx_slope, scipy="erfcx", aten="special_erfcx")
def erfcx(x: Value) -> Value:
    right = x.eq(0).select(1, _erfcx_right(abs(x)))
    return branch(x < 0, lambda: op("fma", 2, _gaussian(x, 1), -right), lambda: right)


def normal_density(x: Value) -> Value:
    return exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _scaled_tail(x: Value) -> Value:
    """The probability beyond `|x|`, times `exp(x² / 2)`."""
    return x.eq(0).select(0.5, _erfcx_right(abs(x) * (1 / _ROOT_2)) * 0.5)


@composite(normal_density, scipy="ndtr", aten="special_ndtr")
def ndtr(x: Value) -> Value:
    tail = _scaled_tail(x) * _gaussian(x, -0.5)
    return (x > 0).select(1 - tail, tail)


@composite(
    lambda x: math.sqrt(2 / math.pi) / erfcx(x * (-1 / _ROOT_2)),
    scipy="log_ndtr",
    aten="special_log_ndtr",
)
def log_ndtr(x: Value) -> Value:
    scaled = _scaled_tail(x)
    return branch(
        x > 0,
        lambda: log1p(-scaled * _gaussian(x, -0.5)),
        lambda: op("fma", x * -0.5, x, log(scaled)),
    )


def _inverse(x: Value, q: Value) -> Value:
    """erfinv(x), given also `q = 1 - |x|`. It is smooth in `w = -log(1 - x²)` (Giles, 2010)."""
    w = -log(q * (2 - q))

    def tail() -> list[Value]:
        y = op("sqrt", w) * polynomial(log(w) - ERFINV_TAIL_CENTRE, ERFINV_TAIL)
        if x.type == f64:  # one step of Newton's method on log(erfc(y)) = log(q)
            scaled = _erfcx_right(y)
            y = op("fma", op("fma", -y, y, -log(q)) + log(scaled), scaled * (_ROOT_PI / 2), y)
        return [op("copysign", q.eq(0).select(math.inf, y), x)]

    central = x * polynomial(w - ERFINV_CENTRAL / 2, ERFINV)
    return floats(x).unless(w > ERFINV_CENTRAL, [central], tail)[0]


def _erfinv_slope(x: Value) -> Value:
    return _gaussian(erfinv(x), 1) * (_ROOT_PI / 2)


@composite(_erfinv_slope, scipy="erfinv", aten="erfinv special_erfinv")
def erfinv(x: Value) -> Value:
    return _inverse(x, 1 - abs(x))


def _erfcinv_slope(x: Value) -> Value:
    return _gaussian(erfcinv(x), 1) * (-_ROOT_PI / 2)


@composite(_erfcinv_slope, scipy="erfcinv")
def erfcinv(x: Value) -> Value:
    return _inverse(1 - x, op("minimum", x, 2 - x))


def _ndtri_slope(p: Value) -> Value:
    return _gaussian(ndtri(p), 0.5) * math.sqrt(2 * math.pi)


@composite(_ndtri_slope, scipy="ndtri", aten="special_ndtri")
def ndtri(p: Value) -> Value:
    return _inverse(p + p - 1, op("minimum", p, 1 - p) * 2) * _ROOT_2
