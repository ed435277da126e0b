"""Matrix multiplication."""

from __future__ import annotations

import math

from gpu_vectorize._ir import Type, f32, i32, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import GroupedMatMul, MatMul
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor


def product_type(left: Tensor, right: Tensor) -> Type:
    """Floats are multiplied in float32. What `quantization.centre` gives is multiplied exactly."""
    return i32 if left.type == right.type == i32 else f32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product over the last two axes, in the `product_type`. The other axes broadcast."""
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"matrices of the shapes {left.shape} and {right.shape} do not multiply")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    type_ = product_type(left, right)
    operands = tuple(ops.cast(x, type_).expand((*batch, *x.shape[-2:])) for x in (left, right))
    if not math.prod(shape) or not left.shape[-1]:
        return ops.full(shape, 0, type_)
    return MatMul(type_, shape, row_major(shape), operands).whole


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """As `GroupedMatMul`, in float32. The matrices may be of bfloat16 too."""
    if matrices.shape[:2] != (*ends.shape, rows.shape[1]):
        raise ShapeError(f"the shapes {rows.shape}, {matrices.shape} and {ends.shape} do not fit")
    shape = rows.shape[0], matrices.shape[2]
    operands = ops.cast(rows, f32), matrices, ops.cast(ends, i64)
    return GroupedMatMul(f32, shape, row_major(shape), operands).whole
