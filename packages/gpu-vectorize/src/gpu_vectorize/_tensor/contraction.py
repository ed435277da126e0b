"""Matrix products and convolutions in float32, for the CPU.

A microkernel reads one operand where it lies, and the other from panels. So each function here
decides which operand to pack. A product with only a few rows is bound by memory and gains nothing
from either: it is an ordinary reduction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import (
    FAST,
    Value,
    f32,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.layout import Ints
from gpu_vectorize._tensor import ops, pooling, statistics
from gpu_vectorize._tensor.nodes import Contract, Input, Map, Node, Pack
from gpu_vectorize._tensor.strides import ShapeError, broadcast_shapes, dense_strides, row_major
from gpu_vectorize._tensor.tensor import Tensor

FEW_ROWS = 3
_MOST_UNROLLED_TAPS = 49
# Transposing an element of a result in the cache, against copying one in memory.
_TURNING_COST = 0.25


def is_constant(node: Node) -> bool:
    """Whether a node is a frozen input, or a conversion of one."""
    if isinstance(node, Input):
        return node.is_frozen
    return isinstance(node, Map) and len(node.operands) == 1 and is_constant(node.operands[0].node)


def matmul(left: Tensor, right: Tensor, processor: Processor) -> Tensor:
    """The product over the last two axes, as float32. The others broadcast."""
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"matrices of the shapes {left.shape} and {right.shape} do not multiply")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if batch and math.prod(right.shape[:-2]) == 1:  # one matrix for all: the batch is more rows
        rows = ops.reshape(left, (left.size // left.shape[-1], left.shape[-1]))
        return ops.reshape(matmul(rows, right.squeeze(*range(right.ndim - 2)), processor), shape)
    if shape[-2] <= FEW_ROWS:
        return _by_reduction(left, right)
    if shape[-1] <= FEW_ROWS:
        return _by_reduction(right.transpose(-1, -2), left.transpose(-1, -2)).transpose(-1, -2)

    turning = _TURNING_COST * math.prod(shape)
    transposed = _copied(right.transpose(-1, -2), left) + turning < _copied(left, right)
    left, right = ops.cast(left, f32), ops.cast(right, f32)
    if transposed:
        left, right = right.transpose(-1, -2), left.transpose(-1, -2)
    panels = packed(right, processor)
    left = along_depth(left).expand((*batch, *left.shape[-2:]))
    return _contract(shape, left, 1, panels.expand((*batch, *panels.shape[-3:])), transposed)


def _copied(broadcast: Tensor, lanes: Tensor) -> float:
    """The elements that each call must copy first."""
    packing = 0 if is_constant(lanes.node) else lanes.size
    return packing + (broadcast.size if broadcast.strides[-1] != 1 else 0)


def _contract(
    shape: Ints, rows: Tensor, depth_axes: int, panels: Tensor, transposed: bool
) -> Tensor:
    return Contract(f32, shape, row_major(shape), (rows, panels), depth_axes, transposed).whole


def along_depth(x: Tensor) -> Tensor:
    """The same elements in memory, with the last axis contiguous."""
    x = ops.in_memory(x)
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else ops.copy(x, row_major(x.shape))


def packed(x: Tensor, processor: Processor) -> Tensor:
    """A matrix of (depth, lanes) as (panels, depth, width). Products that share it share this."""
    whole = x.shape[:-2]
    for axis in range(x.ndim - 2):
        x = x if x.strides[axis] else x.slice(axis, 0, 1)
    x, (depth, lanes) = ops.in_memory(x), x.shape[-2:]
    if (panels := x.node.packings.get(key := (x.shape, x.strides, x.offset))) is None:
        # A narrow panel wastes fewer lanes, but loads more for each multiplication.
        tiles = processor.register_tiles
        width = min(tiles, key=lambda width: -(-lanes // width) * (width + min(tiles) / 3))
        shape = (*x.shape[:-2], -(-lanes // width), depth, width)
        panels = x.node.packings[key] = Pack(f32, shape, row_major(shape), (x,)).whole
    return panels.expand((*whole, *panels.shape[-3:]))


def _term(a: Value, b: Value) -> Value:
    return a.builder.emit("mul", [a.cast(f32), b.cast(f32)], [f32], FAST)[0]


def _by_reduction(left: Tensor, right: Tensor) -> Tensor:
    """A sum for each row. They share their loads of `right`, so they become one launch."""
    rows = []
    for row in range(left.shape[-2]):
        column = ops.in_memory(left).slice(left.ndim - 2, row, row + 1).transpose(-1, -2)
        terms = ops.map(_term, right, _stored(column))
        rows.append(statistics.fold("add", terms, [terms.ndim - 2]))
    return ops.concat(rows, rows[0].ndim - 2)


def _stored(x: Tensor) -> Tensor:
    """Mark a tensor that is read many times over, so that it is never computed in place."""
    x.node.is_reused = True
    return x


def convolve(
    x: Tensor, weight: Tensor, windows: Sequence[pooling.Window], groups: int, processor: Processor
) -> Tensor:
    """The cross-correlation of (batch, channels, *space), as float32 with the channels last."""
    batch, channels, rank = x.shape[0], x.shape[1], len(windows)
    filters, taps = weight.shape[0], weight.shape[2:]
    if channels != groups * weight.shape[1] or filters % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    spread = _channels_last_windows(ops.cast(x, f32), windows)
    pixels = (batch, *(each.count for each in windows))
    if channels == groups == filters:
        return _depthwise(spread, weight, rank)

    # The axes (groups, pixels..., taps..., channels) against (groups, taps x channels, filters).
    grouped = spread.split_axis(1, groups, channels // groups).move_axis(2, -1).transpose(0, 1)
    matrix = weight.split_axis(0, groups, filters // groups).move_axis(2, -1)
    depth, count = math.prod(taps) * channels // groups, math.prod(pixels)
    matrix = ops.reshape(matrix, (groups, filters // groups, depth)).transpose(1, 2)
    if grouped.view((groups, count, depth)) or min(count, filters // groups) <= FEW_ROWS:
        result = matmul(ops.reshape(grouped, (groups, count, depth)), matrix, processor)
    else:
        panels = packed(ops.cast(matrix, f32), processor)
        result = _contract((groups, count, filters // groups), grouped, rank + 1, panels, False)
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
    return pooling.slid(_stored(padded), windows)


def _depthwise(spread: Tensor, weight: Tensor, rank: int) -> Tensor:
    """Each channel has a filter of its own, so the lanes are channels and there is no product."""
    taps = ops.copy(
        ops.cast(weight, f32), dense_strides(weight.shape, (1, *range(2, weight.ndim), 0))
    )
    filters = _stored(taps).view((weight.shape[0], *[1] * rank, *weight.shape[2:]))
    assert filters is not None
    if math.prod(weight.shape[2:]) > _MOST_UNROLLED_TAPS:
        axes = range(2 + rank, spread.ndim)
        return statistics.fold("add", ops.map(_term, spread, filters), axes).squeeze(*axes)
    return ops.map(_dot, *pooling.taps(spread, rank), *pooling.taps(filters, rank))


def _dot(*operands: Value) -> Value:
    (first, *xs), (weight, *weights) = (
        operands[: len(operands) // 2],
        operands[len(operands) // 2 :],
    )
    pairs = zip(xs, weights, strict=True)
    return functools.reduce(lambda total, pair: op("fma", *pair, total), pairs, first * weight)
