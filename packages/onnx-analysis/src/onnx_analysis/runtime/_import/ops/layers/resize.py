"""Resampling. Resize takes one axis at a time, so its places and weights are small tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import get_args

from gpu_vectorize._internal import (
    Ints,
    Shape,
    Tensor,
    Value,
    ir,
    op,
    ops,
    resampling,
    sampling,
)
from gpu_vectorize._internal import sizes as symbolic
from onnx_analysis import _geometry
from onnx_analysis.runtime._import.ops.table import Floats, axes_of, lowers
from onnx_analysis.runtime._import.values import Unsupported

_SAMPLINGS = {name: name for name in get_args(sampling.Mode)}
_PADDINGS = {name: name for name in get_args(sampling.Padding)}
_TIE = 1e-6  # ONNX Runtime counts a place this near to a half as one
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda place: op("ceil", place.cast(ir.f64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: op("floor", place.cast(ir.f64) + 0.5 + _TIE),
    "floor": lambda place: op("floor", place),
    "ceil": lambda place: op("ceil", place),
}
# With a whole factor, these repeat each element that often.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (transformation, rounding)
        for transformation in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}


@lowers("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if x.type.kind != "float":
        raise Unsupported("it samples integers")
    kind, padding = _SAMPLINGS[mode.removeprefix("bi")], _PADDINGS[padding_mode]
    return sampling.grid_sample(x, grid, kind, padding, align_corners=bool(align_corners))


@lowers("Resize", since=11)
def _resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Shape = (),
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
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    roi = roi if crops and roi else (0.0,) * len(resized) + (1.0,) * len(resized)
    lengths = [x.shape[axis] for axis in resized]
    targets = _geometry.resized(lengths, scales, sizes, keep_aspect_ratio_policy)
    regions = zip(roi[: len(resized)], roi[len(resized) :], strict=True)
    inside = []
    # The last axis goes first, while the tensor is small: only there are the loads scattered.
    for axis, (size, factor), region in sorted(zip(resized, targets, regions, strict=True))[::-1]:
        length = x.shape[axis]
        times = symbolic.exact_quotient(size, length) if length else None
        is_whole = times is not None and symbolic.is_static(times) and factor in (None, times)
        if (
            is_whole
            and region == (0, 1)
            and (times == 1 or (mode == "nearest" and (transformation, nearest_mode) in _REPEATING))
        ):
            result = resampling.repeated(result, axis, times or 0)
            continue
        old, new = (ops.scalar(n, ir.f32) for n in (length, size))
        scale = (
            ops.map(Value.__truediv__, new, old)
            if factor is None
            else ops.scalar(float(factor), ir.f32)
        )
        numbers = ops.cast(ops.iota(size), ir.f32), scale, old, new
        places = ops.map(_source_place, *numbers, transformation, size == 1, *region)
        if mode == "nearest":
            result = resampling.sampled(result, axis, ops.map(_ROUNDINGS[nearest_mode], places))
        else:
            shrinks = antialias and (size < length if factor is None else factor < 1)
            stretch = float(factor or int(size) / int(length)) if shrinks else 1.0
            taps, weights = resampling.kernel_taps(
                places, old, mode, stretch, cubic_coeff_a, bool(exclude_outside)
            )
            result = resampling.weighted(result, axis, taps, ops.cast(weights, result.type))
        if crops:
            is_inside = ops.map(lambda at, n: (at >= 0) & (at <= n - 1), places, old)
            inside.append(resampling.along(is_inside, axis, x.ndim))
    for each in inside:
        result = ops.map(Value.select, each, result, ops.scalar(extrapolation_value, result.type))
    return ops.cast(result, x.type)


def _source_place(
    at: Value,
    scale: Value,
    length: Value,
    size: Value,
    mode: str,
    is_one: bool,
    start: float,
    end: float,
) -> Value:
    """Where a new element lies on the old axis. Runtimes round this to float32."""
    last = length - 1
    match mode:
        case "pytorch_half_pixel" | "align_corners" if is_one:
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
        case "tf_crop_and_resize" if is_one:
            return at + 0.5 * (start + end) * last
        case "tf_crop_and_resize":
            return start * last + at * (end - start) * last / (size - 1)
    raise ValueError(f"{mode!r} is no coordinate transformation")
