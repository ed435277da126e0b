"""The losses for which torch has no definition that fuses well."""

from __future__ import annotations

from gpu_vectorize._internal import Tensor, Value, indexing, ir, ops, statistics
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.table import lowers

_NO_REDUCTION, _MEAN = 0, 1  # as ATen numbers them


@lowers("multi_margin_loss")
def _multi_margin_loss(
    x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    """The mean over the other classes of how far they come within `margin` of the right one."""
    if x.type not in (ir.f32, ir.f64) or p not in (1, 2) or x.ndim > 2:
        raise Unsupported("it is not a loss of floats that torch defines")
    scores = x if x.ndim == 2 else ops.reshape(x, (1, x.size))
    rows, classes = scores.shape
    failure = ir.Failure(RuntimeError, "target out of range")
    right = indexing.checked(ops.reshape(target, (rows, 1)), classes, failure)
    factor = ops.scalar(1, x.type)
    if weight:
        factor = indexing.gather(ops.reshape(weight, (1, classes)), {1: right})
    operands = scores, indexing.gather(scores, {1: right}), ops.scalar(margin, x.type), factor
    losses = statistics.mean(ops.map(_hinge, *operands, ops.iota(classes), right, int(p)), [1])
    if reduction == _NO_REDUCTION:
        return ops.reshape(losses, (rows,) if target.ndim else ())
    if reduction == _MEAN:
        return ops.reshape(statistics.mean(losses, [0]), ())
    return ops.reshape(statistics.reduce("add", losses, [0]), ())


def _hinge(
    x: Value, best: Value, margin: Value, factor: Value, own: Value, right: Value, p: int
) -> Value:
    excess = margin - best + x
    return ((excess > 0) & own.ne(right)).select(
        (excess * excess if p == 2 else excess) * factor, 0
    )


@lowers("nll_loss_backward")
def _nll_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """torch's definition scatters into zeros, which would store a tensor as large as the logits."""
    target, classes = ops.cast(target, ir.i64), self.shape[-1]
    counts = ops.map(Value.ne, target, ops.scalar(ignore_index, ir.i64))
    labels = ops.map(lambda ok, label: ok.select(label, 0), counts, target)
    labels = indexing.checked(labels, classes, ir.Failure(IndexError, "Target is out of bounds"))
    slope = ops.widened(grad_output)
    if reduction == _MEAN:
        slope = ops.map(Value.__truediv__, slope, ops.widened(total_weight))
    if weight:
        slope = ops.multiply(slope, ops.widened(indexing.gather_along(weight, 0, labels)))
    slope = ops.map(lambda ok, x: ok.select(-x, 0), counts, slope)
    rows = (ops.reshape(x, (*self.shape[:-1], 1)) for x in (ops.cast(labels, ir.i32), slope))
    result = ops.map(
        lambda at, label, x: at.eq(label).select(x, 0), ops.iota(classes, ir.i32), *rows
    )
    return ops.cast(result, self.type)
