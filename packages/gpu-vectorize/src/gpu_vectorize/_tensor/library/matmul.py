"""Matrix multiplication."""

from __future__ import annotations

import math

from gpu_vectorize._ir import f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import MatMul
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of floats over the last two axes, in float32. The other axes broadcast."""
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"matrices of the shapes {left.shape} and {right.shape} do not multiply")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    operands = tuple(ops.cast(x, f32).expand((*batch, *x.shape[-2:])) for x in (left, right))
    if not math.prod(shape) or not left.shape[-1]:
        return ops.full(shape, 0, f32)
    return MatMul(f32, shape, row_major(shape), operands).whole
