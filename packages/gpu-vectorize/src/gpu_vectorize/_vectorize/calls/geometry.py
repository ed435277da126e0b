"""Shapes and strides: broadcasting, the memory order of a result, and overlap."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._tensor.ir.layout import broadcast_strides
from gpu_vectorize._tensor.ir.sizes import Ints

_OVERLAP_EFFORT: Any = 100  # exact overlap is NP-hard, and a doubt only costs a copy


class Geometry(NamedTuple):
    """An array's shape, and its strides in bytes."""

    shape: Ints
    strides: Ints


class Span(NamedTuple):
    """The memory of an array, on any device."""

    address: int
    itemsize: int
    geometry: Geometry


def broadcast_shapes(shapes: Sequence[Ints]) -> Ints:
    """As NumPy's function of this name, but the sizes may be symbolic."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " ".join(str(tuple(each)) for each in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def memory_order(strides: Sequence[Ints], ndim: int) -> Ints:
    """The axes from the outermost, as broadcast operands have them. C order settles a dispute."""
    order: list[int] = []
    for axis in reversed(range(ndim)):
        place = 0
        for passed, other in enumerate(order, 1):
            moving = [each for each in strides if each[axis] != 0 and each[other] != 0]
            if not all(abs(each[other]) > abs(each[axis]) for each in moving):
                break
            if moving:
                place = passed
        order.insert(place, axis)
    return tuple(order)


def dense(shape: Ints, order: Ints, itemsize: int) -> Geometry:
    """A new array whose first axes lie in this order, with any others inside them."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed([*order, *range(len(order), len(shape))]):
        strides[axis], step = step, step * shape[axis]
    return Geometry(shape, tuple(strides))


def may_repeat(geometry: Geometry, itemsize: int) -> bool:
    """Whether two elements of one array may share memory. No slice of a dense array does."""
    if 0 in geometry.shape:
        return False
    extent = itemsize
    for stride, size in sorted(zip(map(abs, geometry.strides), geometry.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def coincide(first: Span, second: Span) -> bool:
    """Whether the arrays have the very same elements, once they are broadcast."""
    ndim = max(len(first.geometry.shape), len(second.geometry.shape))
    return (
        first.address == second.address
        and first.itemsize == second.itemsize
        and broadcast_strides(*first.geometry, ndim) == broadcast_strides(*second.geometry, ndim)
    )


def may_overlap(first: Span, second: Span) -> bool:
    """Whether the arrays may share a byte. Interleaved ones, such as two columns, do not."""
    if 0 in first.geometry.shape or 0 in second.geometry.shape:
        return False
    (low, high), (other_low, other_high) = bounds(first), bounds(second)
    if high <= other_low or other_high <= low:
        return False
    return np.may_share_memory(_outline(first), _outline(second), max_work=_OVERLAP_EFFORT)


def bounds(span: Span) -> tuple[int, int]:
    """The address of the first byte, and that after the last."""
    low, high = span.address, span.address + span.itemsize
    for size, stride in zip(*span.geometry, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def _outline(span: Span) -> np.ndarray[Any, Any]:
    """An array for NumPy to reason about. It is never read, so the memory may be a GPU's."""
    interface = {
        "version": 3,
        "data": (span.address, True),
        "typestr": f"|V{span.itemsize}",
        "shape": tuple(span.geometry.shape),
        "strides": span.geometry.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
