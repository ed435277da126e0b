"""`interpolate`: the nearest element, or a linear or cubic kernel with or without antialiasing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_vectorize._internal import Size, Tensor, Value, ir, op, ops, resampling, sizes
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import Rule, register
from irloom._torch.private import OpOverload


class _Method(NamedTuple):
    """`is_centred` says that a pixel's place is that of its centre, and not of its corner."""

    mode: str
    is_centred: bool = True
    antialiases: bool = False


_METHODS = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _Method("nearest", False),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _Method(
        "nearest"
    ),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _Method("linear"),
    "upsample_bicubic2d": _Method("cubic"),
    "_upsample_bilinear2d_aa": _Method("linear", antialiases=True),
    "_upsample_bicubic2d_aa": _Method("cubic", antialiases=True),
}


def _register(names: str, method: _Method) -> None:
    def lower(op: OpOverload, arguments: Arguments) -> Tensor:
        x = layouts.first_tensor(arguments)
        if method.mode != "nearest" and x.type.kind != "float":
            raise Unsupported("it interpolates integers")
        result, aligns = ops.widened(x), arguments.get("align_corners", False)
        # The last axis goes first, while the tensor is small: only there are the loads scattered.
        for axis, (size, factor) in reversed(list(enumerate(_targets(x, arguments), 2))):
            result = _resized(result, axis, size, factor, method, aligns)
        return ops.cast(result, x.type)

    overloads = " ".join(f"{name} {name}.vec" for name in names.split())
    register(overloads, Rule(lower, layouts.suggested, alone=True, cpu_only=True))


for _names, _method in _METHODS.items():
    _register(_names, _method)


def _targets(x: Tensor, arguments: Arguments) -> list[tuple[Size, float | None]]:
    """For each axis of space its new size, and the factor if that was given."""
    if factors := arguments.get("scale_factors"):
        return [
            (n * int(factor) if factor % 1 == 0 else math.floor(int(n) * factor), factor)
            for n, factor in zip(x.shape[2:], factors, strict=True)
        ]
    given: Sequence[float | None] = [
        value for name, value in arguments.items() if name.startswith("scales")
    ]
    return list(zip(arguments["output_size"], given or [None] * (x.ndim - 2), strict=True))


def _resized(
    x: Tensor, axis: int, size: Size, factor: float | None, method: _Method, aligns: bool
) -> Tensor:
    length, times = x.shape[axis], sizes.exact_quotient(size, x.shape[axis])
    is_whole = times is not None and sizes.is_static(times) and factor in (None, times)
    if times is not None and is_whole and (times == 1 or method.mode == "nearest"):
        return resampling.repeated(x, axis, times)
    if factor and not (is_whole or aligns) and size in (length, 2 * length):
        raise Unsupported("which of its two scales torch takes depends on the layout")
    if method.mode == "nearest" and x.type == ir.f64:
        raise Unsupported("how torch rounds its places depends on the layout")

    # Each step rounds as torch's does, since a place may lie just at the edge of a pixel.
    type_ = ir.f64 if x.type == ir.f64 else ir.f32
    if aligns:
        ends = ops.scalar(length - 1, type_), ops.scalar(size - 1, type_)
        scale = ops.map(lambda old, new: (new > 0).select(old / new, 0), *ends)
    elif factor:
        scale = ops.scalar(1 / float(factor), type_)
    else:
        scale = ops.map(Value.__truediv__, ops.scalar(length, type_), ops.scalar(size, type_))
    is_centred = method.is_centred and (method.antialiases or not aligns)
    numbers = ops.cast(ops.iota(size), type_)
    places = ops.map(lambda at, by, half: (at + half) * by, numbers, scale, 0.5 * is_centred)
    if method.mode == "nearest":
        return resampling.sampled(x, axis, ops.map(lambda at: op("floor", at), places))

    places = ops.map(lambda at, half: at - half, places, 0.5 * is_centred)
    stretch = _stretch(length, size, factor, aligns) if method.antialiases else 1.0
    coefficient = -0.5 if method.antialiases else -0.75
    taps, weights = resampling.kernel_taps(
        places, ops.scalar(length, type_), method.mode, stretch, coefficient, method.antialiases
    )
    return resampling.weighted(x, axis, taps, ops.cast(weights, x.type))


def _stretch(length: Size, size: Size, factor: float | None, aligns: bool) -> float:
    """By how much an axis shrinks, which widens an antialiasing kernel."""
    if aligns:
        return (int(size) - 1) / (int(length) - 1) if 1 < size < length else 1.0
    if factor:
        return min(float(factor), 1.0)
    return int(size) / int(length) if size < length else 1.0
