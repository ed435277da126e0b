"""Reductions, scans and softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gpu_vectorize._internal import Ints, ShapeError, Tensor, ir, op, ops, statistics
from onnx_analysis.runtime._import.ops.arrays.movement import flatten
from onnx_analysis.runtime._import.ops.table import axes_of, lowers

_Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _working(x: Tensor) -> Tensor:
    return ops.cast(x, ir.u8) if x.type == ir.boolean else ops.widened(x)


def _floats(x: Tensor) -> Tensor:
    return x if x.type.kind == "float" else ops.cast(x, ir.f64)


def _reduces(name: str, reduction: _Reduction) -> None:
    @lowers(name)
    def lower(
        x: Tensor, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        reduced = axes_of(x, axes or (() if noop_with_empty_axes else range(x.ndim)))
        result = ops.cast(reduction(_working(x), reduced), x.type)
        return result if keepdims else result.squeeze(*reduced)


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return statistics.reduce("add", x, axes)


def _norm(x: Tensor, axes: Sequence[int], p: int) -> Tensor:
    if p == 1:
        return _sum(ops.map(abs, x), axes)
    return ops.map(lambda a: op("sqrt", a), _sum(ops.multiply(_floats(x), _floats(x)), axes))


_reduces("ReduceSum", _sum)
_reduces("ReduceProd", functools.partial(statistics.reduce, "mul"))
_reduces("ReduceMax", functools.partial(statistics.reduce, "maximum"))
_reduces("ReduceMin", functools.partial(statistics.reduce, "minimum"))
_reduces("ReduceMean", lambda x, axes: statistics.mean(_floats(x), axes))
_reduces("ReduceSumSquare", lambda x, axes: _sum(ops.multiply(x, x), axes))
_reduces("ReduceL1", functools.partial(_norm, p=1))
_reduces("ReduceL2", functools.partial(_norm, p=2))
_reduces("ReduceLogSum", lambda x, axes: ops.map(lambda a: op("log", a), _sum(_floats(x), axes)))
_reduces("ReduceLogSumExp", lambda x, axes: statistics.logsumexp(_floats(x), axes))


@lowers("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ShapeError(f"p is {p}, not 1 or 2")
    norm = _norm(ops.widened(x), axes_of(x, [axis]), p)
    return ops.cast(ops.map(lambda a, n: n.eq(0).select(0, a / n), ops.widened(x), norm), x.type)


def _arg_extreme(
    greatest: bool, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    (axis,) = axes_of(x, [axis])
    if not x.shape[axis]:
        raise ShapeError("an empty axis has no extreme")
    searched = _working(x.flip(axis) if select_last_index else x)
    index = statistics.arg_extreme(searched, [axis], greatest=greatest)
    if select_last_index:
        index = ops.map(lambda i, last: last - i, index, ops.scalar(x.shape[axis] - 1, ir.i64))
    return index if keepdims else index.squeeze(axis)


lowers("ArgMax")(functools.partial(_arg_extreme, True))
lowers("ArgMin")(functools.partial(_arg_extreme, False))


def _cumulative(
    opcode: str, x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    (axis,), terms = axes_of(x, [axis]), ops.widened(x)
    combiner = ir.combiner(opcode, terms.type)
    terms = terms.flip(axis) if reverse else terms
    if exclusive:
        terms = ops.pad(terms, axis, 1, 0, *combiner.identity).slice(axis, 0, -1)
    (running,) = ops.scan(combiner, [terms], axis)
    return ops.cast(running.flip(axis) if reverse else running, x.type)


lowers("CumSum")(functools.partial(_cumulative, "add"))
lowers("CumProd")(functools.partial(_cumulative, "mul"))


def _hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    first = statistics.arg_extreme(x, axes, greatest=True)
    return ops.map(lambda i, at: i.eq(at), first, ops.index_along(axes[0], x.shape))


def _along_rows(name: str, compute: _Reduction) -> None:
    @lowers(name)
    def lower(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        rows, axes = x, axes_of(x, [(-1 if opset >= 13 else 1) if axis is None else axis])
        if opset < 13 and axes != [x.ndim - 1]:  # all the axes from that one on are one row
            rows, axes = flatten(x, axis=axes[0]), [1]
        return ops.reshape(ops.cast(compute(ops.widened(rows), axes), x.type), x.shape)


_along_rows("Softmax", statistics.softmax)
_along_rows("LogSoftmax", statistics.log_softmax)
_along_rows("Hardmax", _hardmax)
