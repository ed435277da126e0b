"""Lowering a convolution. With the channels last, most are one matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpu_vectorize._ir import f32, i8, i32
from gpu_vectorize._targets.cpu.gemm.formats import FEW_ROWS
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import first_operand_type
from gpu_vectorize._targets.cpu.lowering import formats, small_groups, winograd
from gpu_vectorize._targets.cpu.lowering.blocked import blocked_product
from gpu_vectorize._targets.cpu.lowering.factors import (
    Context,
    Factor,
    as_factor,
    is_weight,
    lengthened,
    padded_blocks,
    speculated,
)
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul, product_term
from gpu_vectorize._targets.cpu.lowering.nodes import Depthwise, gemm, in_runs
from gpu_vectorize._targets.cpu.lowering.panels import packed
from gpu_vectorize._targets.cpu.lowering.regularizing import regular_convolution
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.sizes import Shape, is_static, same
from gpu_vectorize._tensor.ir.strides import merged_axes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.layers import pooling
from gpu_vectorize._tensor.library.layers.convolution import with_channels_last

_JOINED_GRADIENT_WIDTH = 32  # a narrower product spends most of its time packing
_MOST_EXACT_TAPS = 2**24 // 255**2  # float32 holds a sum of so many 8-bit products exactly


def lower_convolution(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, context: Context
) -> Tensor:
    x, weight = regular_convolution(x, weight, groups, context) or (x, weight)
    filters, taps = weight.shape[0], weight.shape[2:]
    narrow, integers = _factors(x, weight, context)
    joined = small_groups.how_many(groups, x.shape[1], filters, context.processor.float_lanes)
    is_light = x.shape[1] == groups > 1 and filters <= FEW_ROWS * groups and len(windows) <= 2
    if is_light and is_static(*taps) and not (integers and math.prod(taps) > _MOST_EXACT_TAPS):
        result = _depthwise(x, weight, windows, integers, narrow, context)
    elif joined > 1 and context.speculate and not narrow:
        weight = small_groups.block_diagonal(weight, groups, joined)
        # An infinite input, times the zeros, would give NaNs to the groups beside its own.
        return speculated(lower_convolution(x, weight, windows, groups // joined, context))
    elif side := _winograd_side(x, weight, windows, narrow, context):
        result = winograd.convolve(x, weight, windows, side, context)
    else:
        shape = groups, x.shape[0] * math.prod(each.count for each in windows), filters // groups
        if narrow and integers:
            result = _exact_product(shape, integers, narrow, windows, context)
        elif narrow:
            result = _narrow_product(shape, x, narrow, windows, context)
        else:
            result = _float_product(shape, x, weight, windows, context)
        result = result.transpose(0, 1)
    pixels = x.shape[0], *(each.count for each in windows)
    return ops.reshape(result, (*pixels, filters)).move_axis(len(pixels), 1)


def _winograd_side(
    x: Tensor, weight: Tensor, windows: Sequence[Window], narrow: Factor | None, context: Context
) -> int | None:
    if narrow or x.shape[1] != weight.shape[1]:
        return None
    is_frozen = context.is_frozen(weight.node)
    return winograd.tile_side(x, weight.shape[0], windows, context, is_frozen=is_frozen)


def lower_filter_gradient(
    x: Tensor, gradient: Tensor, windows: Sequence[Window], groups: int, context: Context
) -> Tensor:
    """For each tap, a sum over the pixels of outer products of their channels."""
    rank, filters, depth = len(windows), gradient.shape[1], x.shape[1] // groups
    if groups == 1 and (side := winograd.gradient_side(x, filters, windows, context)):
        return winograd.filter_gradient(x, gradient, windows, side).permute((2, 3, 0, 1))
    is_light = depth == 1 and filters <= FEW_ROWS * groups
    joined = small_groups.how_many(groups, x.shape[1], filters, _JOINED_GRADIENT_WIDTH)
    if joined > 1 and not is_light:
        wide = lower_filter_gradient(x, gradient, windows, groups // joined, context)
        return small_groups.diagonal_blocks(wide, groups, joined)
    taps = [each.size for each in windows]
    # Both get the axes (groups, taps..., batch, pixels..., channels).
    order = 0, *range(rank + 2, 2 * rank + 2), *range(1, rank + 2), 2 * rank + 2
    patches = _patches(x, windows, groups).permute(order)
    by_group = with_channels_last(gradient).split_axis(1, groups, filters // groups)
    by_group = by_group.move_axis(2, -1).transpose(0, 1)
    for _ in windows:
        by_group = by_group.unsqueeze(1)
    if is_light:
        terms = ops.map(product_term, patches, by_group, stored=(0, 1))
        sums = statistics.reduce("add", terms, range(rank + 1, 2 * rank + 2))
        return ops.reshape(sums.move_axis(-1, 1), (filters, depth, *taps))
    # Where the taps of a line are neighbours in memory, they count as more channels.
    line = patches.move_axis(rank, -2)
    if runs := line.view((*line.shape[:-2], taps[-1] * depth)):
        patches, by_group = runs, by_group.squeeze(1)
    sums = blocked_product(by_group, patches, rank + 1).move_axis(-2, 1)
    by_tap = ops.reshape(sums, (groups, filters // groups, *taps, depth))
    return ops.reshape(by_tap.move_axis(-1, 2), (filters, depth, *taps))


def _factors(x: Tensor, weight: Tensor, context: Context) -> tuple[Factor | None, Factor | None]:
    """The weights, if they are narrow, and the image too if they multiply as integers.

    The image then has one zero and one scale, and the weights one for each filter.
    """
    weights, image = (as_factor(each, 1, context.processor) for each in (weight, x))
    if not weights or not (x.type == i32 or is_weight(weights, context)):
        return None, None
    if not (by_filter := _constant_along(weights, range(1, weight.ndim))):
        return weights, None
    image = image and _constant_along(image, range(x.ndim))
    is_exact = image and formats.are_exact(image, by_filter, math.prod(weight.shape[1:]))
    return by_filter, image if is_exact or x.type == i32 else None


def _constant_along(factor: Factor, axes: range) -> Factor | None:
    """With a zero and a scale of one element along these axes, if that is all that they have."""
    firsts = factor.map(lambda x: ops.distinct(x, axes))._replace(values=factor.values)
    parts = (x for x in (firsts.zero, firsts.scale) if isinstance(x, Tensor))
    return firsts if all(same(x.shape[axis], 1) for x in parts for axis in axes) else None


def _float_product(
    shape: Shape, x: Tensor, weight: Tensor, windows: Sequence[Window], context: Context
) -> Tensor:
    (groups, count, _), rank = shape, len(windows)
    patches, matrix = _patches(x, windows, groups), _filters(weight, groups)
    sides = slice(1, rank + 2), slice(rank + 2, None)
    if all(len(merged_axes(patches.shape[x], [patches.strides[x]])) <= 1 for x in sides):
        rows = ops.reshape(patches, (groups, count, matrix.shape[1]))
        return lower_matmul(rows, matrix, context)
    return gemm(shape, *in_runs(patches, rank + 1), [packed(matrix, context.processor)])


def _exact_product(
    shape: Shape, image: Factor, weights: Factor, windows: Sequence[Window], context: Context
) -> Tensor:
    """Each group's channels are padded to whole words of weights."""
    processor, groups = context.processor, shape[0]
    image, per_word = image.in_type(first_operand_type(processor)), 32 // weights.bits
    batch, channels, *space = image.values.shape
    by_group = image.values.split_axis(1, groups, channels // groups)
    image = Factor(by_group, image.bits, _number(image.zero), _number(image.scale))
    by_group = lengthened(image, 2, per_word).values
    values = ops.reshape(by_group, (batch, groups * by_group.shape[2], *space))
    image = image._replace(values=_patches(values, windows, groups, image.zero_in(values.type)))
    weights = lengthened(weights.in_type(i8), 1, per_word).map(lambda each: _filters(each, groups))
    return formats.exact_product(shape, image, len(windows) + 1, weights, processor)


def _narrow_product(
    shape: Shape, x: Tensor, weights: Factor, windows: Sequence[Window], context: Context
) -> Tensor:
    """Each block of channels is padded to whole words of weights."""
    groups, blocks, per_word = shape[0], weights.blocks(1), 32 // weights.bits
    patches = _patches(padded_blocks(x, 1, groups * blocks, per_word), windows, groups)
    weights = weights._replace(values=padded_blocks(weights.values, 1, blocks, per_word))
    weights = weights.map(lambda each: _filters(each, groups))
    return formats.float_product(shape, patches, len(windows) + 1, weights, context.processor)


def _number(x: Any) -> Any:
    return ops.reshape(x, ()) if isinstance(x, Tensor) else x


def _patches(x: Tensor, windows: Sequence[Window], groups: int, filler: Any = 0) -> Tensor:
    """The axes (groups, batch, pixels..., taps..., channels)."""
    spread = _channels_last_windows(x, windows, filler)
    return spread.split_axis(1, groups, x.shape[1] // groups).move_axis(2, -1).transpose(0, 1)


def _filters(weight: Tensor, groups: int) -> Tensor:
    """The axes (groups, taps x channels, filters)."""
    by_group = weight.split_axis(0, groups, weight.shape[0] // groups).move_axis(2, -1)
    return ops.reshape(by_group, (*by_group.shape[:2], math.prod(weight.shape[1:]))).transpose(1, 2)


def _channels_last_windows(x: Tensor, windows: Sequence[Window], filler: Any = 0) -> Tensor:
    """The windows of `x`, over padded memory in which each pixel's channels are together."""
    return pooling.sliding_windows(with_channels_last(pooling.padded(x, windows, filler)), windows)


def _depthwise(
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    image: Factor | None,
    weights: Factor | None,
    context: Context,
) -> Tensor:
    """As (batch, pixels, filters). Each channel has a filter of its own, or a few."""
    channels, lanes, zero = x.shape[1], context.processor.float_lanes, ops.scalar(0, f32)
    if image and weights:
        x, zero = image.values, _number(image.zero_in(f32))
        weight = ops.map(lambda w, z: w.cast(f32) - z, weights.values, weights.zero_in(f32))
    x = with_channels_last(x).move_axis(1, -1)
    if len(windows) == 1:
        x, windows = x.unsqueeze(1), [Window(1, 1, 1, 0, 1), *windows]
    shape, taps = (x.shape[0], windows[0].count * windows[1].count, channels), weight.shape[2:]
    by_channel = ops.reshape(weight, (channels, weight.shape[0] // channels, math.prod(taps)))
    by_channel = ops.pad(by_channel, 0, 0, -channels % lanes)
    parts = []
    for number in range(by_channel.shape[1]):
        filters = by_channel.select(1, number).split_axis(0, by_channel.shape[0] // lanes, lanes)
        filters = filters.transpose(1, 2)
        others = ops.copy(filters, row_major(filters.shape)), zero
        operands = x, *(each.expand((shape[0], *each.shape)) for each in others)
        parts.append(
            Depthwise(f32, shape, row_major(shape), operands, (windows[0], windows[1])).whole
        )
    result = ops.reshape(
        ops.concat([x.unsqueeze(3) for x in parts], 3), (*shape[:2], weight.shape[0])
    )
    if not (image and weights):
        return result
    image = image._replace(scale=_number(image.scale))
    weights = weights._replace(
        scale=weights.scale and ops.reshape(weights.scale, (weight.shape[0],))
    )
    return formats.rescaled(result, image, weights)
