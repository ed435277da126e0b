"""Where the elements of a launch lie in memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpu_vectorize._tensor.ir.sizes import Ints, Shape, Size, typical
from gpu_vectorize._tensor.ir.strides import merged_axes


class CoreDims(NamedTuple):
    """The axes of an array parameter that the kernel indexes itself. Strides are in bytes."""

    shape: Shape
    strides: Shape


class Axis(NamedTuple):
    """One loop of a launch, with the bytes that each operand moves per step."""

    size: Size
    strides: Shape


class Layout(NamedTuple):
    """The shape that a launch runs over, and how each of the kernel's operands follows it.

    `strides` has an entry per operand: its strides in bytes, 0 along an axis where it is
    broadcast, or None for a scalar passed by value. `cores` has an entry per array parameter, and
    per pointer for the elements that it can reach. The strides of an index count its own units.

    For a kernel with rows, the last axis is the row. A result with stride 0 along it is stored
    once per row, and must depend on nothing that varies along the row except through a `reduce`.

    The operands in `undefined` are arrays whose contents at the start do not matter. Those in
    `scratch` do not matter at the end either, and on the CPU have no memory: each thread has some.
    """

    shape: Shape
    strides: tuple[Shape | None, ...]
    cores: tuple[CoreDims, ...] = ()
    operation: Hashable = None  # of a `TargetOp`
    undefined: Ints = ()
    scratch: Ints = ()

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    def unmerged_axes(self) -> list[Axis]:
        return [
            Axis(size, tuple(strides[axis] if strides else 0 for strides in self.strides))
            for axis, size in enumerate(self.shape)
        ]

    def axes(self, *, rows: bool = False) -> list[Axis]:
        """The fewest loops that visit every element, outermost first, and at least one.

        They are ordered to walk the last operand forwards through memory, and merged wherever
        every operand allows. With `rows`, the last axis stays as it is.
        """
        axes = self.unmerged_axes()
        row = [axes.pop()] if rows else []
        axes.sort(key=lambda axis: [-abs(typical(stride)) for stride in reversed(axis.strides)])
        layouts = list(zip(*(axis.strides for axis in axes), strict=True))
        runs = merged_axes(tuple(axis.size for axis in axes), layouts)
        merged = [Axis(size, axes[last].strides) for last, size in runs]
        return merged + row or [Axis(1, (0,) * len(self.strides))]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], ndim: int) -> Ints:
    """An array's strides once it is broadcast to `ndim` axes."""
    own = (stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(shape)) + tuple(own)
