"""Interpolation, differences, integrals, polynomials and comparisons."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import flat, implements, require_real

_FEW = 32  # items, for which a search is not worth a sort


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    require_real(x, xp)
    knots, values = np.asarray(xp, np.float64), np.asarray(fp)
    values = np.asarray(values, np.result_type(values, np.float64))
    if knots.ndim != 1 or values.ndim != 1 or len(knots) != len(values) or len(knots) == 0:
        raise ValueError("xp and fp must be vectors of one length, which is not zero")
    below, above = values[0] if left is None else left, values[-1] if right is None else right
    if np.ndim(x) == 0:
        return _interpolated(np.float64(x), knots, values, below, above)
    results = np.empty(np.shape(x), values.dtype)
    for index, point in np.ndenumerate(x):
        results[index] = _interpolated(np.float64(point), knots, values, below, above)
    return results


def _interpolated(x: Any, knots: Any, values: Any, below: Any, above: Any) -> Any:
    as_value = values.dtype.type
    if x != x and len(knots) > 1:
        return as_value(x)
    if x < knots[0] or x > knots[-1]:
        return as_value(below if x < knots[0] else above)
    i = np.searchsorted(knots, x, "right") - 1
    if len(knots) == 1:
        return values[0]
    low = min(i, len(knots) - 2)  # the last knot has the slope of the segment before it
    slope = (values[low + 1] - values[low]) / (knots[low + 1] - knots[low])
    if (i > low or knots[i] == x) and not np.isfinite(slope):
        return values[i]
    value = slope * (x - knots[i]) + values[i]
    if i > low or knots[i] == x:
        return value
    if value != value:  # an infinity at one end may leave the way from the other end open
        value = slope * (x - knots[i + 1]) + values[i + 1]
    return values[i] if value != value and values[i] == values[i + 1] else value


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    if n == 0:
        return np.asarray(a)
    if n < 0:
        raise ValueError("the order of a difference may not be negative")
    lanes = np.moveaxis(np.asarray(a), axis, -1)
    subtract = np.not_equal if lanes.dtype.kind == "b" else np.subtract
    return np.diff(np.moveaxis(subtract(lanes[..., 1:], lanes[..., :-1]), -1, axis), n - 1, axis)


@implements(np.ediff1d)
def _ediff1d(ary: Any) -> Any:
    return np.subtract(flat(ary)[1:], flat(ary)[:-1])


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = np.moveaxis(np.asarray(y), axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(np.asarray(x), axis, -1))
    return (dx * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    coefficients, points = np.asarray(p), np.asarray(x)
    total = np.zeros_like(points, np.result_type(coefficients, points))
    for coefficient in coefficients:
        total *= points
        total += coefficient
    return total


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    first, second = np.atleast_1d(a), np.atleast_1d(v)
    short, long = min(len(first), len(second)), max(len(first), len(second))
    if short == 0 or mode not in ("full", "same", "valid"):
        raise ValueError("convolve needs arrays that are not empty, and a known mode")
    skipped = 0 if mode == "full" else short - 1 if mode == "valid" else (short - 1) // 2
    count = long if mode == "same" else long + short - 1 - 2 * skipped
    sums = np.empty(count, np.result_type(first, second))
    for i in range(count):
        at = i + skipped
        low, high = max(at - len(second) + 1, 0), min(at + 1, len(first))
        sums[i] = np.dot(first[low:high], second[at - high + 1 : at - low + 1][::-1])
    return sums


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    if len(a) < len(v):
        return np.convolve(np.conjugate(v), np.flip(a), mode)[::-1].copy()
    return np.convolve(a, np.conjugate(np.flip(v)), mode)


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    if np.ndim(element) == 0:
        return np.asarray(np.any(np.asarray(element) == flat(test_elements)) != invert)
    wanted, known = flat(element), flat(test_elements)
    found = np.empty(len(wanted), bool)
    if min(len(wanted), len(known)) <= _FEW:
        for i in range(len(wanted)):
            found[i] = np.any(wanted[i] == known)
    else:
        known = np.sort(known)
        for i in range(len(wanted)):
            found[i] = wanted[i] == known[np.searchsorted(known[:-1], wanted[i])]
    return (found != invert).reshape(np.shape(element))


@implements(np.isreal)
def _isreal(x: Any) -> Any:
    return np.imag(np.asarray(x)) == 0


@implements(np.iscomplex)
def _iscomplex(x: Any) -> Any:
    return np.imag(np.asarray(x)) != 0


@implements(np.iscomplexobj)
def _iscomplexobj(x: Any) -> Any:
    return np.asarray(x).dtype.kind == "c"


@implements(np.isscalar)
def _isscalar(element: Any) -> Any:
    return isinstance(element, (int, float, complex, np.generic))


@implements(float.is_integer)
def _is_integer(x: Any) -> Any:
    return bool(x % 1 == 0)
