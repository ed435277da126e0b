"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpu_vectorize._internal import (
    ShapeError,
    Tensor,
    ir,
    matmul,
    ops,
    statistics,
)
from onnx_analysis import _geometry
from onnx_analysis.runtime._import.ops.table import LIBRARY_IS_BEST, lowers, require_alike
from onnx_analysis.runtime._import.values import Unsupported

# The microkernels work in float32. Any other product is a plain reduction, which suits a small one.
_MOST_PLAIN_MACS = 1 << 20


def has_microkernels(x: Tensor) -> bool:
    return x.type == ir.f32 or x.type.is_narrow_float


def product(left: Tensor, right: Tensor, has_fallback: bool) -> Tensor:
    """The product over the last two axes, in a type that kernels compute in."""
    require_alike(left, right)
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"matrices of the shapes {left.shape} and {right.shape} do not multiply")
    if has_microkernels(left):
        return matmul(left, right)
    terms = ops.multiply(ops.widened(left).unsqueeze(-1), ops.widened(right).unsqueeze(-3))
    if has_fallback and terms.size > _MOST_PLAIN_MACS:
        raise Unsupported(LIBRARY_IS_BEST)
    return statistics.reduce("add", terms, [terms.ndim - 2]).squeeze(terms.ndim - 2)


@lowers("MatMul")
def _matmul(a: Tensor, b: Tensor, *, has_fallback: bool) -> Tensor:
    return ops.cast(as_matrices(lambda a, b: product(a, b, has_fallback), a, b), a.type)


def as_matrices(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A vector on the left is one row, and on the right one column, as in NumPy's `matmul`."""
    if not (a.ndim and b.ndim):
        raise ShapeError("a factor has no axes")
    result = multiply(a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b)
    added = (axis for axis, x in enumerate((a, b), result.ndim - 2) if x.ndim == 1)
    return result.squeeze(*added)


@lowers("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    has_fallback: bool,
) -> Tensor:
    require_alike(a, b, c)
    rows = a.unsqueeze(0) if a.ndim == 1 else a.transpose(-1, -2) if transA else a
    result = times(product(rows, b.permute((1, 0) if transB else (0, 1)), has_fallback), alpha)
    result = result.squeeze(0) if a.ndim == 1 else result
    if c and beta:
        result = ops.map(
            lambda p, q: p + q, result, times(ops.widened(c), beta).expand(result.shape)
        )
    return ops.cast(result, a.type)


def times(x: Tensor, factor: float) -> Tensor:
    if factor != 1 and x.type.kind != "float":
        raise Unsupported("it scales integers")
    return x if factor == 1 else ops.multiply(x, ops.scalar(factor, x.type))


class _Labelled(NamedTuple):
    """A tensor with a distinct label for each axis."""

    tensor: Tensor
    labels: list[str]

    def summed(self, kept: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = statistics.reduce("add", self.tensor, axes).squeeze(*axes) if axes else self.tensor
        return _Labelled(total, [label for label in self.labels if label in kept])

    def arranged(self, labels: list[str]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])


@lowers("Einsum")
def _einsum(*operands: Tensor, equation: str, has_fallback: bool) -> Tensor:
    """Operands are contracted from left to right, each pair as one batched matrix product."""
    require_alike(*operands)
    terms, wanted, sizes = _geometry.equation(equation, [x.shape for x in operands])
    result, *rest = (
        _diagonal(ops.widened(x).expand(tuple(sizes[label] for label in labels)), labels)
        for x, labels in zip(operands, terms, strict=True)
    )
    for position, other in enumerate(rest, 2):
        later = set(wanted).union(*terms[position:])
        left, right = result.summed({*later, *other.labels}), other.summed({*later, *result.labels})
        result = _contracted(left, right, later, has_fallback)
    return ops.cast(result.summed(wanted).arranged(wanted), operands[0].type)


def _diagonal(x: Tensor, labels: list[str]) -> _Labelled:
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            others = [each for axis, each in enumerate(labels) if axis not in (first, second)]
            return _diagonal(x.diagonal(first, second), [*others, label])
    return _Labelled(x, labels)


def _contracted(
    left: _Labelled, right: _Labelled, kept: Collection[str], has_fallback: bool
) -> _Labelled:
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = ([x for x in shared if (x in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([x for x in each.labels if x not in shared] for each in (left, right))
    sizes = dict(
        zip(left.labels + right.labels, left.tensor.shape + right.tensor.shape, strict=True)
    )

    def matrices(x: _Labelled, down: list[str], across: list[str]) -> Tensor:
        shape = (math.prod(sizes[label] for label in axis) for axis in (down, across))
        return ops.reshape(
            x.arranged(batch + down + across), (*map(sizes.__getitem__, batch), *shape)
        )

    result = product(matrices(left, rows, depth), matrices(right, depth, columns), has_fallback)
    labels = batch + rows + columns
    return _Labelled(ops.reshape(result, tuple(sizes[label] for label in labels)), labels)
