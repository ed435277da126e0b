"""Choosing elements by their values: the least or the greatest in order, and those of a mask."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import ArrayType, Builder, Kernel, Type, Value, boolean, combiner, i64, u32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Empty, Scatter
from gpu_vectorize._tensor.ir.sizes import Size, hint, minimum
from gpu_vectorize._tensor.ir.strides import ShapeError, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library.arrays import indexing, statistics

_FEWEST_CANDIDATES = 6
_INDEX_MASK = (1 << 32) - 1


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
    is_packed = rows.type.bits <= 32 and rows.type != u32 and x.shape[axis] <= _INDEX_MASK
    keys = ops.map(_key, rows, greatest, strides=row_major(rows.shape)).unsqueeze(-2)
    room = minimum(x.shape[axis], 2 * count + _FEWEST_CANDIDATES)
    shape = (*rows.shape[:-1], 1, 2 * room + 2)
    memory = Empty(i64, shape, row_major(shape), ()).whole
    wanted = ops.in_memory(ops.scalar(count, i64)).expand((*shape[:-2], 1, 1))
    operands, kernel = (memory, memory, keys, wanted), _selection_kernel(keys.type, is_packed)
    ordered = Scatter(i64, shape, memory.strides, operands, kernel).whole.select(x.ndim - 1, 0)
    indices = ordered.slice(x.ndim - 1, 1, count + 1).move_axis(-1, axis)
    if is_packed:
        indices = ops.map(lambda entry: entry & _INDEX_MASK, indices)
    return indexing.gather(x, {axis: indices}), indices


def _key(x: Value, descending: bool) -> Value:
    key = statistics.ordering_key(x, True)
    return ~key if descending else key


@functools.cache
def _selection_kernel(key_type: Type, is_packed: bool) -> Kernel:
    return _Selection(key_type, is_packed).kernel()


class _Selection:
    """Writes the kernel that leaves the entries of a row's least keys in order, from `memory[1]`.

    An entry is an index, which if it `is_packed` has its key in the upper 32 bits. Keys that beat
    the last one chosen so far are gathered as candidates. Whenever those fill half of the memory,
    they are sorted and cut to the count. The other half is the merge sort's, and a word at either
    end may be read in vain.
    """

    def __init__(self, key_type: Type, is_packed: bool) -> None:
        self._b = b = Builder("select")
        arrays = (b.parameter(ArrayType(type_, 2, False)) for type_ in (i64, key_type, i64))
        self._memory, self._keys, wanted = arrays
        self._zero, self._is_packed = b.const(0, i64), is_packed
        self._length, self._room = b.dim(self._keys, 1), (b.dim(self._memory, 1) >> 1) - 1
        self._count = b.load(wanted, [self._zero, self._zero])

    def kernel(self) -> Kernel:
        self._b.while_([self._zero] * 2, lambda index, _: index < self._length, self._choose)
        return self._b.finish([])

    def _load(self, place: Value) -> Value:
        return self._b.load(self._memory, [self._zero, place + 1])

    def _store(self, place: Value, entry: Value) -> None:
        self._b.store(self._memory, [self._zero, place + 1], entry)

    def _key_at(self, index: Value) -> Value:
        return self._b.load(self._keys, [self._zero, index]).cast(i64)

    def _key_of(self, entry: Value) -> Value:
        if self._is_packed:
            return entry >> 32
        return self._key_at(op("minimum", op("maximum", entry, 0), self._length - 1))

    def _may_precede(self, first: Value, second: Value) -> Value:
        return first <= second if self._is_packed else self._key_of(first) <= self._key_of(second)

    def _choose(self, index: Value, chosen: Value) -> list[Value]:
        """One round. Every key is a candidate until some have been chosen."""
        b, last = self._b, self._key_of(self._load(chosen - 1))

        def is_passed_over(index: Value) -> Value:
            return (chosen > 0) & (index < self._length - 1) & (self._key_at(index) >= last)

        def consider(index: Value, filled: Value) -> list[Value]:
            (index,) = b.while_([index], is_passed_over, lambda index: [index + 1], brief=True)
            key = self._key_at(index)
            self._store(filled, key << 32 | index if self._is_packed else index)
            return [index + 1, filled + (chosen.eq(0) | (key < last)).cast(i64)]

        def goes_on(index: Value, filled: Value) -> Value:
            return (index < self._length) & (filled < self._room)

        def bring_back(place: Value) -> list[Value]:
            self._store(place, self._load(half + place))
            return [place + 1]

        index, filled = b.while_([index, chosen], goes_on, consider, brief=True)
        half = self._sort(filled)
        b.while_([self._zero], lambda place: place < self._count, bring_back, brief=True)
        return [index, self._count]

    def _sort(self, filled: Value) -> Value:
        """Runs of twice the width go from one half to the other. It gives the last half's start."""
        b, room = self._b, self._room

        def merge_runs(width: Value, half: Value) -> list[Value]:
            def merge_pair(start: Value) -> list[Value]:
                middle, end = (op("minimum", start + width * n, filled) for n in (1, 2))
                self._merge(half + start, half + middle, half + end, room - half + start)
                return [end]

            b.while_([self._zero], lambda start: start < filled, merge_pair, brief=True)
            return [width * 2, room - half]

        first = [self._zero + 1, self._zero]
        _, half = b.while_(first, lambda width, _: width < filled, merge_runs)
        return half

    def _merge(self, start: Value, middle: Value, end: Value, target: Value) -> None:
        """Without branches, and from both ends at once, since each step waits for the last."""

        def step(*places: Value) -> list[Value]:
            front, left, right, back, last_left, last_right = places
            first, second = self._load(left), self._load(right)
            is_left = (left < middle) & ((right >= end) | self._may_precede(first, second))
            self._store(front, is_left.select(first, second))
            first, second = self._load(last_left), self._load(last_right)
            is_right = (last_right >= middle) & (
                (last_left < start) | self._may_precede(first, second)
            )
            self._store(back, is_right.select(second, first))
            ahead, behind = is_left.cast(i64), is_right.cast(i64)
            rest = back - 1, last_left - 1 + behind, last_right - behind
            return [front + 1, left + ahead, right + 1 - ahead, *rest]

        places = [target, start, middle, target + (end - start) - 1, middle - 1, end - 1]
        self._b.while_(places, lambda *now: now[0] <= now[3], step, brief=True)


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
