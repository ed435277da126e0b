"""Arithmetic on shapes and strides. Distances count elements, or bytes given an `itemsize`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from gpu_vectorize._tensor.ir.sizes import Ints, Shape, Size, same


class ShapeError(ValueError):
    """Shapes or axes that do not fit an operation."""


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " ".join(str(tuple(each)) for each in shapes)
                raise ShapeError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def dense_strides(shape: Shape, order: Iterable[int]) -> Shape:
    """The strides that leave no gaps, with the axes from the slowest to the fastest in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(order)):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@functools.lru_cache(4096)
def row_major(shape: Shape) -> Shape:
    return dense_strides(shape, range(len(shape)))


def channels_last(shape: Shape) -> Shape:
    """The strides of (batch, channels, *space) that keep each pixel's channels together."""
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


@functools.lru_cache(4096)
def memory_order(shape: Shape, *operands: Shape) -> Ints:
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


def same_layout(shape: Shape, first: Shape, second: Shape) -> bool:
    """Whether two sets of strides put each element in the same place."""
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def merged_axes(shape: Shape, layouts: Sequence[Shape]) -> list[tuple[int, Size]]:
    """The fewest axes that visit the same elements in the same order, in each of the layouts.

    Each is the last of the axes that it stands for, whose strides it has, and its size.
    """
    merged: list[tuple[int, Size]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if merged and all(same(x[merged[-1][0]], x[axis] * size) for x in layouts):
            merged[-1] = axis, merged[-1][1] * size
        else:
            merged.append((axis, size))
    return merged


def extent(shape: Sequence[Size], strides: Sequence[Size], itemsize: int = 1) -> Size:
    """The distance from the lowest element to just past the highest."""
    return itemsize + sum(
        (size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True)
    )


def overlaps_itself(shape: Shape, strides: Shape, itemsize: int = 1) -> bool:
    """Whether two elements may share a position."""
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill their extent exactly once."""
    return extent(shape, strides) == math.prod(shape) and not overlaps_itself(shape, strides)


@functools.lru_cache(4096)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that show the same elements in another shape, if any do.

    The old axes fall into runs that are evenly spaced. Each run must become whole new axes.
    """
    if math.prod(shape) <= 1:
        return row_major(new_shape)
    result, pending = [], list(new_shape)
    for axis, size in reversed(merged_axes(shape, [strides])):
        stride = strides[axis]
        taken = 1
        while pending and (taken < size or pending[-1] == 1):
            result.append(taken * stride)
            taken *= pending.pop()
        if taken != size:
            return None
    return tuple(reversed(result))
