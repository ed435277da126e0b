"""The kernels that `elementwise.py` races, each in the form that each kind of peer takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

MANDELBROT_STEPS = 40


@dataclass(frozen=True)
class Case:
    """`scalar` is for irloom and numba, `text` for numexpr, and `array(xp, ...)` for the rest."""

    name: str
    dtype: str
    ranges: tuple[tuple[float, float], ...]
    scalar: Callable[..., Any]
    array: Callable[..., Any]
    text: str | None = None
    arrange: Callable[..., tuple[np.ndarray, ...]] = lambda *arrays: arrays

    def inputs(self, size: int) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        return self.arrange(*(random.uniform(*r, size).astype(self.dtype) for r in self.ranges))


def gelu_tanh(x):
    return 0.5 * x * (1 + math.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def gelu_erf(x):
    return 0.5 * x * (1 + math.erf(x * 0.7071067811865476))


def swiglu(x, gate):
    return x * gate / (1 + math.exp(-gate))


def softplus(x):
    return x if x > 20 else math.log1p(math.exp(x))


def black_scholes(spot, strike, years):
    spread = 0.3 * math.sqrt(years)
    d = (math.log(spot / strike) + 0.065 * years) / spread
    above = 0.5 + 0.5 * math.erf(d * 0.7071067811865476)
    exercised = 0.5 + 0.5 * math.erf((d - spread) * 0.7071067811865476)
    return spot * above - strike * math.exp(-0.02 * years) * exercised


def black_scholes_arrays(xp, spot, strike, years):
    spread = 0.3 * xp.sqrt(years)
    d = (xp.log(spot / strike) + 0.065 * years) / spread
    above = 0.5 + 0.5 * xp.erf(d * 0.7071067811865476)
    exercised = 0.5 + 0.5 * xp.erf((d - spread) * 0.7071067811865476)
    return spot * above - strike * xp.exp(-0.02 * years) * exercised


def haversine(lat1, lon1, lat2, lon2):
    north, east = math.sin((lat2 - lat1) * 0.5), math.sin((lon2 - lon1) * 0.5)
    return 12742 * math.asin(math.sqrt(north**2 + math.cos(lat1) * math.cos(lat2) * east**2))


def haversine_arrays(xp, lat1, lon1, lat2, lon2):
    north, east = xp.sin((lat2 - lat1) * 0.5), xp.sin((lon2 - lon1) * 0.5)
    return 12742 * xp.asin(xp.sqrt(north**2 + xp.cos(lat1) * xp.cos(lat2) * east**2))


def srgb(x):
    return 12.92 * x if x <= 0.0031308 else 1.055 * x ** (1 / 2.4) - 0.055


def adam(w, g, m, v):
    return w - 0.001 * (0.9 * m + 0.1 * g) / (math.sqrt(0.999 * v + 0.001 * g * g) + 1e-8)


def adam_arrays(xp, w, g, m, v):
    return w - 0.001 * (0.9 * m + 0.1 * g) / (xp.sqrt(0.999 * v + 0.001 * g * g) + 1e-8)


def integer_hash(x):
    x = (x ^ (x >> 16) & 0xFFFF) * 0x45D9F3B
    x = (x ^ (x >> 16) & 0xFFFF) * 0x45D9F3B
    return x ^ (x >> 16) & 0xFFFF


def weekday(seconds):
    return (seconds // 86400 + 3) % 7


def mandelbrot(cr, ci):
    x, y = cr, ci
    for step in range(MANDELBROT_STEPS):
        if x * x + y * y > 4:
            return step
        x, y = x * x - y * y + cr, 2 * x * y + ci
    return MANDELBROT_STEPS


def mandelbrot_arrays(xp, cr, ci):
    x, y, steps = cr, ci, 0
    inside = cr == cr
    for _ in range(MANDELBROT_STEPS):
        inside = inside & (x * x + y * y <= 4)
        steps = steps + inside
        x, y = x * x - y * y + cr, 2 * x * y + ci
    return steps


def gaussian(x, y):
    return math.exp(-0.5 * (x - y) * (x - y))


def axpy(x, y):
    return 2.5 * x + y


def _square(array: np.ndarray) -> np.ndarray:
    return array.reshape(math.isqrt(array.size), -1)


def _picture(cr: np.ndarray, ci: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.meshgrid(np.sort(_square(cr)[0]), np.sort(_square(ci)[0])))


def _column_and_row(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    return _square(x)[0][:, None].copy(), _square(y)[:1].copy()


_WIDE, _UNIT = (-6.0, 6.0), (0.0, 1.0)
_OPTIONS = ((5.0, 30.0), (1.0, 100.0), (0.25, 10.0))
_PLACES = ((-1.2, 1.2), (-1.4, 1.4)) * 2
_HAVERSINE = "12742*arcsin(sqrt(sin((c-a)*0.5)**2 + cos(a)*cos(c)*sin((d-b)*0.5)**2))"

CASES = [
    Case(
        "GELU, tanh", "float32", (_WIDE,), gelu_tanh,
        lambda xp, x: 0.5 * x * (1 + xp.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
        "0.5*a*(1 + tanh(0.7978845608028654*(a + 0.044715*a*a*a)))",
    ),
    Case(
        "GELU, erf", "float32", (_WIDE,), gelu_erf,
        lambda xp, x: 0.5 * x * (1 + xp.erf(x * 0.7071067811865476)),
    ),
    Case(
        "SwiGLU", "float32", (_WIDE,) * 2, swiglu,
        lambda xp, x, gate: x * gate / (1 + xp.exp(-gate)), "a*b/(1 + exp(-b))",
    ),
    Case(
        "softplus", "float64", ((-25.0, 25.0),), softplus,
        lambda xp, x: xp.where(x > 20, x, xp.log1p(xp.exp(x))), "where(a > 20, a, log1p(exp(a)))",
    ),
    Case("Black-Scholes", "float32", _OPTIONS, black_scholes, black_scholes_arrays),
    Case("Black-Scholes", "float64", _OPTIONS, black_scholes, black_scholes_arrays),
    Case("haversine", "float64", _PLACES, haversine, haversine_arrays, _HAVERSINE),
    Case(
        "sRGB curve", "float32", (_UNIT,), srgb,
        lambda xp, x: xp.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055),
        "where(a <= 0.0031308, 12.92*a, 1.055*a**(1/2.4) - 0.055)",
    ),
    Case(
        "Adam step", "float32", (_WIDE, _WIDE, _WIDE, _UNIT), adam, adam_arrays,
        "a - 0.001*(0.9*c + 0.1*b)/(sqrt(0.999*d + 0.001*b*b) + 1e-8)",
    ),
    Case(
        "integer hash", "int32", ((-2e9, 2e9),), integer_hash, lambda xp, x: integer_hash(x),
    ),
    Case(
        "weekday", "int64", ((-2e9, 2e9),), weekday, lambda xp, x: weekday(x),
        "(a//86400 + 3) % 7",
    ),
    Case(
        "Mandelbrot", "float64", ((-2.0, 0.6), (-1.2, 1.2)), mandelbrot, mandelbrot_arrays,
        arrange=_picture,
    ),
    Case(
        "Gaussian, broadcast", "float32", (_WIDE,) * 2, gaussian,
        lambda xp, x, y: xp.exp(-0.5 * (x - y) * (x - y)), "exp(-0.5*(a - b)*(a - b))",
        arrange=_column_and_row,
    ),
    Case(
        "axpy, transposed", "float32", (_WIDE,) * 2, axpy, lambda xp, x, y: axpy(x, y),
        "2.5*a + b", arrange=lambda x, y: (_square(x), _square(y).T),
    ),
    Case(
        "axpy", "float64", (_WIDE,) * 2, axpy, lambda xp, x, y: axpy(x, y), "2.5*a + b",
    ),
]  # fmt: skip
