"""Arithmetic on shapes and strides. Every distance here counts elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from gpu_vectorize._tensor.ir.layout import Ints


class ShapeError(ValueError):
    """Shapes or axes that do not fit an operation."""


def broadcast_shapes(*shapes: Ints) -> Ints:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(f"the shapes {shapes} do not broadcast")
    return tuple(result)


def dense_strides(shape: Ints, order: Iterable[int]) -> Ints:
    """The strides that leave no gaps, with the axes from the slowest to the fastest in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(order)):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@functools.lru_cache(4096)
def row_major(shape: Ints) -> Ints:
    return dense_strides(shape, range(len(shape)))


@functools.lru_cache(4096)
def memory_order(shape: Ints, *operands: Ints) -> Ints:
    """The axes from the slowest to the fastest, as operands with these strides have them.

    The first operand that moves along both of two axes decides their order. Where none does, the
    order is row-major.
    """

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            first, second = abs(strides[inner]), abs(strides[outer])
            if first and second and (first != second or shape[inner] > shape[outer]):
                return first - second or 1
        return 0

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):
        for place in reversed(range(moving)):
            verdict = compare(order[place], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[place], order[moving], moving = order[moving], order[place], place
    return tuple(reversed(order))


def same_layout(shape: Ints, first: Ints, second: Ints) -> bool:
    """Whether two sets of strides put each element in the same place."""
    return first == second or all(
        size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True)
    )


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from the lowest element to just past the highest."""
    return 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True))


def overlaps_itself(shape: Ints, strides: Ints) -> bool:
    """Whether two elements may share a position."""
    reach = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def is_dense(shape: Ints, strides: Ints) -> bool:
    """Whether the elements fill their extent exactly once."""
    return extent(shape, strides) == math.prod(shape) and not overlaps_itself(shape, strides)


@functools.lru_cache(4096)
def reshaped_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides that show the same elements in another shape, if any do.

    The old axes fall into runs that are evenly spaced. Each run must become whole new axes.
    """
    if math.prod(shape) <= 1:
        return row_major(new_shape)
    runs: list[tuple[int, int]] = []  # a size and a stride, from the innermost
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    result, pending = [], list(new_shape)
    for size, stride in runs:
        taken = 1
        while pending and (taken < size or pending[-1] == 1):
            result.append(taken * stride)
            taken *= pending.pop()
        if taken != size:
            return None
    return tuple(reversed(result))
