"""Inverse trigonometric functions. Each is 0, π/2 or π plus an odd series in a small `t`."""

from __future__ import annotations

from gpu_vectorize._functions.approximations.coefficients import ASIN, ATAN, PI
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import Value

_HALF_PI = float(PI / 2)


def _angle(f: Floats, base: Value, t: Value, z: Value, series: Value) -> Value:
    """`base + t + t z series`, where `base` stands for the multiple of π/2 that rounds to it."""
    high, low = f.split(PI)
    return base + (t + f.mad(t * z, series, base * (low / high)))


def _fold_sine(f: Floats, a: Value) -> tuple[Value, Value, Value]:
    """Whether `a` is over 1/2, and `t` and `z` for the series: asin(a), or else acos(a)."""
    # acos(a) = 2 asin(sqrt(z)), where z = (1 - a) / 2.
    large = a > 0.5
    z = large.select(f.mad(a, -0.5, 0.5), a * a)
    root = f.op("sqrt", z)
    return large, large.select(root + root, a), z


def asin(f: Floats, x: Value) -> Value:
    large, t, z = _fold_sine(f, abs(x))
    base = large.select(f.const(-_HALF_PI), 0)
    return f.op("copysign", _angle(f, base, t, z, f.polynomial(z, ASIN)), x)


def acos(f: Floats, x: Value) -> Value:
    large, t, z = _fold_sine(f, abs(x))
    base = large.select((x < 0).select(f.const(float(PI)), 0), _HALF_PI)
    t = f.flip(large.select(t, -t), f.sign(x))
    return _angle(f, base, t, z, f.polynomial(z, ASIN))


def _arctangent(f: Floats, base: Value, t: Value) -> Value:
    z = t * t
    return _angle(f, base, t, z, f.polynomial(z, ATAN, head=4))


def atan(f: Floats, x: Value) -> Value:
    # atan(a) = π/2 + atan(-1 / a)
    a = abs(x)
    steep = a > 1
    result = _arctangent(f, steep.select(f.const(_HALF_PI), 0), steep.select(-1 / a, a))
    return f.flip(result, f.sign(x))


def atan2(f: Floats, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    t = steep.select(run, rise) / steep.select(-rise, run)
    # 0 / 0 counts as 0, and inf / inf as 1.
    t = rise.eq(run).select(rise.eq(0).select(0, f.const(1)), t)
    base = steep.select(_HALF_PI, f.is_negative(x).select(f.const(float(PI)), 0))
    return f.flip(_arctangent(f, base, f.flip(t, f.sign(x))), f.sign(y))
