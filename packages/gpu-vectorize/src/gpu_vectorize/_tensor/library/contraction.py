"""Matrix products in float32, for the CPU.

A microkernel reads one operand where it lies, and the other from panels. So each function here
decides which operand to pack. A product with only a few rows is bound by memory and gains nothing
from either: it is an ordinary reduction.
"""

from __future__ import annotations

import math

from gpu_vectorize._ir import (
    FAST,
    Value,
    f32,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Contract, Input, Iota, Map, Node, Pack
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import statistics

FEW_ROWS = 3
# Transposing an element of a result in the cache, against copying one in memory.
_TURNING_COST = 0.25


def is_constant(node: Node) -> bool:
    """Whether a node is a frozen input, or a rearrangement or conversion of just one."""
    if isinstance(node, Input):
        return node.is_frozen
    sources = {x.node for x in node.operands if not isinstance(x.node, Iota)}
    return isinstance(node, Map) and len(sources) == 1 and is_constant(*sources)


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
    return contract(shape, left, 1, panels.expand((*batch, *panels.shape[-3:])), transposed)


def _copied(broadcast: Tensor, lanes: Tensor) -> float:
    """The elements that each call must copy first."""
    packing = 0 if is_constant(lanes.node) else lanes.size
    return packing + (broadcast.size if broadcast.strides[-1] != 1 else 0)


def contract(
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


def product_term(a: Value, b: Value) -> Value:
    """A product that the sum which takes it need not round."""
    return a.builder.emit("mul", [a.cast(f32), b.cast(f32)], [f32], FAST)[0]


def _by_reduction(left: Tensor, right: Tensor) -> Tensor:
    """A sum for each row. They share their loads of `right`, so they become one launch."""
    rows = []
    for row in range(left.shape[-2]):
        column = ops.in_memory(left).slice(left.ndim - 2, row, row + 1).transpose(-1, -2)
        terms = ops.map(product_term, right, stored(column))
        rows.append(statistics.reduce("add", terms, [terms.ndim - 2]))
    return ops.concat(rows, rows[0].ndim - 2)


def stored(x: Tensor) -> Tensor:
    """Mark a tensor that is read many times over, so that it is never computed in place."""
    x.node.is_reused = True
    return x
