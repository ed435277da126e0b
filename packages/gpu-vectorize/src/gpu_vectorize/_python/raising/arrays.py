"""The contents of a kernel's arrays while it is being raised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from gpu_vectorize._ir import Type
from gpu_vectorize._python.raising.symbols import Affine, Loop, NotRaisable
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.tensor import Tensor

Box: TypeAlias = tuple[range, ...]


class Contents:
    """What has been written to an array, as a log of boxes and their tensors.

    Each tensor has the axes `outer` of the launch, and then those of its box. What was never
    written may be read only if it `is_undefined`.
    """

    def __init__(self, type_: Type, outer: Ints, shape: Ints, *, is_undefined: bool) -> None:
        self.type, self.outer, self.shape = type_, outer, shape
        self._is_undefined = is_undefined
        self._log: list[tuple[Box, Tensor]] = []

    @property
    def box(self) -> Box:
        return tuple(map(range, self.shape))

    def load(self, indices: Sequence[Affine]) -> Tensor:
        box, count = self._box_of(indices), len(self.outer)
        x, position = self.read(box), Affine(0)
        for index, span, stride in zip(indices, box, x.strides[count:], strict=True):
            position += (index + Affine(-span.start)) * stride
        return position.view(Tensor(x.node, x.shape[:count], x.strides[:count], x.offset), count)

    def store(self, indices: Sequence[Affine], loops: Sequence[Loop], x: Tensor) -> None:
        """`x` has the axes of the loops around the store. Each steps along an axis of its own."""
        steps = [pair for index in indices for pair in index.steps]
        if any(len(index.steps) > 1 for index in indices) or sorted(
            (loop.axis, abs(step)) for loop, step in steps
        ) != [(loop.axis, 1) for loop in loops]:
            raise NotRaisable("a store does not fill a box once")
        count, box = len(self.outer), self._box_of(indices)
        x = x.expand((*self.outer, *(loop.size for loop in loops)))
        for loop, step in steps:
            x = x.flip(loop.axis) if step < 0 else x
        strides = [x.strides[index.steps[0][0].axis] if index.steps else 0 for index in indices]
        shape = (*self.outer, *map(len, box))
        self.write(box, Tensor(x.node, shape, (*x.strides[:count], *strides), x.offset))

    def write(self, box: Box, x: Tensor) -> None:
        self._log.append((box, x))

    def read(self, box: Box) -> Tensor:
        """From the last write that meets the box. One that covers only a part cuts it in two."""
        count = len(self.outer)
        for written, x in reversed(self._log):
            pairs = list(zip(box, written, strict=True))
            if any(a.stop <= b.start or b.stop <= a.start for a, b in pairs):
                continue
            for axis, (a, b) in enumerate(pairs):
                for cut in (edge for edge in (b.start, b.stop) if a.start < edge < a.stop):
                    halves = range(a.start, cut), range(cut, a.stop)
                    parts = [self.read((*box[:axis], half, *box[axis + 1 :])) for half in halves]
                    return ops.concat(parts, count + axis)
                x = x.slice(count + axis, a.start - b.start, a.stop - b.start)
            return x
        if not self._is_undefined:
            raise NotRaisable("an output keeps some of what it held")
        return ops.full((*self.outer, *map(len, box)), 0, self.type)

    def _box_of(self, indices: Sequence[Affine]) -> Box:
        box = tuple(index.span for index in indices)
        if any(a.start < 0 or a.stop > size for a, size in zip(box, self.shape, strict=True)):
            raise NotRaisable("only a branch keeps an index in range")
        return box
