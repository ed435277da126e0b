"""The values of the tensor IR. Each is a view: an offset and strides into what a node computes.

A view costs nothing. It has value semantics, since the IR never changes a node's elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpu_vectorize._ir import Type
from gpu_vectorize._tensor.ir.sizes import Shape, Size, ceildiv, is_static, same, same_sizes
from gpu_vectorize._tensor.ir.strides import ShapeError, reshaped_strides

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.nodes import Node

_ENDLESS = 1 << 62  # longer than any axis


def _without(numbers: Shape, *axes: int) -> Shape:
    return tuple(number for axis, number in enumerate(numbers) if axis not in axes)


def replaced(numbers: Shape, axis: int, *new: Size) -> Shape:
    """A shape or strides, with any number of entries in the place of one."""
    return (*numbers[:axis], *new, *numbers[axis + 1 :])


def sliced(length: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first index and the length of `range(length)[start:stop:step]`."""
    if is_static(length, *(x for x in (start, stop) if x is not None)):
        taken = range(length)[start:stop:step]
        return taken.start, len(taken)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        if is_static(index) and abs(index) >= _ENDLESS:
            return high if index > 0 else low
        return min(index, high) if index >= 0 else max(index + length, low)

    if step > 0:
        first, room = clamped(start, low), clamped(stop, high) - clamped(start, low)
    else:
        first, room = clamped(start, high), clamped(start, high) - clamped(stop, low)
    return first, ceildiv(room, abs(int(step))) if room > 0 else 0


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """Element `index` is the one at position `offset + sum(strides * index)` of `node`."""

    node: Node
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def type(self) -> Type:
        return self.node.type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether this shows its node as the node is."""
        node = self.node
        if not (same_sizes(self.shape, node.shape) and same(self.offset, 0)):
            return False
        triples = zip(self.shape, self.strides, node.strides, strict=True)
        return all(same(own, whole) or size == 1 for size, own, whole in triples)

    def axis(self, axis: int, extra: int = 0) -> int:
        """An axis counted from the front. A 0-d tensor counts as having one."""
        axis, count = int(axis), max(self.ndim + extra, 1)
        if not -count <= axis < count:
            raise ShapeError(f"axis {axis} is out of range for the shape {self.shape}")
        return axis % count

    def permute(self, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"{order} is no order of {self.ndim} axes")
        shape, strides = (tuple([each[i] for i in order]) for each in (self.shape, self.strides))
        return Tensor(self.node, shape, strides, self.offset)

    def transpose(self, first: int, second: int) -> Tensor:
        swap = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    def move_axis(self, source: int, target: int) -> Tensor:
        order = list(range(self.ndim))
        order.insert(self.axis(target), order.pop(source))
        return self.permute(order)

    def slice(self, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
        """As Python slices a list."""
        first, count = sliced(self.shape[axis], start, stop, step)
        shape, stride = replaced(self.shape, axis, count), self.strides[axis]
        strides = replaced(self.strides, axis, stride * step)
        return Tensor(self.node, shape, strides, self.offset + first * stride)

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, None, None, -1)

    def select(self, axis: int, index: Size) -> Tensor:
        size = self.shape[axis]
        if not -size <= index < size:
            raise ShapeError(f"index {index} is out of range for an axis of {size}")
        offset = self.offset + (index + size if index < 0 else index) * self.strides[axis]
        return Tensor(self.node, _without(self.shape, axis), _without(self.strides, axis), offset)

    def squeeze(self, *axes: int) -> Tensor:
        """Without those of `axes` that have one element."""
        axes = tuple(axis for axis in axes if self.shape[axis] == 1)
        shape, strides = _without(self.shape, *axes), _without(self.strides, *axes)
        return Tensor(self.node, shape, strides, self.offset)

    def unsqueeze(self, axis: int) -> Tensor:
        axis, shape, strides = self.axis(axis, extra=1), self.shape, self.strides
        stride = shape[axis] * strides[axis] if axis < self.ndim else 1
        shape, strides = (
            (*shape[:axis], 1, *shape[axis:]),
            (*strides[:axis], stride, *strides[axis:]),
        )
        return Tensor(self.node, shape, strides, self.offset)

    def expand(self, shape: Shape) -> Tensor:
        """Broadcast to a shape."""
        if same_sizes(shape, self.shape):
            return self
        extra = len(shape) - self.ndim
        triples = list(zip(self.shape, self.strides, shape[max(extra, 0) :], strict=False))
        if extra < 0 or any(size not in (1, wanted) for size, _, wanted in triples):
            raise ShapeError(f"the shape {self.shape} does not broadcast to {shape}")
        strides = [stride if size == wanted else 0 for size, stride, wanted in triples]
        return Tensor(self.node, shape, (0,) * extra + tuple(strides), self.offset)

    def view(self, shape: Shape) -> Tensor | None:
        """The elements in row-major order in another shape, if strides can express that."""
        if math.prod(shape) != self.size:
            raise ShapeError(f"the shape {self.shape} cannot become {shape}")
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else Tensor(self.node, shape, strides, self.offset)

    def split_axis(self, axis: int, *sizes: Size) -> Tensor:
        """One axis as several."""
        result = self.view(replaced(self.shape, axis, *sizes))
        assert result is not None
        return result

    def windows(self, axis: int, size: Size, step: Size = 1, dilation: int = 1) -> Tensor:
        """Sliding windows: `axis` numbers them, and a new last axis runs along each."""
        count, stride = (
            (self.shape[axis] - (size - 1) * dilation - 1) // step + 1,
            self.strides[axis],
        )
        if count < 1:
            raise ShapeError(f"a window of {size} does not fit an axis of {self.shape[axis]}")
        shape = (*replaced(self.shape, axis, count), size)
        strides = (*replaced(self.strides, axis, stride * step), stride * dilation)
        return Tensor(self.node, shape, strides, self.offset)

    def diagonal(self, first: int, second: int, shift: Size = 0) -> Tensor:
        """The elements whose `second` index is their `first` plus `shift`, as a new last axis."""
        part = self.slice(second, shift, None) if shift > 0 else self.slice(first, -shift, None)
        shape = (*_without(part.shape, first, second), min(part.shape[first], part.shape[second]))
        stride = part.strides[first] + part.strides[second]
        return Tensor(
            self.node, shape, (*_without(part.strides, first, second), stride), part.offset
        )
