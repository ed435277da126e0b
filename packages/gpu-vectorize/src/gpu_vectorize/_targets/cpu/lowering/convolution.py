"""Lowering a convolution. With the channels last, most are one matmul."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f32
from gpu_vectorize._targets.cpu.lowering import winograd
from gpu_vectorize._targets.cpu.lowering.matmul import (
    FEW_ROWS,
    Context,
    gemm,
    lower_matmul,
    packed,
)
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.strides import channels_last, dense_strides, merged_axes
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import pooling

_MOST_UNROLLED_TAPS = 49


def lower_convolution(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, context: Context
) -> Tensor:
    batch, channels, rank = x.shape[0], x.shape[1], len(windows)
    filters, taps = weight.shape[0], weight.shape[2:]
    if winograd.is_worthwhile(x, weight, windows, context):
        patches = _channels_last_windows(x, winograd.tile_windows(windows))
        result = winograd.convolve(patches, weight, context)
        return result.slice(1, 0, windows[0].count).slice(2, 0, windows[1].count).move_axis(3, 1)

    spread, pixels = _channels_last_windows(x, windows), (batch, *(each.count for each in windows))
    if channels == groups > 1 and filters <= FEW_ROWS * groups:
        by_channel = weight.split_axis(0, groups, filters // groups)
        parts = [
            _depthwise(spread, by_channel.select(1, n), rank).move_axis(1, -1).unsqueeze(-1)
            for n in range(filters // groups)
        ]
        return ops.reshape(ops.concat(parts, rank + 2), (*pixels, filters)).move_axis(rank + 1, 1)

    # The axes (groups, pixels..., taps..., channels) against (groups, taps x channels, filters).
    grouped = spread.split_axis(1, groups, channels // groups).move_axis(2, -1).transpose(0, 1)
    matrix = weight.split_axis(0, groups, filters // groups).move_axis(2, -1)
    depth, count = math.prod(taps) * channels // groups, math.prod(pixels)
    matrix = ops.reshape(matrix, (groups, filters // groups, depth)).transpose(1, 2)
    if _is_matrix(grouped, rank):
        result = lower_matmul(ops.reshape(grouped, (groups, count, depth)), matrix, context)
    else:
        panels = packed(matrix, context.processor)
        result = gemm((groups, count, filters // groups), grouped, rank + 1, panels, False)
    return ops.reshape(result.transpose(0, 1), (*pixels, filters)).move_axis(rank + 1, 1)


def _is_matrix(grouped: Tensor, rank: int) -> bool:
    """Whether one stride reaches all the pixels, and another all the taps and channels."""
    sides = slice(1, rank + 2), slice(rank + 2, None)
    return all(len(merged_axes(grouped.shape[x], [grouped.strides[x]])) <= 1 for x in sides)


def _channels_last_windows(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The windows of `x`, over padded memory in which each pixel's channels are together."""
    padded = ops.in_memory(pooling.padded(x, windows, 0))
    if padded.strides[1] != 1 and x.shape[1] > 1:
        padded = ops.copy(padded, channels_last(padded.shape))
    return pooling.sliding_windows(padded, windows)


def _depthwise(spread: Tensor, weight: Tensor, rank: int) -> Tensor:
    """Each channel has a filter of its own, so the lanes are channels and there is no matmul."""
    taps = ops.copy(weight, dense_strides(weight.shape, (*range(1, weight.ndim), 0)))
    filters = ops.reshape(taps, (weight.shape[0], *[1] * rank, *weight.shape[2:]))
    pairs = list(zip(pooling.taps(spread, rank), pooling.taps(filters, rank), strict=True))
    total = ops.full((), -0.0, f32)
    for start in range(0, len(pairs), _MOST_UNROLLED_TAPS):
        factors = itertools.chain(*pairs[start : start + _MOST_UNROLLED_TAPS])
        total = ops.map(_accumulated, *factors, total, stored=(0, 1, -1) if start else (0, 1))
    return total


def _accumulated(*operands: Value) -> Value:
    """The last operand, plus the product of each pair of the others."""
    *factors, total = operands
    for x, weight in zip(factors[::2], factors[1::2], strict=True):
        total = op("fma", x, weight, total)
    return total
