"""Bessel functions of orders 0 and 1: a polynomial in `x²` near zero, and one in `1 / x` beyond."""

from __future__ import annotations

from gpu_vectorize._functions.approximations import special_coefficients as tables
from gpu_vectorize._functions.primitives import cos, exp, sin
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.tools import branch, floats, polynomial
from gpu_vectorize._ir import Value


def _over_x(first_order: Value, x: Value) -> Value:
    """A function of order 1 over `x`, with its limit at zero."""
    tiny = abs(x) < floats(x).smallest_normal * 4
    return tiny.select(0.5, first_order / x)


def _sign(x: Value) -> Value:
    return x.eq(0).select(0, op("copysign", 1, x))


def _with_parity(order: int, x: Value, at_abs: Value) -> Value:
    return at_abs * op("copysign", 1, x) if order else at_abs


def _modified(order: int, x: Value, *, scaled: bool) -> Value:
    a = abs(x)

    def near() -> Value:
        series = polynomial(a * a, (tables.I0_NEAR, tables.I1_NEAR)[order])
        value = a * op("fma", a * a, series, 0.5) if order else op("fma", a * a, series, 1)
        return value * exp(-a) if scaled else value

    def far() -> Value:
        t = 2 * tables.BESSEL_I_SMALL / a - 1
        value = polynomial(t, (tables.I0_FAR, tables.I1_FAR)[order]) / op("sqrt", a)
        if scaled:
            return value
        root = exp(a * 0.5)  # exp(a) overflows before the result does
        return value * root * root

    return _with_parity(order, x, branch(a < tables.BESSEL_I_SMALL, near, far))


def _i0_slope(x: Value) -> Value:
    return i1(x)


@composite(_i0_slope, scipy="i0", aten="i0 special_i0 special_modified_bessel_i0")
def i0(x: Value) -> Value:
    return _modified(0, x, scaled=False)


def _i1_slope(x: Value) -> Value:
    return i0(x) - _over_x(i1(x), x)


@composite(_i1_slope, scipy="i1", aten="special_i1 special_modified_bessel_i1")
def i1(x: Value) -> Value:
    return _modified(1, x, scaled=False)


def _i0e_slope(x: Value) -> Value:
    return i1e(x) - _sign(x) * i0e(x)


@composite(_i0e_slope, scipy="i0e", aten="special_i0e")
def i0e(x: Value) -> Value:
    return _modified(0, x, scaled=True)


def _i1e_slope(x: Value) -> Value:
    return i0e(x) - _sign(x) * i1e(x) - _over_x(i1e(x), x)


@composite(_i1e_slope, scipy="i1e", aten="special_i1e")
def i1e(x: Value) -> Value:
    return _modified(1, x, scaled=True)


def _oscillating(order: int, x: Value) -> Value:
    a = abs(x)

    def near() -> Value:
        t = op("fma", a, a, -(tables.BESSEL_J_SMALL**2) / 2)
        series = polynomial(t, (tables.J0_NEAR, tables.J1_NEAR)[order])
        return a * op("fma", a * a, series, 0.5) if order else op("fma", a * a, series, 1)

    def far() -> Value:
        # Hankel's expansion. Adding the phase to `a` would round, so the addition formulas do it.
        inverse, sine, cosine = 1 / a, sin(a), cos(a)
        t = op("fma", inverse * inverse, 2 * tables.BESSEL_J_SMALL**2, -1)
        p = polynomial(t, (tables.J0_P, tables.J1_P)[order])
        q = polynomial(t, (tables.J0_Q, tables.J1_Q)[order]) * inverse
        with_p, with_q = (sine - cosine, sine + cosine) if order else (cosine + sine, cosine - sine)
        return op("fma", with_p, p, with_q * q) / op("sqrt", a)

    return _with_parity(order, x, branch(a < tables.BESSEL_J_SMALL, near, far))


def _j0_slope(x: Value) -> Value:
    return -j1(x)


@composite(_j0_slope, scipy="j0", aten="special_bessel_j0")
def j0(x: Value) -> Value:
    return _oscillating(0, x)


def _j1_slope(x: Value) -> Value:
    return j0(x) - _over_x(j1(x), x)


@composite(_j1_slope, scipy="j1", aten="special_bessel_j1")
def j1(x: Value) -> Value:
    return _oscillating(1, x)
