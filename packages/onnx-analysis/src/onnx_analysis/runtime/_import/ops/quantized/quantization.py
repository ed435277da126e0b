"""Quantising and dequantising, and the operators that do both around a float operator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_vectorize._internal import (
    Ints,
    ShapeError,
    Tensor,
    indexing,
    ir,
    ops,
    quantization,
    replaced,
    sizes,
    statistics,
)
from onnx_analysis.runtime._import.ops.arrays import movement
from onnx_analysis.runtime._import.ops.layers import windows
from onnx_analysis.runtime._import.ops.table import RULES, axes_of, lowers, with_keywords_of
from onnx_analysis.runtime._import.values import SUB_BYTE, SubByte, Term, Unsupported, element_type
from onnx_analysis.runtime._model import types


def _unsigned(x: Term) -> tuple[Tensor, int | None]:
    """A term's integers, and their bits if those are under 8. Then a signed one has an offset."""
    if x.sub_byte is None:
        if not x.tensor.type.is_integer:
            raise ShapeError(f"a quantised tensor cannot be {x.dtype}")
        return x.tensor, None
    codes, code = x.sub_byte
    return _with_offset(codes, code), SUB_BYTE[code]


def _offset(code: int) -> int:
    """For the element type of this `code`, which has under 8 bits."""
    return 0 if types.element_name(code).startswith("u") else 1 << SUB_BYTE[code] - 1


def _with_offset(codes: Tensor, code: int) -> Tensor:
    """From two's complement to offset binary, or back."""
    return ops.map(lambda a, n: a ^ n, codes, _offset(code)) if _offset(code) else codes


def _zero_point(zero: Term | None, code: int) -> Tensor:
    if zero is not None:
        if types.code_of(zero.dtype) != code:
            raise ShapeError(f"its zero point is {zero.dtype}, and not {types.element_name(code)}")
        return _unsigned(zero)[0]
    if code in SUB_BYTE:
        return ops.scalar(_offset(code), ir.u8)
    return ops.scalar(0, element_type(code))


def per_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One number, or one for each place along an axis, in a shape that broadcasts to `x`."""
    if all(size == 1 for size in parameter.shape):
        return ops.reshape(parameter, ())
    axis = x.axis(axis)
    if parameter.shape != x.shape[axis : axis + 1]:
        raise ShapeError(
            f"a scale or zero point of shape {parameter.shape} does not fit axis {axis}"
        )
    return ops.reshape(parameter, (*parameter.shape, *[1] * (x.ndim - axis - 1)))


def _scaled(
    convert: Callable[..., Tensor], x: Tensor, zero: Tensor, scale: Tensor, axis: int, block: int
) -> Tensor:
    """`convert(x, zero, scale)`, with parameters for all, along an axis, or for each block."""
    if scale.type.kind != "float" and scale.type != ir.i32:
        raise ShapeError(f"its scale is {scale.type.dtype}")
    if not block or scale.ndim != x.ndim or not x.ndim:
        return convert(x, per_axis(zero, x, axis), per_axis(scale, x, axis))
    axis = x.axis(axis)
    length, blocks = x.shape[axis], scale.shape[axis]
    if block < 0 or scale.shape != replaced(x.shape, axis, sizes.ceildiv(length, block)):
        raise ShapeError(f"scales of shape {scale.shape} do not fit blocks of {block}")
    block = length if blocks == 1 else block
    parts = ops.pad(x, axis, 0, blocks * block - length).split_axis(axis, blocks, block)
    zero, scale = (each.expand(scale.shape).unsqueeze(axis + 1) for each in (zero, scale))
    whole = ops.reshape(convert(parts, zero, scale), replaced(x.shape, axis, blocks * block))
    return whole.slice(axis, 0, length)


@lowers("DequantizeLinear com.microsoft.DequantizeLinear")
def _dequantize_linear(
    x: Term,
    scale: Tensor,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    (q, bits), zeros = _unsigned(x), _zero_point(zero, types.code_of(x.dtype))
    result = _scaled(
        partial(quantization.dequantize, bits=bits),
        q,
        zeros,
        scale,
        axis,
        block_size,
    )
    return _rounded_to(result, element_type(output_dtype) if output_dtype else scale.type)


def _rounded_to(x: Tensor, type_: ir.Type) -> Tensor:
    """A cast of the whole node, which a matmul can see through even if `x` is a view of it."""
    return Tensor(ops.cast(x.node.whole, type_).node, x.shape, x.strides, x.offset)


@lowers("QuantizeLinear com.microsoft.QuantizeLinear")
def _quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor | SubByte:
    code = output_dtype or (types.code_of(zero.dtype) if zero else types.UINT8)
    zeros, bits = _zero_point(zero, code), SUB_BYTE.get(code)
    if not zeros.type.is_integer or zeros.type.bits > 16:
        raise Unsupported(f"there is no kernel that quantises to {types.element_name(code)}")
    scale = ops.cast(scale, element_type(precision)) if precision else scale
    scale = scale if scale.type.kind == "float" else ops.cast(scale, ir.f32)
    q = _scaled(partial(quantization.quantize, bits=bits), x, zeros, scale, axis, block_size)
    return SubByte(_with_offset(q, code), code) if bits else q


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    zero, scale = quantization.range_parameters(x)
    return [quantization.quantize(x, zero, scale), scale, zero]


@lowers("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    data: Term,
    indices: Tensor,
    scales: Tensor,
    zero: Term | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are asked for are dequantised. An index out of range gives zeros."""
    if data.sub_byte:
        (q, _), bits = _unsigned(data), SUB_BYTE[data.sub_byte.element_type]
        zeros = _zero_point(zero, data.sub_byte.element_type)
    else:
        q = unpacked(data.tensor, bits)
        zeros = ops.scalar(1 << bits - 1, ir.u8)
        if zero:
            zeros = unpacked(zero.tensor, bits).slice(q.ndim - 1, 0, scales.shape[-1])
    table = _scaled(
        partial(quantization.dequantize, bits=bits), q, zeros, scales, quantize_axis, block_size
    )
    axis = q.axis(gather_axis)
    if not q.shape[axis]:
        raise ShapeError("an axis that is indexed is empty")
    places, size = ops.cast(indices, ir.i64), ops.scalar(q.shape[axis], ir.i64)
    is_inside = ops.map(lambda i, n: (i >= -n) & (i < n), places, size)
    places = ops.map(
        lambda ok, i, n: ok.select((i < 0).select(i + n, i), 0), is_inside, places, size
    )
    is_inside = ops.reshape(is_inside, (*indices.shape, *[1] * (q.ndim - axis - 1)))
    rows = ops.map(
        lambda ok, x: ok.select(x, 0), is_inside, indexing.gather_along(table, axis, places)
    )
    return ops.cast(rows, scales.type)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    if packed.type != ir.u8 or bits not in (2, 4, 8) or not packed.ndim:
        raise ShapeError(f"numbers of {bits} bits cannot be packed in {packed.type.dtype}")
    return quantization.unpack(packed, bits)


