"""Convolutions in float32, for the CPU. With the channels last, most are one matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f32
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import ShapeError, dense_strides
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import pooling, statistics, winograd
from gpu_vectorize._tensor.library.contraction import (
    FEW_ROWS,
    contract,
    matmul,
    packed,
    product_term,
    stored,
)

_MOST_UNROLLED_TAPS = 49


def convolve(
    x: Tensor, weight: Tensor, windows: Sequence[pooling.Window], groups: int, processor: Processor
) -> Tensor:
    """The cross-correlation of (batch, channels, *space), as float32 with the channels last."""
    batch, channels, rank = x.shape[0], x.shape[1], len(windows)
    filters, taps = weight.shape[0], weight.shape[2:]
    if channels != groups * weight.shape[1] or filters % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    if winograd.is_worthwhile(x, weight, windows):
        patches = _channels_last_windows(ops.cast(x, f32), winograd.tile_windows(windows))
        result = winograd.convolve(patches, weight, processor)
        return result.slice(1, 0, windows[0].count).slice(2, 0, windows[1].count).move_axis(3, 1)

    spread = _channels_last_windows(ops.cast(x, f32), windows)
    pixels = (batch, *(each.count for each in windows))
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
    if grouped.view((groups, count, depth)) or count <= FEW_ROWS:
        result = matmul(ops.reshape(grouped, (groups, count, depth)), matrix, processor)
    else:
        panels = packed(ops.cast(matrix, f32), processor)
        result = contract((groups, count, filters // groups), grouped, rank + 1, panels, False)
    return ops.reshape(result.transpose(0, 1), (*pixels, filters)).move_axis(rank + 1, 1)


def convolve_transposed(
    x: Tensor, weight: Tensor, windows: Sequence[pooling.Window], groups: int, processor: Processor
) -> Tensor:
    """The transpose of `convolve`: one product gives each pixel's window, and those are added up.

    Of a `Window`, `before` is cut off the result, and `count` elements are kept.
    """
    (batch, channels, *space), (_, filters, *taps) = x.shape, weight.shape
    if channels != weight.shape[0] or channels % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    rank, depth = len(space), channels // groups
    pixels = ops.reshape(x.move_axis(1, -1), (x.size // channels, groups, depth)).transpose(0, 1)
    matrix = ops.reshape(weight.move_axis(1, -1), (groups, depth, math.prod(taps) * filters))
    spread = ops.reshape(matmul(pixels, matrix, processor), (groups, batch, *space, *taps, filters))
    for axis, each in enumerate(windows, 2):
        spread = pooling.overlap_add(spread.move_axis(2 + rank, axis + 1), axis, each)
    counts = (each.count for each in windows)
    result = ops.reshape(spread.move_axis(0, -2), (batch, *counts, groups * filters))
    return result.move_axis(rank + 1, 1)


def _channels_last_windows(x: Tensor, windows: Sequence[pooling.Window]) -> Tensor:
    """The windows of `x`, over padded memory in which each pixel's channels are together."""
    padded = ops.in_memory(pooling.padded(x, windows, 0))
    if padded.strides[1] != 1 and x.shape[1] > 1:
        padded = ops.copy(padded, dense_strides(padded.shape, (0, *range(2, x.ndim), 1)))
    return pooling.sliding_windows(stored(padded), windows)


def _depthwise(spread: Tensor, weight: Tensor, rank: int) -> Tensor:
    """Each channel has a filter of its own, so the lanes are channels and there is no product."""
    taps = ops.copy(
        ops.cast(weight, f32), dense_strides(weight.shape, (1, *range(2, weight.ndim), 0))
    )
    filters = stored(taps).view((weight.shape[0], *[1] * rank, *weight.shape[2:]))
    assert filters is not None
    if math.prod(weight.shape[2:]) > _MOST_UNROLLED_TAPS:
        axes = range(2 + rank, spread.ndim)
        return statistics.reduce("add", ops.map(product_term, spread, filters), axes).squeeze(*axes)
    return ops.map(_dot, *pooling.taps(spread, rank), *pooling.taps(filters, rank))


def _dot(*operands: Value) -> Value:
    (first, *xs), (weight, *weights) = (
        operands[: len(operands) // 2],
        operands[len(operands) // 2 :],
    )
    pairs = zip(xs, weights, strict=True)
    return functools.reduce(lambda total, pair: op("fma", *pair, total), pairs, first * weight)
