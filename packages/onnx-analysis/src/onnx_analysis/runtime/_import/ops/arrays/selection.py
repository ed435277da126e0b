"""Operators that choose elements by their values. The data may decide how many."""

from __future__ import annotations

from gpu_vectorize._internal import ShapeError, Size, Tensor, indexing, ir, ops, selection
from onnx_analysis.runtime._import.ops.table import Run, axes_of, lowers


@lowers("TopK")
def _top_k(
    x: Tensor, k: Size, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    (axis,) = axes_of(x, [axis])
    return selection.top(x, axis, k, greatest=bool(largest))


def _true_positions(mask: Tensor, run: Run) -> Tensor:
    count, _ = run.wait_for(selection.count_true(mask))
    return selection.true_positions(mask, count)


@lowers("NonZero")
def _non_zero(x: Tensor, *, run: Run) -> Tensor:
    mask = ops.cast(ops.widened(x), ir.boolean)
    indices = selection.coordinates(_true_positions(mask, run), x.shape or (1,))
    return ops.concat([index.unsqueeze(0) for index in indices], 0)


@lowers("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None, run: Run) -> Tensor:
    if condition.ndim != 1:
        raise ShapeError("its condition is no vector")
    if axis is None:
        x, axis = ops.reshape(x, (x.size,)), 0
    (axis,) = axes_of(x, [axis])
    positions = _true_positions(condition.slice(0, 0, x.shape[axis]), run)
    return indexing.gather_along(x, axis, positions) if positions.size else x.slice(axis, 0, 0)
