"""Quantised tensors, whose elements stand for `(q - zero) * scale`.

A matmul or a convolution of such tensors is written on what they stand for. A target sees the
`Dequantize` behind an operand, and multiplies the integers themselves where it can.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Kernel, Type, Value, f32, i8, i32, u8
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import operand_views
from gpu_vectorize._tensor.ir.nodes import Dequantize, Map, Quantize, Scalar
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics

# Adding this to a float32 under 2 ** 22 rounds it to even, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23


def dequantize(q: Tensor, zero: Tensor, scale: Tensor, bits: int | None = None) -> Tensor:
    """As float32. With `bits`, the elements of `q` are unsigned and have only so many."""
    return _marked(ops.map(_dequantized, q, zero, scale), bits or q.type.bits)


def centre(q: Tensor, zero: Tensor) -> Tensor:
    """`q - zero` as int32, for a matmul or a convolution of 8-bit integers that is exact."""
    return _marked(ops.map(_centred, q, zero), 8)


def _marked(x: Tensor, bits: int) -> Tensor:
    """If anything goes through memory, it should be the integers, unless they are packed there."""
    return Dequantize(*_fields(x), stored=(0,) if bits >= 8 else (), bits=bits).whole


def _fields(x: Tensor) -> tuple[Type, Shape, Shape, tuple[Tensor, ...], Kernel]:
    assert isinstance(x.node, Map)
    return x.type, x.shape, x.strides, x.node.operands, x.node.kernel


def _dequantized(q: Value, zero: Value, scale: Value) -> Value:
    return (q.cast(f32) - zero.cast(f32)) * scale.cast(f32)


def _centred(q: Value, zero: Value) -> Value:
    return q.cast(i32) - zero.cast(i32)


def quantize(x: Tensor, zero: Tensor, scale: Tensor, bits: int | None = None) -> Tensor:
    """`x / scale` rounded to even, plus `zero`, and saturated to the type of that or to `bits`.

    The division is rounded to the type of the scale. A NaN gives the lowest value.
    """
    found = _per_tensor(x)
    is_undone = found and found[1:] == (_number(zero), _number(scale)) and scale.type == f32
    if found and is_undone and found[0].type == zero.type and not bits:
        return found[0]
    limits = np.iinfo(zero.type.dtype)
    low, high = (0, (1 << bits) - 1) if bits else (int(limits.min), int(limits.max))
    plain = ops.map(_quantized, x, zero, scale, low, high)
    return Quantize(*_fields(plain), limits=(low, high)).whole


def _quantized(x: Value, zero: Value, scale: Value, low: int, high: int) -> Value:
    steps = (x.cast(f32) / scale.cast(f32)).cast(scale.type).cast(f32)
    return saturated(steps, zero, low, high)


def saturated(steps: Value, zero: Value, low: int, high: int) -> Value:
    """`rint(steps) + zero`, within the bounds. They apply first, so that no float is too large."""
    least, most = (bound - zero.cast(f32) for bound in (low, high))
    steps = (steps > least).select(steps, least)
    steps = (steps < most).select(steps, most)
    return ((steps + _ROUNDER).bitcast(i32) + zero.cast(i32)).cast(zero.type)


def _number(x: Tensor) -> float | None:
    return float(x.node.value) if isinstance(x.node, Scalar) else None


def _per_tensor(x: Tensor) -> tuple[Tensor, float, float] | None:
    """The integers, the zero and the scale behind `x`, if the scale is one ordinary number."""
    is_quantized = isinstance(x.node, Dequantize) and x.type == f32 and x.node.bits in (8, 16)
    if is_quantized and isinstance(views := operand_views(x), list):
        q, zero, scale = views[0], *map(_number, views[1:])
        if zero is not None and scale is not None and 1e-30 < scale < 1e30:
            return q, zero, scale
    return None


def on_integers(select: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """`select(x, 0)`, for a function that only picks among elements and the zero that it is given.

    It may pick by their order, as max pooling does.
    """
    if not (found := _per_tensor(x)):
        return select(x, 0)
    q, zero, scale = found
    return dequantize(select(q, int(zero)), ops.scalar(int(zero), q.type), ops.scalar(scale, f32))


def range_parameters(x: Tensor) -> tuple[Tensor, Tensor]:
    """The zero and the scale with which uint8 spans all of `x`, and 0 too. NaNs take no part."""
    flat = ops.reshape(x, (x.size,))
    low, high = (
        statistics.reduce(opcode, ops.map(_on_side, flat, opcode), [0]).squeeze(0)
        for opcode in ("minimum", "maximum")
    )
    scale = ops.map(lambda low, high: high.eq(low).select(1, (high - low) / 255), low, high)
    return ops.map(_zero_point, low, scale), scale


def _on_side(x: Value, opcode: str) -> Value:
    return (x < 0 if opcode == "minimum" else x > 0).select(x, 0)


def _zero_point(low: Value, scale: Value) -> Value:
    return saturated(-low / scale, low.builder.const(0, u8), 0, 255)


def rounded_in_blocks(x: Tensor, block: Size) -> Tensor:
    """`x` at the precision of int8, with a scale for each block along its last axis.

    A block that holds an infinity or a NaN becomes all NaNs.
    """
    blocks = ops.widened(x).split_axis(x.ndim - 1, x.shape[-1] // block, block)
    peak = statistics.reduce("maximum", ops.map(abs, blocks), [x.ndim])
    scale = ops.map(lambda peak: (peak < math.inf).select(peak / 127, math.nan), peak)
    q = ops.map(_scaled_to_int8, blocks, ops.map(_inverse, scale), strides=row_major(blocks.shape))
    return ops.reshape(dequantize(q, ops.scalar(0, i8), scale), x.shape)


def _inverse(scale: Value) -> Value:
    return (scale > 1e-37).select(1 / scale, 0)


def _scaled_to_int8(x: Value, inverse: Value) -> Value:
    return op("fma", x, inverse, _ROUNDER).bitcast(i32).cast(i8)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The numbers of `bits` in some bytes, from the lowest bits. The last axis grows."""
    count = 8 // bits
    if count == 1:
        return packed
    shape = (*packed.shape, count)
    shifts = Tensor(ops.iota(8, i32).node, (count,), (bits,))
    parts = ops.map(_field, packed.unsqueeze(-1), shifts, bits, strides=row_major(shape))
    return ops.reshape(parts, (*shape[:-2], shape[-2] * count))


def _field(byte: Value, shift: Value, bits: int) -> Value:
    return (byte.cast(i32) >> shift & (1 << bits) - 1).cast(u8)
