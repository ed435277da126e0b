"""Matmuls and convolutions of quantised operands. Their integer sums are exact."""

from __future__ import annotations

from typing import Any

from gpu_vectorize._internal import (
    Ints,
    ShapeError,
    Tensor,
    convolution,
    ir,
    matmul,
    normalization,
    ops,
    quantization,
    sizes,
)
from onnx_analysis.runtime._import.ops.layers import windows
from onnx_analysis.runtime._import.ops.layers.products import as_matrices
from onnx_analysis.runtime._import.ops.quantized.quantization import (
    dynamic_quantize,
    one_number,
    per_axis,
    requantized,
    unpacked,
    with_channels_first,
    zero_of,
)
from onnx_analysis.runtime._import.ops.table import lowers
from onnx_analysis.runtime._import.values import Unsupported

_INT8_ACCURACY = 4  # the `accuracy_level` at which activations may be rounded to int8
_ACTIVATION_BLOCK = 32


def _of_rows(parameter: Tensor, a: Tensor) -> Tensor:
    """One number, or one for each row of `a`."""
    if parameter.ndim < 2:
        return per_axis(parameter, a, -2)
    return _constant_along(parameter, a, -1)


def _of_columns(parameter: Tensor, b: Tensor) -> Tensor:
    if parameter.ndim < 2:
        return per_axis(parameter, b, -1)
    return _constant_along(parameter, b, -2)


def _constant_along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    if parameter.shape[axis] != 1:
        raise ShapeError(f"a scale or zero point of shape {parameter.shape} varies within a sum")
    parameter.expand(x.shape)  # which raises if it does not broadcast
    return parameter


def _exact(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    left = quantization.centre(a, _of_rows(zero_of(a, a_zero), a))
    return matmul(left, quantization.centre(b, _of_columns(zero_of(b, b_zero), b)))


def _times(total: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    scale = ops.multiply(*(ops.cast(x, ir.f32) for x in (a_scale, b_scale)))
    return ops.multiply(ops.cast(total, ir.f32), scale.expand(total.shape))


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return ops.map(lambda a, b: a + b.cast(a.type), x, bias.expand(x.shape)) if bias else x


@lowers("MatMulInteger")
def _matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return as_matrices(lambda a, b: _exact(a, a_zero, b, b_zero), a, b)


@lowers("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return ops.cast(_plus(_scaled(a, a_scale, a_zero, b, b_scale, b_zero), bias), a_scale.type)


def _scaled(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return _times(_exact(a, a_zero, b, b_zero), _of_rows(a_scale, a), _of_columns(b_scale, b))

    return as_matrices(product, a, b)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    q, scale, zero = dynamic_quantize(a)
    return _plus(_scaled(q, scale, zero, b, b_scale, b_zero), bias)


@lowers("QLinearMatMul")
def _linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    return requantized(_scaled(a, a_scale, a_zero, b, b_scale, b_zero), scale, zero, a)


@lowers("com.microsoft.QGemm")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (x.permute((1, 0) if flag else (0, 1)) for x, flag in ((a, transA), (b, transB)))
    a_scale = ops.multiply(ops.cast(one_number(a_scale), ir.f32), ops.scalar(alpha, ir.f32))
    result = _times(_plus(_exact(a, a_zero, b, b_zero), bias), a_scale, _of_columns(b_scale, b))
    return requantized(result, scale, zero, a) if scale else result


@lowers("ConvInteger", takes=windows.PLACEMENT)
def _convolution_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **placement: Any,
) -> Tensor:
    sliding = windows.of_filters(x, weight, kernel_shape, placement)
    x = quantization.centre(x, one_number(zero_of(x, x_zero)))
    weight = quantization.centre(weight, per_axis(zero_of(weight, weight_zero), weight, 0))
    return convolution.convolve(x, weight, sliding, group)


@lowers("QLinearConv com.microsoft.QLinearConv")
def _linear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        placement = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
        total = _convolution_integer(
            x, weight, x_zero, weight_zero, group=group, kernel_shape=kernel_shape, **placement
        )
        total = _plus(total, bias and normalization.per_channel(total, bias))
        return _times(total, one_number(x_scale), per_axis(weight_scale, total, 1))

    return requantized(with_channels_first(convolve, x, channels_last), scale, zero, x)


@lowers("com.microsoft.MatMulNBits")
def _matmul_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """It computes in float32, unless the accuracy level lets it round the activations to int8."""
    if groups or weight_prepacked or bits not in (2, 4, 8) or not b.size:
        raise Unsupported("there is no kernel for this arrangement of its weights")
    if a.type.kind != "float" or not a.ndim or a.shape[-1] != K:
        raise ShapeError(f"its first operand must be floats, with a last axis of {K}")
    if block_size < 8 or block_size & block_size - 1 or N < 1:
        raise ShapeError("N must be positive, and the block size a power of two")
    shape = N, sizes.ceildiv(K, block_size), 1
    if not zeros:
        zeros = ops.scalar(1 << bits - 1, ir.u8)
    elif zeros.type == ir.u8:
        zeros = unpacked(ops.reshape(zeros, (N, zeros.size // N)), bits).slice(1, 0, shape[1])
    q = ops.reshape(unpacked(b, bits), (*shape[:2], block_size))
    zeros = ops.reshape(zeros, shape) if zeros.ndim else zeros
    weights = quantization.dequantize(q, zeros, ops.reshape(scales, shape), bits)
    matrix = ops.reshape(weights, (N, shape[1] * block_size)).transpose(0, 1)
    rows = ops.pad(ops.widened(a), a.ndim - 1, 0, matrix.shape[0] - K)
    if accuracy_level == _INT8_ACCURACY and rows.size:
        rows = quantization.rounded_in_blocks(rows, min(block_size, _ACTIVATION_BLOCK))
    return ops.cast(_plus(as_matrices(matmul, rows, matrix), bias), a.type)