def one_number(x: Tensor) -> Tensor:
    if any(size != 1 for size in x.shape):
        raise ShapeError(f"a scale or zero point of shape {x.shape} is not one number")
    return ops.reshape(x, ())


def zero_of(x: Tensor, zero: Tensor | None) -> Tensor:
    """The zero point of 8-bit integers."""
    if x.type not in (ir.i8, ir.u8) or (zero and zero.type != x.type):
        raise ShapeError("a quantised operand and its zero point must both be int8, or both uint8")
    return zero or ops.scalar(0, x.type)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantization.dequantize(x, one_number(zero_of(x, zero)), one_number(scale))


def requantized(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """In the type of the zero point, or without one in that of `like`."""
    zero = zero_of(zero or like, zero)
    return quantization.quantize(x, one_number(zero), ops.widened(one_number(scale)))


def _enter_binary(name: str) -> None:
    @lowers(f"com.microsoft.QLinear{name}")
    def rule(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        scale: Tensor | None = None,
        zero: Tensor | None = None,
    ) -> Tensor:
        if not (b and b_scale and scale):
            raise ShapeError("an operand is missing")
        result = RULES[name].function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return requantized(result, scale, zero, a)


def _around(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """Enter a function of one float tensor, as an operator on quantised ones."""

    def enter(function: Callable[..., Tensor]) -> None:
        def rule(
            x: Tensor,
            x_scale: Tensor,
            x_zero: Tensor | None = None,
            scale: Tensor | None = None,
            zero: Tensor | None = None,
            **given: Any,
        ) -> Tensor:
            if not scale:
                raise ShapeError("its operand 3 is missing")
            return requantized(function(_real(x, x_scale, x_zero), **given), scale, zero, x)

        rule.__signature__ = with_keywords_of(rule, function)  # type: ignore[attr-defined]
        lowers(f"com.microsoft.QLinear{name}")(rule)

    return enter


_enter_binary("Add")
_enter_binary("Mul")


@_around("Sigmoid")
def _sigmoid(x: Tensor) -> Tensor:
    return RULES["Sigmoid"].function(x)  # type: ignore[no-any-return]


@_around("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return RULES["LeakyRelu"].function(x, alpha=alpha)  # type: ignore[no-any-return]


@_around("Softmax")
def _softmax(x: Tensor, *, opset_: int, axis: int = -1) -> Tensor:
    axes = range(x.axis(axis), x.ndim) if opset_ < 13 else [x.axis(axis)]
    return statistics.softmax(x, axes)


@_around("ReduceMean")
def _reduce_mean(x: Tensor, *, axes: Ints, keepdims: int) -> Tensor:
    reduced = axes_of(x, axes or range(x.ndim))
    return statistics.mean(x, reduced).squeeze(*([] if keepdims else reduced))


def with_channels_first(compute: Callable[[Tensor], Tensor], x: Tensor, are_last: int) -> Tensor:
    return compute(x.move_axis(x.ndim - 1, 1)).move_axis(1, -1) if are_last else compute(x)


@_around("GlobalAveragePool")
def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return with_channels_first(RULES["GlobalAveragePool"].function, x, channels_last)


@_around("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    placement = {"strides": strides, "pads": pads, "auto_pad": auto_pad, "ceil_mode": ceil_mode}
    return with_channels_first(
        lambda x: windows.average_pool(
            x, kernel_shape=kernel_shape, count_include_pad=count_include_pad, **placement
        ),
        x,
        channels_last,
    )


@lowers("com.microsoft.QLinearConcat")
def _concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3 or not all(triples):
        raise ShapeError("each part must come with its scale and its zero point")
    parts = (_real(*triples[n : n + 3]) for n in range(0, len(triples), 3))
    return movement.concat(*(requantized(x, scale, zero, zero) for x in parts), axis=axis)


@lowers("com.microsoft.QLinearWhere")
def _where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    choices = _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)
    return requantized(RULES["Where"].function(condition, *choices), scale, zero, x)
