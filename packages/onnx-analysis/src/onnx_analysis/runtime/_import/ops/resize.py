"""Resize, one axis at a time. The places and weights of the samples are tables, made in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gpu_vectorize._internal import Ints, Tensor, normalization, ops, statistics
from onnx_analysis import _geometry
from onnx_analysis.runtime._import.ops.indexing import take
from onnx_analysis.runtime._import.ops.table import Floats, axes_of, lowers
from onnx_analysis.runtime._import.values import Array, Unsupported, constant

_MOST_UNROLLED_TAPS = 4
_TIE = 1e-6  # ONNX Runtime counts a place this near to a half as one
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@lowers("Resize", since=11)
def _resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if mode != "nearest" and x.type.kind != "float":
        raise Unsupported("it interpolates integers")
    resized, result = axes_of(x, axes or range(x.ndim)), ops.widened(x)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crops and roi else (0.0,) * len(resized) + (1.0,) * len(resized)
    targets = _geometry.resized(
        [x.shape[a] for a in resized], scales, sizes, keep_aspect_ratio_policy
    )
    regions = zip(roi[: len(resized)], roi[len(resized) :], strict=True)
    inside = np.ones((1,) * x.ndim, bool)
    # The last axis goes first, while the tensor is small: only there are the loads scattered.
    for axis, (size, scale), region in sorted(zip(resized, targets, regions, strict=True))[::-1]:
        length = x.shape[axis]
        if scale == 1 and region == (0, 1):
            continue
        places = _source_places(coordinate_transformation_mode, length, size, scale, *region)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](places).astype(np.int64)
            result = take(result, axis, nearest.clip(0, length - 1))
        else:
            stretch = min(float(scale), 1) if antialias else 1
            taps, weights = _samples(places, mode, stretch, cubic_coeff_a)
            if exclude_outside:
                weights *= (taps >= 0) & (taps < length)
            weights /= np.where(weights.sum(1, keepdims=True), weights.sum(1, keepdims=True), 1)
            result = _weighted(result, axis, taps.clip(0, length - 1), weights)
        if crops:
            inside = inside & _along((places >= 0) & (places <= length - 1), axis, x.ndim)
    if not inside.all():
        outside = ops.scalar(extrapolation_value, result.type)
        result = ops.map(lambda a, keep, b: keep.select(a, b), result, constant(inside), outside)
    return ops.cast(result, x.type)


def _source_places(
    mode: str, length: int, size: int, scale: np.float32, start: float, end: float
) -> Array:
    """Where each new element lies on the old axis. Runtimes round this to float32."""
    at, last = np.arange(size, dtype=np.float32), length - 1
    match mode:
        case "pytorch_half_pixel" | "align_corners" if size == 1:
            return at
        case "half_pixel" | "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return length / 2 * (1 - size / (scale * length)) + (at + 0.5) / scale - 0.5
        case "align_corners":
            return at * last / (size - 1)
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize" if size == 1:
            return at + 0.5 * (start + end) * last
        case "tf_crop_and_resize":
            return start * last + at * (end - start) * last / (size - 1)
    raise ValueError(f"{mode!r} is no coordinate transformation")


def _samples(places: Array, mode: str, stretch: float, a: float) -> tuple[Array, Array]:
    """The old elements around each place, and their weights. A `stretch` under 1 adds some."""
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] / stretch)
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(taps - places.astype(np.float64)[:, None]) * stretch
    if mode == "linear":
        return taps, np.maximum(1 - d, 0)
    # Keys' cubic convolution.
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return taps, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _weighted(x: Tensor, axis: int, taps: Array, weights: Array) -> Tensor:
    weights = weights.astype(x.type.dtype)
    if taps.shape[1] > _MOST_UNROLLED_TAPS:
        terms = ops.multiply(take(x, axis, taps.T), constant(_along(weights.T, axis, x.ndim + 1)))
        return statistics.reduce("add", terms, [axis]).squeeze(axis)
    total = None
    for indices, factors in zip(taps.T, weights.T.copy(), strict=True):
        factor = constant(_along(factors, axis, x.ndim))
        total = normalization.affine(take(x, axis, indices), factor, total)
    assert total is not None
    return total


def _along(table: Array, axis: int, ndim: int) -> Array:
    """A table shaped to broadcast from `axis` on."""
    return table.reshape(*table.shape, *[1] * (ndim - axis - table.ndim))
