"""Maps whose elements each walk along a tensor: a binary search, and the rows of a bag."""

from __future__ import annotations

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f32, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import indexing


def search_sorted(edges: Tensor, x: Tensor, *, right: bool) -> Tensor:
    """How many of the ascending `edges`, along their last axis, come before each element.

    With `right`, those that equal it do. Their other axes broadcast. All come before a NaN.
    """
    edges = ops.along_last_axis(edges)
    count = ops.scalar(edges.shape[-1], i64)
    return ops.map(_bisected, indexing.pointers(edges, [edges.ndim - 1]), count, x, right)


def _bisected(edges: Value, count: Value, x: Value, right: bool) -> Value:
    """Every element takes the same number of steps, so SIMD lanes stay together."""
    b = x.builder

    def is_before(at: Value) -> Value:
        edge = b.gather(edges, at).cast(x.type)
        return ~(edge > x) if right else ~(edge >= x)

    def halve(first: Value, length: Value) -> list[Value]:
        half = length >> 1
        return [is_before(first + half - 1).select(first + half, first), length - half]

    first, _ = b.while_([b.const(0, i64), count], lambda _, n: n > 1, halve, brief=True)
    return first + is_before(first).cast(i64)


def reduce_bags(
    mode: str, table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, weights: Tensor | None
) -> Tensor:
    """For each bag, the `sum`, `mean` or `max` of `table[rows[start:end]]`, times any weights.

    The bounds and the rows must be in range, but a row of -1 is left out. An empty bag gives zeros.
    """
    table, rows = ops.in_memory(table), ops.along_last_axis(rows)
    operands = [indexing.pointers(table, [0]), ops.scalar(table.strides[0], i64)]
    operands += starts.unsqueeze(1), ends.unsqueeze(1), indexing.pointers(rows, [0])
    if weights:
        operands.append(indexing.pointers(ops.along_last_axis(weights), [0]))
    return ops.map(_bag, mode, *operands, strides=row_major((starts.size, table.shape[1])))


def _bag(
    mode: str, table: Value, stride: Value, start: Value, end: Value, rows: Value, *weights: Value
) -> Value:
    b = table.builder

    def add_row(at: Value, taken: Value, total: Value) -> list[Value]:
        row = b.gather(rows, at)
        value = b.gather(table, op("maximum", row, 0) * stride).cast(total.type)
        if mode == "max":
            new = (taken.eq(0) | (value > total)).select(value, total)
        elif weights:
            new = op("fma", value, b.gather(weights[0], at).cast(total.type), total)
        else:
            new = total + value
        return [at + 1, taken + (row >= 0).cast(i64), (row >= 0).select(new, total)]

    state = [start, b.const(0, i64), b.const(0, f32 if table.type.is_narrow_float else table.type)]
    _, taken, total = b.while_(state, lambda at, *_: at < end, add_row)
    return total / op("maximum", taken, 1).cast(total.type) if mode == "mean" else total
