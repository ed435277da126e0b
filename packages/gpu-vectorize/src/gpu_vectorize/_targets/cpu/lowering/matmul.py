"""Lowering a matmul.

A microkernel reads one operand where it lies, and the other from panels, so the lowering decides
which one to pack. Either way each sum takes the same terms in the same order. The matmuls of a
backward pass pack both operands, a block at a time. A matmul of only a few rows is bound by memory,
and would not repay packing in each call: it is an ordinary reduction.
Weights that are narrower than float32 are packed as they are, in one of the `formats`.
"""

from __future__ import annotations

import math

from gpu_vectorize._ir import FAST, Value, f32, i8, i32
from gpu_vectorize._targets.cpu.gemm.formats import FEW_ROWS
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import first_operand_type
from gpu_vectorize._targets.cpu.lowering import formats
from gpu_vectorize._targets.cpu.lowering.blocked import blocked_product
from gpu_vectorize._targets.cpu.lowering.factors import (
    Context,
    Factor,
    as_factor,
    is_weight,
    lengthened,
    padded_blocks,
)
from gpu_vectorize._targets.cpu.lowering.nodes import gemm
from gpu_vectorize._targets.cpu.lowering.panels import packed, unbroadcast
from gpu_vectorize._targets.cpu.lowering.regularizing import regular_matmul
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Shape, Size, is_static, judged, same, typical
from gpu_vectorize._tensor.ir.strides import broadcast_shapes
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics

# Transposing an element of a result in the cache, against copying one in memory.
_TRANSPOSING_COST = 0.25
_LEAST_BLOCKED_SIDE = 128


def lower_matmul(left: Tensor, right: Tensor, context: Context) -> Tensor:
    """The product over the last two axes. The others broadcast."""
    if narrow := _with_narrow_weights(left, right, context):
        return narrow
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape, right = (*batch, left.shape[-2], right.shape[-1]), unbroadcast(right)
    if batch and _is_one_matrix(right):
        rows, matrix = _as_rows(left.expand((*batch, *left.shape[-2:]))), _as_matrix(right)
        return ops.reshape(lower_matmul(rows, matrix, context), shape)
    left = unbroadcast(left)
    if not context.is_frozen(right.node) and judged(shape[-2]) <= FEW_ROWS:
        return _by_reduction(left, right).expand(shape)
    if not context.is_frozen(left.node) and judged(shape[-1]) <= FEW_ROWS:
        return _transposed(_by_reduction(_transposed(right), _transposed(left))).expand(shape)

    if _suits_blocks(left, right, context):
        first, second = (x.expand((*batch, *x.shape[-2:])) for x in (_transposed(left), right))
        return blocked_product(first, second, 1)
    transposed = _prefers_to_pack_left(left, right, math.prod(shape), context)
    if transposed:
        left, right = _transposed(right), _transposed(left)
    panels = packed(right, context.processor)
    return gemm(shape, ops.along_last_axis(left), 1, [panels], transposed=transposed)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def _is_one_matrix(x: Tensor) -> bool:
    """Then the batch is just more rows."""
    return all(size == 1 for size in x.shape[:-2])


def _as_matrix(x: Tensor) -> Tensor:
    return x.squeeze(*range(x.ndim - 2))


def _as_rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _with_narrow_weights(left: Tensor, right: Tensor, context: Context) -> Tensor | None:
    """Either operand may be the weights. A matmul of integers always has some."""
    if regular := regular_matmul(left, right, context):
        return lower_matmul(*regular, context)
    if regular := regular_matmul(_transposed(right), _transposed(left), context):
        return _transposed(lower_matmul(*regular, context))
    first = as_factor(left, -1, context.processor)
    second = as_factor(unbroadcast(right), -2, context.processor)
    if first and not context.is_frozen(right.node):
        is_only_weight = is_weight(first, context) and not (second and is_weight(second, context))
        if context.is_frozen(left.node) or (is_only_weight and left.size > typical(right.size)):
            product = _narrow_product(_transposed(right), _transposed(left), context)
            return product and _transposed(product)
    return _narrow_product(left, right, context) if second else None


