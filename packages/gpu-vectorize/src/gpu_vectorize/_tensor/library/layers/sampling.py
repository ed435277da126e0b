"""Sampling an image at places that a tensor gives."""

from __future__ import annotations

import functools
import itertools
from typing import Literal, NamedTuple, TypeAlias

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Size
from gpu_vectorize._tensor.ir.strides import ShapeError
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import indexing
from gpu_vectorize._tensor.library.layers.normalization import affine

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class _Tap(NamedTuple):
    """One of the elements around each place, along one axis."""

    position: Tensor
    is_inside: Tensor
    weight: Tensor


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Mode,
    padding: Padding,
    *,
    align_corners: bool,
    reflects_first: bool = False,
) -> Tensor:
    """From (batch, channels, *space) at (batch, *places, rank) to (batch, channels, *places).

    A place has the last axis first. Its -1 and 1 are the image's edges, or with `align_corners` the
    centres of its outer pixels. With `reflects_first`, a place is reflected before it is rounded to
    the nearest pixel, which decides a tie.
    """
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ShapeError(f"a grid of shape {grid.shape} does not fit the shape {x.shape}")
    if not (x.size and grid.size):
        return ops.full((*x.shape[:2], *grid.shape[1:-1]), 0, x.type)
    image = ops.reshape(ops.widened(x), (*x.shape, *[1] * rank))
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        places = ops.cast(grid.select(rank + 1, rank - 1 - axis), image.type)
        places = ops.reshape(places, (x.shape[0], *[1] * (rank + 1), *places.shape[1:]))
        at = ops.map(_in_pixels, places, ops.scalar(size, image.type), align_corners)
        if reflects_first and (mode, padding) == ("nearest", "reflection"):
            at = ops.map(_reflected, at, ops.scalar(size, image.type), align_corners)
        axes.append(_taps(at, size, mode, padding, align_corners))
    total = None
    for taps in itertools.product(*axes):
        value = indexing.gather(image, {n: tap.position for n, tap in enumerate(taps, 2)})
        if padding == "zeros":
            value = ops.map(_zero_outside, value, *(tap.is_inside for tap in taps))
        weight = functools.reduce(ops.multiply, (tap.weight for tap in taps))
        total = value if mode == "nearest" else affine(value, weight, total)
    assert total is not None
    return ops.cast(total.squeeze(*range(2, x.ndim)), x.type)


def _zero_outside(value: Value, *is_inside: Value) -> Value:
    return functools.reduce(Value.__and__, is_inside).select(value, 0)


def _taps(at: Tensor, size: Size, mode: Mode, padding: Padding, aligned: bool) -> list[_Tap]:
    length, last = ops.scalar(size, at.type), ops.scalar(size - 1, i64)
    if padding == "border":  # so that an infinite place is no NaN away from its taps
        at = ops.map(lambda a, n: op("minimum", op("maximum", a, -2), n + 1), at, length)
    base = ops.map(
        lambda a, rounding: op(rounding, a), at, "rint" if mode == "nearest" else "floor"
    )
    taps = []
    for offset in _OFFSETS[mode]:
        tap = ops.map(lambda a, by: a + by, base, offset)
        weight = ops.map(_weight, tap, at, mode)
        if padding == "reflection":
            tap = ops.map(_reflected, tap, length, aligned)
        is_inside = ops.map(lambda a, n: (a >= 0) & (a < n), tap, length)
        taps.append(_Tap(ops.map(_clamped, tap, last), is_inside, weight))
    return taps


def _in_pixels(place: Value, length: Value, aligned: bool) -> Value:
    return (place + 1) / 2 * (length - 1) if aligned else ((place + 1) * length - 1) / 2


def _reflected(at: Value, length: Value, aligned: bool) -> Value:
    margin = 0 if aligned else 0.5
    period = op("maximum", (length - 1 + 2 * margin) * 2, 1)
    phase = at + margin - op("floor", (at + margin) / period) * period
    return op("minimum", phase, period - phase) - margin


def _clamped(tap: Value, last: Value) -> Value:
    position = (tap > 0).select(op("minimum", tap, 2.0**62), 0).cast(i64)
    return op("minimum", position, last)


def _weight(tap: Value, place: Value, mode: Mode) -> Value:
    distance = abs(tap - place)
    weight = cubic_weight(distance, -0.75) if mode == "cubic" else 1 - distance
    return (distance <= 2).select(weight, 0)


def cubic_weight(d: Value, a: float) -> Value:
    """Keys' cubic convolution kernel, at a distance that is not negative."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return (d <= 1).select(near, (d < 2).select(far, 0))
