"""Convolutions, in the `product_type`. Their results have the channels last in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpu_vectorize._ir import f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Conv, Window
from gpu_vectorize._tensor.ir.strides import ShapeError, channels_last
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import pooling
from gpu_vectorize._tensor.library.matmul import matmul, product_type


def convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The cross-correlation of (batch, channels, *space) with (filters, channels, *taps)."""
    if x.shape[1] != groups * weight.shape[1] or weight.shape[0] % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {x.shape[1]} channels")
    shape = (x.shape[0], weight.shape[0], *(each.count for each in windows))
    type_ = product_type(x, weight)
    if not (x.size and weight.size):
        return ops.full(shape, 0, type_)
    operands = ops.cast(x, type_), ops.cast(weight, type_)
    return Conv(type_, shape, channels_last(shape), operands, tuple(windows), groups).whole


def convolve_transposed(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """The transpose of `convolve`: one matmul gives each pixel's window, and those are added up.

    Of a `Window`, `before` is cut off the result, and `count` elements are kept.
    """
    (batch, channels, *space), (_, filters, *taps) = x.shape, weight.shape
    if channels != weight.shape[0] or channels % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    counts, rank, depth = [each.count for each in windows], len(space), channels // groups
    if not (x.size and weight.size):
        return ops.full((batch, groups * filters, *counts), 0, f32)
    if all(each.step == 1 for each in windows):
        return _by_mirrored_filters(x, weight, windows, groups)
    pixels = ops.reshape(x.move_axis(1, -1), (x.size // channels, groups, depth)).transpose(0, 1)
    matrix = ops.reshape(weight.move_axis(1, -1), (groups, depth, math.prod(taps) * filters))
    spread = ops.reshape(matmul(pixels, matrix), (groups, batch, *space, *taps, filters))
    for axis, each in enumerate(windows, 2):
        spread = pooling.overlap_add(spread.move_axis(2 + rank, axis + 1), axis, each)
    result = ops.reshape(spread.move_axis(0, -2), (batch, *counts, groups * filters))
    return result.move_axis(rank + 1, 1)


def _by_mirrored_filters(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """With steps of 1 the transpose is itself a convolution, which stores no window."""
    channels, filters, *taps = weight.shape
    mirrored = functools.reduce(Tensor.flip, range(2, weight.ndim), weight)
    by_filter = mirrored.split_axis(0, groups, channels // groups).transpose(1, 2)
    weight = ops.reshape(by_filter, (groups * filters, channels // groups, *taps))
    windows = [
        each._replace(before=(each.size - 1) * each.dilation - each.before) for each in windows
    ]
    return convolve(x, weight, windows, groups)