def _narrow_product(left: Tensor, right: Tensor, context: Context) -> Tensor | None:
    processor, batch = context.processor, broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = left.expand((*batch, *left.shape[-2:])), unbroadcast(right)
    result = shape = (*left.shape[:-1], right.shape[-1])
    rows, weights = as_factor(left, -1, processor), as_factor(right, -2, processor)
    if not weights or not (left.type == i32 or is_weight(weights, context)):
        return None
    if is_flat := _is_one_matrix(right):
        rows, weights = rows and rows.map(_as_rows), weights.map(_as_matrix)
        shape = math.prod(shape[:-1]), shape[-1]

    depth = left.shape[-1]
    if rows and (left.type == i32 or formats.are_exact(rows, weights, depth)):
        return ops.reshape(_exact_product(shape, rows, weights, context), result)
    if rows and formats.are_blocks(rows, weights):
        return ops.reshape(formats.block_product(shape, rows, weights, processor), result)
    per_word, blocks = 32 // weights.bits, weights.blocks(-2)
    if not context.is_frozen(right.node) and shape[-2] <= FEW_ROWS:
        return None
    matrix = _as_rows(left) if is_flat else left
    matrix = ops.along_last_axis(padded_blocks(matrix, matrix.ndim - 1, blocks, per_word))
    values = padded_blocks(weights.values, weights.values.ndim - 2, blocks, per_word)
    product = formats.float_product(shape, matrix, 1, weights._replace(values=values), processor)
    return ops.reshape(product, result)


def _exact_product(shape: Shape, rows: Factor, weights: Factor, context: Context) -> Tensor:
    rows, last = rows.in_type(first_operand_type(context.processor)), len(shape) - 1
    rows, weights = lengthened(rows, last, 4), weights.in_type(i8)
    weights = lengthened(weights, weights.values.ndim - 2, 4)
    rows = rows._replace(values=ops.along_last_axis(rows.values))
    return formats.exact_product(shape, rows, 1, weights, context.processor)


def _suits_blocks(left: Tensor, right: Tensor, context: Context) -> bool:
    """Whether to pack both operands as their tiles need them, which no frozen one repays."""
    if context.is_frozen(left.node) or context.is_frozen(right.node):
        return False
    is_transposed = same(left.strides[-2], 1) and not same(left.strides[-1], 1)
    is_deep = is_static(*right.shape[-2:]) and min(right.shape[-2:]) >= _LEAST_BLOCKED_SIDE
    return same(right.strides[-1], 1) and (is_transposed or is_deep)


def _prefers_to_pack_left(left: Tensor, right: Tensor, results: Size, context: Context) -> bool:
    def copied(in_place: Tensor, in_panels: Tensor) -> Size:
        """The elements that each call must copy first."""
        gathered = [in_place] if in_place.strides[-1] != 1 else []
        return sum(x.size for x in (in_panels, *gathered) if not context.is_frozen(x.node))

    as_given, other_way = copied(left, right), copied(_transposed(right), left)
    if is_static(right.size) and not is_static(left.size):
        # Copying `left` costs a share of the work at any size, and copying `right` may cost it all.
        return not context.is_frozen(right.node) and right.strides[-2] == 1
    return typical(other_way) + _TRANSPOSING_COST * typical(results) < typical(as_given)


def product_term(a: Value, b: Value) -> Value:
    """A product that the sum which takes it need not round."""
    return a.builder.emit("mul", [a, b], [f32], FAST)[0]


def _by_reduction(left: Tensor, right: Tensor) -> Tensor:
    """A sum for each row. They share their loads of `right`, so they become one launch."""
    left, rows = ops.in_memory(left), []
    for row in range(left.shape[-2]):
        column = _transposed(left.slice(left.ndim - 2, row, row + 1))
        terms = ops.map(product_term, right, column, stored=(1,))
        rows.append(statistics.reduce("add", terms, [terms.ndim - 2]))
    return ops.concat(rows, rows[0].ndim - 2)
