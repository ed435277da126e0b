"""Rewriting a product whose quantised weights are no `Factor`, so that they need not be widened.

Microkernels take a scale for each block along K, in blocks of one length. That leaves out a scale
for each single step, and a last block that is partial.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gpu_vectorize._ir import Type, Value, bf16, f32, i8
from gpu_vectorize._targets.cpu.lowering.factors import Context, as_factor, only_integer
from gpu_vectorize._targets.cpu.lowering.sources import Source, source_of
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Dequantize
from gpu_vectorize._tensor.ir.sizes import same
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library.layers.quantization import dequantize


def regular_matmul(left: Tensor, right: Tensor, context: Context) -> tuple[Tensor, Tensor] | None:
    """Other operands with the same product, if the weights `right` need that."""
    source = source_of(right)
    node = source.view.node
    if not (isinstance(node, Dequantize) and node.type == f32 and context.is_frozen(node)):
        return None
    if node.bits > 8 or as_factor(right, -2, context.processor):
        return None
    if operands := source.operands():
        return _with_scales_moved(left, [x.joined(right.shape) for x in operands], node.bits)
    return _in_whole_blocks(left, right, source, context)


def regular_convolution(
    x: Tensor, weight: Tensor, groups: int, context: Context
) -> tuple[Tensor, Tensor] | None:
    """The same for an image and its filters. The channels are K, and filters and taps are N."""
    filters, depth, *taps = weight.shape
    pixels = x.move_axis(1, -1).split_axis(x.ndim - 1, groups, depth).unsqueeze(-2)
    by_channel = weight.split_axis(0, groups, filters // groups).transpose(1, 2)
    matrix = ops.reshape(by_channel, (groups, depth, filters // groups * math.prod(taps)))
    if not (regular := regular_matmul(pixels, matrix, context)):
        return None
    pixels, matrix = regular
    depth = matrix.shape[1]
    by_filter = ops.reshape(matrix, replaced(by_channel.shape, 1, depth)).transpose(1, 2)
    x = ops.reshape(pixels, (*pixels.shape[:-3], groups * depth)).move_axis(x.ndim - 1, 1)
    return x, ops.reshape(by_filter, (filters, depth, *taps))


def _with_scales_moved(
    left: Tensor, views: list[Tensor], bits: int
) -> tuple[Tensor, Tensor] | None:
    """A scale for each step along K multiplies `left`. bfloat16 holds any difference of bytes."""
    q, zero, scale = views
    if not (same(scale.strides[-1], 0) and zero.type.is_integer):
        return None
    scales = ops.cast(ops.distinct(scale).transpose(-1, -2), f32)
    if (number := only_integer(zero)) is None:
        weights = ops.cast(ops.map(_centred, q, zero, i8 if bits < 8 else bf16), f32)
    else:
        weights = dequantize(q, ops.scalar(number, zero.type), ops.scalar(1, f32), bits)
    return ops.multiply(left, scales), weights


def _centred(q: Value, zero: Value, type_: Type) -> Value:
    return (q.cast(f32) - zero.cast(f32)).cast(type_)


def _in_whole_blocks(
    left: Tensor, right: Tensor, source: Source, context: Context
) -> tuple[Tensor, Tensor] | None:
    """The rest of a partial last block is there in the node, and is multiplied by zeros."""
    view, (axis, *others) = source.view, source.parts_of(right.ndim - 2)
    layout = zip(view.node.shape, view.node.strides, strict=True)
    block = next((n for n, stride in layout if n != 1 and same(stride, view.strides[axis])), 1)
    if others or not (extra := -view.shape[axis] % block):
        return None
    depth = view.shape[axis] + extra
    longer = replace(view, shape=replaced(view.shape, axis, depth))
    whole = ops.reshape(longer, replaced(right.shape, right.ndim - 2, depth))
    if not as_factor(whole, -2, context.processor):
        return None
    return ops.pad(left, left.ndim - 1, 0, extra), whole
