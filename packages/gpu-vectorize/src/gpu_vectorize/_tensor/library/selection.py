"""Choosing elements by their values: the least or the greatest in order, and those of a mask."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import ArrayType, Builder, Kernel, Type, Value, boolean, combiner, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Empty, Scatter
from gpu_vectorize._tensor.ir.sizes import Size, hint, minimum
from gpu_vectorize._tensor.ir.strides import ShapeError, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library import indexing, statistics

_FEWEST_CANDIDATES = 6


def top(x: Tensor, axis: int, count: Size, *, greatest: bool) -> tuple[Tensor, Tensor]:
    """The `count` least or greatest elements along an axis, in order, and their indices.

    Equal elements keep their order, and a NaN is greater than any number. All of them are a sort.
    """
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"an axis of {hint(x.shape[axis])} does not have {hint(count)} elements")
    if not (count and x.size):
        shape = replaced(x.shape, axis, count)
        return ops.full(shape, 0, x.type), ops.full(shape, 0, i64)
    rows = ops.widened(x).move_axis(axis, -1)
    keys = ops.map(_key, rows, greatest, strides=row_major(rows.shape)).unsqueeze(-2)
    room = minimum(x.shape[axis], 2 * count + _FEWEST_CANDIDATES)
    shape = (*rows.shape[:-1], 2, 2 * room)
    memory = Empty(i64, shape, row_major(shape), ()).whole
    wanted = ops.in_memory(ops.scalar(count, i64)).expand((*shape[:-2], 1, 1))
    operands = memory, memory, keys, wanted
    ordered = Scatter(i64, shape, memory.strides, operands, _selection_kernel(keys.type)).whole
    indices = ordered.select(len(shape) - 2, 1).slice(x.ndim - 1, 0, count).move_axis(-1, axis)
    return indexing.gather(x, {axis: indices}), indices


def _key(x: Value, descending: bool) -> Value:
    key = statistics.ordering_key(x, True)
    return ~key if descending else key


@functools.cache
def _selection_kernel(key_type: Type) -> Kernel:
    """Leave the least keys of a row at the start of `memory`, and their indices in its second row.

    Keys that beat the last one chosen so far are gathered as candidates. Whenever those fill half
    of the memory, they are sorted and cut to the count. The other half is the merge sort's.
    """
    b = Builder("select")
    memory, keys, wanted = (b.parameter(ArrayType(t, 2, False)) for t in (i64, key_type, i64))
    zero, one = b.const(0, i64), b.const(1, i64)
    length, room, count = b.dim(keys, 1), b.dim(memory, 1) >> 1, b.load(wanted, [zero, zero])

    def move(source: Value, target: Value) -> None:
        for row in (zero, one):
            b.store(memory, [row, target], b.load(memory, [row, source]))

    def repeat(
        start: Value, stop: Value, body: Callable[..., Sequence[Value]], *state: Value
    ) -> None:
        b.while_([start, *state], lambda i, *_: i < stop, lambda i, *now: [i + 1, *body(i, *now)])

    def merge(start: Value, middle: Value, end: Value, target: Value) -> None:
        def take(at: Value, left: Value, right: Value) -> list[Value]:
            first, second = (
                b.load(memory, [zero, op("minimum", x, end - 1)]) for x in (left, right)
            )
            is_left = (left < middle) & ((right >= end) | (first <= second))
            move(is_left.select(left, right), at)
            return [left + is_left.cast(i64), right + (~is_left).cast(i64)]

        repeat(target, target + (end - start), take, start, middle)

    def sort(filled: Value) -> Value:
        """Runs of twice the width go from one half to the other. It gives the last half's start."""

        def merge_runs(width: Value, half: Value) -> list[Value]:
            def merge_pair(start: Value) -> list[Value]:
                middle, end = (op("minimum", start + width * n, filled) for n in (1, 2))
                merge(half + start, half + middle, half + end, room - half + start)
                return [end]

            b.while_([zero], lambda start: start < filled, merge_pair)
            return [width * 2, room - half]

        return b.while_([one, zero], lambda width, _: width < filled, merge_runs)[1]

    def choose(index: Value, chosen: Value) -> list[Value]:
        """Every key is a candidate until some have been chosen."""
        last = b.if_(chosen > 0, lambda: [b.load(memory, [zero, chosen - 1])], lambda: [zero])[0]

        def consider(index: Value, filled: Value) -> list[Value]:
            key = b.load(keys, [zero, index]).cast(i64)

            def keep() -> list[Value]:
                b.store(memory, [zero, filled], key)
                b.store(memory, [one, filled], index)
                return [filled + 1]

            return [index + 1, *b.if_(chosen.eq(0) | (key < last), keep, lambda: [filled])]

        index, filled = b.while_([index, chosen], lambda i, n: (i < length) & (n < room), consider)
        half = sort(filled)

        def bring_back(at: Value) -> list[Value]:
            move(half + at, at)
            return []

        repeat(zero, count, bring_back)
        return [index, count]

    b.while_([zero, zero], lambda index, _: index < length, choose)
    return b.finish([])


def count_true(mask: Tensor) -> Tensor:
    total = statistics.reduce("add", ops.cast(mask, i64), range(mask.ndim))
    return ops.reshape(total, ())


def true_positions(mask: Tensor, count: Size) -> Tensor:
    """The row-major positions of the `count` true elements of a mask."""
    assert mask.type == boolean
    if not count:
        return ops.full((0,), 0, i64)
    flat = ops.reshape(mask, (mask.size,))
    (seen,) = ops.scan(combiner("add", i64), [ops.cast(flat, i64)], 0)
    spare = ops.scalar(count, i64)  # the place that every false element goes to
    places = ops.map(lambda is_true, n, last: is_true.select(n - 1, last), flat, seen, spare)
    positions = indexing.scatter(ops.full((count + 1,), 0, i64), 0, places, ops.iota(mask.size))
    return positions.slice(0, 0, count)


def coordinates(positions: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    """Row-major positions as an index along each axis."""
    found = []
    for axis, size in enumerate(shape):
        index, inner = positions, math.prod(shape[axis + 1 :])
        if size == 1:
            index = ops.full(positions.shape, 0, i64)
        if size != 1 and inner != 1:
            index = ops.map(lambda p, n: op("quot", p, n), index, ops.scalar(inner, i64))
        if size != 1 and math.prod(shape[:axis]) != 1:
            index = ops.map(lambda p, n: op("rem", p, n), index, ops.scalar(size, i64))
        found.append(index)
    return found
