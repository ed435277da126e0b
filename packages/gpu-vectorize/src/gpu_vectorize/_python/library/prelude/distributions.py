"""The draws of `np.random` and of `random`. As there, a single draw is a Python number."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import implements_random, random_bits

_ONE = 0x3FF << 52  # the bits of 1.0
_LEAST_REJECTED_MEAN = 10
_GREATEST_MEAN = 9.2e18  # of a Poisson draw that fits an int64


@implements_random("random", "random")
def _unit() -> Any:
    """From 0 up to 1. The bits fill the fraction of a float from 1 up to 2."""
    return float((random_bits() >> 12 | _ONE).view(np.float64) - 1)


def _at_most(greatest: Any) -> Any:
    """A uint64. For a narrow range, the high word of a product is uniform to one part in 2**32."""
    bits = random_bits()
    if greatest < 0xFFFFFFFF:
        return (bits >> 32) * (greatest + 1) + ((bits & 0xFFFFFFFF) * (greatest + 1) >> 32) >> 32
    spare = np.uint64(64 - greatest.bit_length())
    while bits >> spare > greatest:
        bits = random_bits()
    return bits >> spare


def _require_integers(*numbers: Any) -> None:
    if any(np.asarray(x).dtype.kind not in "biu" for x in numbers):
        raise TypeError("the bounds of a random integer must be integers")


@implements_random("random", "randint")
def _integer(a: Any, b: Any) -> Any:
    _require_integers(a, b)
    if a > b:
        raise ValueError("the range of a random integer is empty")
    return int(np.int64(a) + np.int64(_at_most(np.uint64(np.int64(b) - np.int64(a)))))


@implements_random("random", "randrange")
def _from_range(start: Any, stop: Any = None, step: Any = 1) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    _require_integers(first, end, step)
    return int(first) + int(step) * _integer(0, len(range(first, end, step)) - 1)


def _below(low: Any, high: Any) -> Any:
    if low >= high:
        raise ValueError("low >= high")
    return _integer(low, int(high) - 1)


@implements_random("random", "uniform")
def _between(a: Any, b: Any) -> Any:
    return float(a) + (float(b) - float(a)) * _unit()


def _finite_between(low: Any, high: Any) -> Any:
    if not math.isfinite(float(high) - float(low)):
        raise OverflowError("the range of a uniform draw must be finite")
    return _between(low, high)


def _standard_exponential() -> Any:
    return float(0.0 - np.log(np.float64(1 - _unit())))


def _standard_normal() -> Any:
    """By Box and Muller's transform, which has no branch for SIMD lanes to disagree on."""
    radius = np.sqrt(np.float64(2 * _standard_exponential()))
    return float(radius * np.sin(np.float64(np.pi * (_unit() - 0.5))))


def _standard_gamma(shape: Any) -> Any:
    """By Marsaglia and Tsang's rejection. Each test is written so that a NaN passes it."""
    d = shape + (2 / 3 if shape < 1 else -1 / 3)
    c = 1 / np.sqrt(np.float64(9 * d))
    while True:
        x = _standard_normal()
        v = (1 + c * x) * (1 + c * x) * (1 + c * x)
        if not (v <= 0 or -_standard_exponential() >= x * x / 2 + d * (1 - v + np.log(v))):
            break
    if shape < 1:
        v *= np.exp(np.float64(-_standard_exponential()) / shape) if shape > 0 else 0.0
    return float(d * v)


def _poisson_by_search(mean: Any) -> Any:
    count, left, mass = 0, _unit(), np.exp(np.float64(-mean))
    while left >= mass > 0:
        count, left, mass = count + 1, left - mass, mass * mean / (count + 1)
    return count


def _poisson_by_rejection(mean: Any) -> Any:
    """Hörmann's transformed rejection with a squeeze (1993). The constants are his."""
    b = 0.931 + 2.53 * np.sqrt(np.float64(mean))
    a = 0.02483 * b - 0.059
    while True:
        u, v = _unit() - 0.5, _unit()
        margin = np.float64(0.5 - abs(u))
        count = np.floor((2 * a / margin + b) * u + mean + 0.43)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            break
        if count >= 0 and (margin >= 0.013 or v <= margin):
            hat = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
            if np.log(hat) <= _log_poisson_mass(count, np.float64(mean)):
                break
    return int(np.int64(count))


def _log_poisson_mass(count: Any, mean: Any) -> Any:
    """With Stirling's series, in a form whose large terms do not cancel."""
    if count < _LEAST_REJECTED_MEAN:
        factorial = (1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880)[int(np.int64(count))]
        return count * np.log(mean) - mean - np.log(np.float64(factorial))
    series = (1 / 12 - (1 / 360 - 1 / (1260 * count * count)) / (count * count)) / count
    deviance = count * np.log1p((count - mean) / mean) - (count - mean)
    return -deviance - np.log(2 * np.pi * count) / 2 - series


