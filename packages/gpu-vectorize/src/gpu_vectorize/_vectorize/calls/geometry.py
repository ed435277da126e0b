"""Arrays as NumPy sees them, in bytes: the memory order of a result, and shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._tensor.ir.layout import broadcast_strides
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.strides import dense_strides, extent

_OVERLAP_EFFORT: Any = 100  # exact overlap is NP-hard, and giving up only costs a copy


class Geometry(NamedTuple):
    """An array's shape, and its strides in bytes."""

    shape: Ints
    strides: Ints


class Span(NamedTuple):
    """The memory of an array, on any device."""

    address: int
    itemsize: int
    geometry: Geometry


def ufunc_order(strides: Sequence[Ints], ndim: int) -> Ints:
    """The axes from the outermost, as NumPy orders a ufunc's result.

    C order settles a dispute between operands. In `strides.memory_order`, as in torch, the first
    operand does.
    """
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
    strides = dense_strides(shape, [*order, *range(len(order), len(shape))])
    return Geometry(shape, tuple(stride * itemsize for stride in strides))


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
    shape, strides = span.geometry
    low = span.address + sum((n - 1) * min(step, 0) for n, step in zip(shape, strides, strict=True))
    return low, low + extent(shape, strides, span.itemsize)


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
