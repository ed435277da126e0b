"""Lowering a matmul.

A microkernel reads one operand where it lies, and the other from panels, so the lowering decides
which one to pack. Either way each sum takes the same terms in the same order. A matmul of only a
few rows is bound by memory, and would not repay packing in each call: it is an ordinary reduction.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gpu_vectorize._ir import FAST, Value, f32
from gpu_vectorize._targets.cpu.lowering.nodes import Gemm, Pack
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Node
from gpu_vectorize._tensor.ir.sizes import Shape, Size, ceildiv, is_static, typical
from gpu_vectorize._tensor.ir.strides import broadcast_shapes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import statistics

FEW_ROWS = 3
# Transposing an element of a result in the cache, against copying one in memory.
_TRANSPOSING_COST = 0.25


class Context(NamedTuple):
    processor: Processor
    is_frozen: Callable[[Node], bool]
    speculate: bool


def lower_matmul(left: Tensor, right: Tensor, context: Context) -> Tensor:
    """The product over the last two axes. The others broadcast."""
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape, right = (*batch, left.shape[-2], right.shape[-1]), _unbroadcast(right)
    if batch and all(size == 1 for size in right.shape[:-2]):  # the batch is just more rows
        left = left.expand((*batch, *left.shape[-2:]))
        rows = ops.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
        matrix = right.squeeze(*range(right.ndim - 2))
        return ops.reshape(lower_matmul(rows, matrix, context), shape)
    left = _unbroadcast(left)
    if not context.is_frozen(right.node) and shape[-2] <= FEW_ROWS:
        return _by_reduction(left, right).expand(shape)
    if not context.is_frozen(left.node) and shape[-1] <= FEW_ROWS:
        product = _by_reduction(right.transpose(-1, -2), left.transpose(-1, -2))
        return product.transpose(-1, -2).expand(shape)

    transposed = _prefers_to_pack_left(left, right, math.prod(shape), context)
    if transposed:
        left, right = right.transpose(-1, -2), left.transpose(-1, -2)
    panels = packed(right, context.processor)
    left = ops.along_last_axis(left).expand((*batch, *left.shape[-2:]))
    return gemm(shape, left, 1, panels.expand((*batch, *panels.shape[-3:])), transposed)


def _unbroadcast(x: Tensor) -> Tensor:
    """With one matrix along each axis on which they are all the same."""
    for axis in range(x.ndim - 2):
        x = x if x.strides[axis] else x.slice(axis, 0, 1)
    return x


def _prefers_to_pack_left(left: Tensor, right: Tensor, results: Size, context: Context) -> bool:
    def copied(in_place: Tensor, in_panels: Tensor) -> Size:
        """The elements that each call must copy first."""
        gathered = [in_place] if in_place.strides[-1] != 1 else []
        return sum(x.size for x in (in_panels, *gathered) if not context.is_frozen(x.node))

    as_given, other_way = copied(left, right), copied(right.transpose(-1, -2), left)
    if is_static(right.size) and not is_static(left.size):
        # Copying `left` costs a share of the work at any size, and copying `right` may cost it all.
        return not context.is_frozen(right.node) and right.strides[-2] == 1
    return typical(other_way) + _TRANSPOSING_COST * typical(results) < typical(as_given)


def gemm(shape: Shape, matrix: Tensor, depth_axes: int, panels: Tensor, transposed: bool) -> Tensor:
    return Gemm(f32, shape, row_major(shape), (matrix, panels), depth_axes, transposed).whole


def packed(x: Tensor, processor: Processor) -> Tensor:
    """A matrix of (K, N) as (panels, K, width)."""
    whole, (depth, columns) = x.shape[:-2], x.shape[-2:]
    x, widths = ops.in_memory(_unbroadcast(x)), processor.register_tiles
    width = max(widths)
    if is_static(
        columns
    ):  # a narrow panel has less padding, but loads more for each multiplication
        width = min(widths, key=lambda width: ceildiv(columns, width) * (width + min(widths) / 3))
    shape = (*x.shape[:-2], ceildiv(columns, width), depth, width)
    return Pack(f32, shape, row_major(shape), (x,)).whole.expand((*whole, *shape[-3:]))


def product_term(a: Value, b: Value) -> Value:
    """A product that the sum which takes it need not round."""
    return a.builder.emit("mul", [a, b], [f32], FAST)[0]


def _by_reduction(left: Tensor, right: Tensor) -> Tensor:
    """A sum for each row. They share their loads of `right`, so they become one launch."""
    left, rows = ops.in_memory(left), []
    for row in range(left.shape[-2]):
        column = left.slice(left.ndim - 2, row, row + 1).transpose(-1, -2)
        terms = ops.map(product_term, right, column, stored=(1,))
        rows.append(statistics.reduce("add", terms, [terms.ndim - 2]))
    return ops.concat(rows, rows[0].ndim - 2)