def _poisson_count(mean: Any) -> Any:
    if not 0 <= mean <= _GREATEST_MEAN:
        raise ValueError("lam is negative, NaN or too large")
    if mean < _LEAST_REJECTED_MEAN:
        return _poisson_by_search(float(mean))
    return _poisson_by_rejection(float(mean))


def _scale(scale: Any) -> Any:
    if scale < 0:
        raise ValueError("the scale or the shape of a distribution is negative")
    return float(scale)


@implements_random("random", "gauss", "normalvariate")
def _gauss(mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return float(mu) + float(sigma) * _standard_normal()


@implements_random("random", "lognormvariate")
def _lognormvariate(mu: Any, sigma: Any) -> Any:
    return float(np.exp(np.float64(_gauss(mu, sigma))))


@implements_random("random", "expovariate")
def _expovariate(lambd: Any = 1.0) -> Any:
    if lambd == 0:
        raise ZeroDivisionError("the rate of an exponential draw is zero")
    return _standard_exponential() / float(lambd)


@implements_random("random", "gammavariate")
def _gammavariate(alpha: Any, beta: Any) -> Any:
    if alpha <= 0 or beta <= 0:
        raise ValueError("gammavariate: alpha and beta must be > 0.0")
    return _standard_gamma(float(alpha)) * float(beta)


@implements_random("random", "seed")
@implements_random("numpy.random", "seed")
def _seed(seed: Any) -> None:
    _require_integers(seed)
    random_bits(np.int64(seed))


def _sample(draw: Any, size: Any, *parameters: Any, dtype: Any = np.float64) -> Any:
    """One draw, or an array of them. It has `size`, or else the shape of the parameters."""
    if size is None and all(np.ndim(x) == 0 for x in parameters):
        return draw(*parameters)
    out = np.empty(
        np.shape(sum(np.asarray(x) for x in parameters)) if size is None else size, dtype
    )
    spread = tuple(np.broadcast_to(x, out.shape) for x in parameters)
    for index in np.ndindex(out.shape):
        out[index] = draw(*tuple(x[index] for x in spread))
    return out


@implements_random("numpy.random", "random", "random_sample")
def _random(size: Any = None) -> Any:
    return _sample(_unit, size)


@implements_random("numpy.random", "rand")
def _rand(*shape: Any) -> Any:
    return _sample(_unit, shape if len(shape) else None)


@implements_random("numpy.random", "uniform")
def _uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _sample(_finite_between, size, low, high)


@implements_random("numpy.random", "randint")
def _randint(low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    first, end = (0, low) if high is None else (low, high)
    if dtype is int:
        return _sample(_below, size, first, end, dtype=np.int64)
    limits = (0, 1) if np.dtype(dtype).kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if np.any(np.asarray(first) < limits[0]) or np.any(np.asarray(end) - 1 > limits[1]):
        raise ValueError("the bounds of randint do not fit its dtype")
    return _sample(
        lambda a, b: np.dtype(dtype).type(np.int64(_below(a, b))), size, first, end, dtype=dtype
    )


@implements_random("numpy.random", "standard_normal")
def _standard_normals(size: Any = None) -> Any:
    return _sample(_standard_normal, size)


@implements_random("numpy.random", "randn")
def _randn(*shape: Any) -> Any:
    return _sample(_standard_normal, shape if len(shape) else None)


@implements_random("numpy.random", "normal")
def _normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _sample(lambda mu, sigma: _gauss(mu, _scale(sigma)), size, loc, scale)


@implements_random("numpy.random", "lognormal")
def _lognormal(mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _sample(lambda mu, spread: _lognormvariate(mu, _scale(spread)), size, mean, sigma)


@implements_random("numpy.random", "standard_exponential")
def _standard_exponentials(size: Any = None) -> Any:
    return _sample(_standard_exponential, size)


@implements_random("numpy.random", "exponential")
def _exponential(scale: Any = 1.0, size: Any = None) -> Any:
    return _sample(lambda mean: _scale(mean) * _standard_exponential(), size, scale)


@implements_random("numpy.random", "standard_gamma")
def _standard_gammas(shape: Any, size: Any = None) -> Any:
    return _gamma(shape, 1.0, size)


@implements_random("numpy.random", "gamma")
def _gamma(shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sample(lambda k, theta: _standard_gamma(_scale(k)) * _scale(theta), size, shape, scale)


@implements_random("numpy.random", "poisson")
def _poisson(lam: Any = 1.0, size: Any = None) -> Any:
    return _sample(_poisson_count, size, lam, dtype=np.int64)
