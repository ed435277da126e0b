"""The values of the tensor IR. Each is a view: an offset and strides into what a node computes.

A view costs nothing. It has value semantics, since the IR never changes a node's elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpu_vectorize._ir import Type
from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.strides import ShapeError, reshaped_strides, same_layout

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.nodes import Node


def _without(numbers: Ints, *axes: int) -> Ints:
    return tuple(number for axis, number in enumerate(numbers) if axis not in axes)


def replaced(numbers: Ints, axis: int, *new: int) -> Ints:
    """A shape or strides, with any number of entries in the place of one."""
    return (*numbers[:axis], *new, *numbers[axis + 1 :])


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """Element `index` is the one at position `offset + sum(strides * index)` of `node`."""

    node: Node
    shape: Ints
    strides: Ints
    offset: int = 0

    @property
    def type(self) -> Type:
        return self.node.type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether this shows its node as the node is."""
        node = self.node
        is_alike = self.shape == node.shape and not self.offset
        return is_alike and same_layout(self.shape, self.strides, node.strides)

    def axis(self, axis: int, extra: int = 0) -> int:
        """An axis counted from the front. A 0-d tensor counts as having one."""
        count = max(self.ndim + extra, 1)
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

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """As Python slices a list."""
        taken, stride = range(self.shape[axis])[start:stop:step], self.strides[axis]
        shape, strides = replaced(self.shape, axis, len(taken)), self.strides
        offset = self.offset + taken.start * stride
        return Tensor(self.node, shape, replaced(strides, axis, stride * step), offset)

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, None, None, -1)

    def select(self, axis: int, index: int) -> Tensor:
        size = self.shape[axis]
        if not -size <= index < size:
            raise ShapeError(f"index {index} is out of range for an axis of {size}")
        offset = self.offset + index % size * self.strides[axis]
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

    def expand(self, shape: Ints) -> Tensor:
        """Broadcast to a shape."""
        if shape == self.shape:
            return self
        extra = len(shape) - self.ndim
        triples = list(zip(self.shape, self.strides, shape[max(extra, 0) :], strict=False))
        if extra < 0 or any(size not in (1, wanted) for size, _, wanted in triples):
            raise ShapeError(f"the shape {self.shape} does not broadcast to {shape}")
        strides = [stride if size == wanted else 0 for size, stride, wanted in triples]
        return Tensor(self.node, shape, (0,) * extra + tuple(strides), self.offset)

    def view(self, shape: Ints) -> Tensor | None:
        """The elements in row-major order in another shape, if strides can express that."""
        if math.prod(shape) != self.size:
            raise ShapeError(f"the shape {self.shape} cannot become {shape}")
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else Tensor(self.node, shape, strides, self.offset)

    def split_axis(self, axis: int, *sizes: int) -> Tensor:
        """One axis as several."""
        result = self.view(replaced(self.shape, axis, *sizes))
        assert result is not None
        return result

    def windows(self, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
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

    def diagonal(self, first: int, second: int, shift: int = 0) -> Tensor:
        """The elements whose `second` index is their `first` plus `shift`, as a new last axis."""
        part = self.slice(second, shift, None) if shift > 0 else self.slice(first, -shift, None)
        shape = (*_without(part.shape, first, second), min(part.shape[first], part.shape[second]))
        stride = part.strides[first] + part.strides[second]
        return Tensor(
            self.node, shape, (*_without(part.strides, first, second), stride), part.offset
        )
