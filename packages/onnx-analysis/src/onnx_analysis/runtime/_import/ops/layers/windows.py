"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_vectorize._internal import (
    Ints,
    ShapeError,
    Tensor,
    Window,
    arranging,
    composites,
    convolution,
    ir,
    normalization,
    op,
    ops,
    pooling,
    quantization,
    statistics,
)
from onnx_analysis import _geometry
from onnx_analysis._geometry import Sliding
from onnx_analysis.runtime._import.ops.layers.products import has_microkernels
from onnx_analysis.runtime._import.ops.table import lowers, require_alike
from onnx_analysis.runtime._import.values import Unsupported

PLACEMENT = "strides dilations pads auto_pad"
_CAUSAL_ACTIVATIONS: Mapping[str, Any] = {
    "none": lambda x: x,
    "silu": composites.silu,
    "swish": composites.silu,
}


def _windows(axes: Sequence[Sliding]) -> list[Window]:
    return [Window(x.size, x.step, x.dilation, x.before, x.count) for x in axes]


def _pooling_windows(x: Tensor, placement: Mapping[str, Any]) -> list[Sliding]:
    return _geometry.sliding(x.shape[2:], **placement, is_pooling=True)


def _require_kernels(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_alike(x, weight, bias)
    if not has_microkernels(x):
        raise Unsupported(f"there is no kernel for a convolution in {x.type.dtype}")


def _require_fitting(x: Tensor, weight: Tensor, kernel_shape: Ints) -> None:
    if x.ndim != weight.ndim or kernel_shape not in ((), weight.shape[2:]):
        raise ShapeError(f"a weight of shape {weight.shape} does not fit the kernel or the input")


def of_filters(
    x: Tensor, weight: Tensor, kernel_shape: Ints, placement: Mapping[str, Any]
) -> list[Window]:
    _require_fitting(x, weight, kernel_shape)
    return _windows(_geometry.sliding(x.shape[2:], weight.shape[2:], **placement))


def _biased(x: Tensor, bias: Tensor | None, type_: ir.Type) -> Tensor:
    return ops.cast(
        normalization.affine(x, None, bias and normalization.per_channel(x, bias)), type_
    )


@lowers("Conv", takes=PLACEMENT)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **placement: Any,
) -> Tensor:
    _require_kernels(x, weight, bias)
    windows = of_filters(x, weight, kernel_shape, placement)
    return _biased(convolution.convolve(x, weight, windows, group), bias, x.type)


@lowers("ConvTranspose", takes=f"{PLACEMENT} output_padding output_shape")
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **placement: Any,
) -> Tensor:
    _require_kernels(x, weight, bias)
    _require_fitting(x, weight, kernel_shape)
    axes = _geometry.transposed(x.shape[2:], weight.shape[2:], **placement)
    result = convolution.convolve_transposed(x, weight, _windows(axes), group)
    return _biased(result, bias, x.type)


@lowers("CausalConvWithState")
def _causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    _require_kernels(x, weight, bias)
    (batch, channels, length), (_, _, taps) = x.shape, weight.shape
    history = (batch, channels, (taps - 1) * dilation)
    if min(taps, dilation) < 1 or (past and past.shape != history):
        raise ShapeError(f"{taps} taps with a dilation of {dilation} do not fit the state")
    whole = ops.concat([past or ops.full(history, 0, x.type), x], 2)
    sums = convolution.convolve(whole, weight, [Window(taps, 1, dilation, 0, length)], channels)
    result = ops.map(_CAUSAL_ACTIVATIONS[activation], _biased(sums, bias, ir.f32))
    return ops.cast(result, x.type), whole.slice(2, length, None)


@lowers("MaxPool", takes=f"{PLACEMENT} ceil_mode kernel_shape")
def _max_pool(
    x: Tensor, *, storage_order: int = 0, outputs: Sequence[bool], **placement: Any
) -> list[Tensor]:
    windows, wide = _windows(_pooling_windows(x, placement)), ops.widened(x)
    pooled = quantization.on_integers(lambda x, _: pooling.pool("maximum", x, windows), wide)
    if not any(outputs[1:]):
        return [ops.cast(pooled, x.type)]
    if storage_order:
        raise Unsupported("there is no kernel for indices in column-major order")
    planes = arranging.arange(0, math.prod(x.shape[2:]), math.prod(x.shape[:2]), ir.i64)
    starts = ops.reshape(planes, (*x.shape[:2], *[1] * len(windows)))
    places = pooling.arg_pool(wide, windows, pooled)
    return [ops.cast(pooled, x.type), ops.map(lambda a, b: a + b, places, starts)]


@lowers("AveragePool", takes=f"{PLACEMENT} ceil_mode kernel_shape")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **placement: Any) -> Tensor:
    axes, wide = _pooling_windows(x, placement), ops.widened(x)
    if count_include_pad and any(
        axis.dilation > 1 and window.reach > axis.before + length + axis.after
        for length, axis, window in zip(x.shape[2:], axes, _windows(axes), strict=True)
    ):
        raise Unsupported("ONNX and its runtime disagree on a dilated window past the padding")
    margins = [(each.before, each.after) if count_include_pad else (0, 0) for each in axes]
    counts = pooling.window_sizes(wide, _windows(axes), margins)
    totals = pooling.pool("add", wide, _windows(axes))
    return ops.cast(ops.map(lambda total, n: total / op("maximum", n, 1), totals, counts), x.type)


def _power(x: Tensor, exponent: float) -> Tensor:
    if exponent in (1, 2, 0.5):
        return ops.map(
            lambda a, p: abs(a) if p == 1 else a * a if p == 2 else op("sqrt", a), x, exponent
        )
    return ops.map(lambda a, p: op("pow", abs(a), p), x, exponent)


@lowers("LpPool", takes=f"{PLACEMENT} ceil_mode kernel_shape")
def _lp_pool(x: Tensor, *, p: int = 2, **placement: Any) -> Tensor:
    windows = _windows(_pooling_windows(x, placement))
    return ops.cast(_power(pooling.pool("add", _power(ops.widened(x), p), windows), 1 / p), x.type)


@lowers("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return ops.cast(statistics.mean(ops.widened(x), range(2, x.ndim)), x.type)


@lowers("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return ops.cast(statistics.reduce("maximum", ops.widened(x), range(2, x.ndim)), x.type)


@lowers("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = statistics.reduce("add", _power(ops.widened(x), p), range(2, x.ndim))
    return ops.cast(_power(total, 1 / p), x.type)
