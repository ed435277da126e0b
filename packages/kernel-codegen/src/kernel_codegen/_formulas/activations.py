"""PyTorch's names for what NumPy lacks. These are never called: the front end compiles them."""

from __future__ import annotations

from collections.abc import Callable
from math import exp, log1p, sqrt


def sigmoid(x: float) -> float:
    # Neither side can overflow, so neither can its derivative.
    small = exp(x if x < 0 else -1.0 * x)
    return (small if x < 0 else 1) / (1 + small)


def relu(x: float) -> float:
    return 0 if x <= 0 else x


def silu(x: float) -> float:
    return x * sigmoid(x)


def softplus(x: float) -> float:
    return (x if x > 0 else 0) + log1p(exp(-1.0 * x if x > 0 else x))


def rsqrt(x: float) -> float:
    return 1 / sqrt(x)


def clamp(x: float, min: float | None = None, max: float | None = None) -> float:
    if min is not None:
        x = min if x < min else x
    if max is not None:
        x = max if x > max else x
    return x


def lerp(start: float, end: float, weight: float) -> float:
    gap = end - start
    return start + weight * gap if abs(weight) < 0.5 else end - (1 - weight) * gap


ACTIVATIONS: dict[str, Callable[..., float]] = {
    function.__name__: function for function in (sigmoid, relu, silu, softplus, rsqrt, clamp, lerp)
}
