"""Where the elements of a launch lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Ints = tuple[int, ...]


class CoreDims(NamedTuple):
    """The axes of an array parameter that the kernel indexes itself. Strides are in bytes."""

    shape: Ints
    strides: Ints


class Axis(NamedTuple):
    """One loop of a launch, with the bytes that each operand moves per step."""

    size: int
    strides: Ints


class Packing(NamedTuple):
    """Copy a float32 matrix of (depth, lanes) into panels of (depth, `width`), padded with zeros.

    There is no kernel. The operands are the matrix and the panels.
    """

    width: int


class Product(NamedTuple):
    """A float32 matrix product over the last two axes, whose elements go to a kernel's `parameter`.

    Two more operands follow the kernel's. One is broadcast element by element, and has the axes
    `rows` and `depth`. The other is in panels of `width` lanes, which are the launch's columns, or
    if `transposed` its rows. The product's rows may be spread over several of the launch's loops.
    """

    parameter: int
    rows: CoreDims
    depth: CoreDims
    width: int
    transposed: bool = False
    row_loops: int = 1


class Attention(NamedTuple):
    """Two products around a kernel with rows, whose one result never leaves the cache.

    That result, times the values, is the output. The operands that follow the kernel's are the
    queries, the panels of keys, the panels of values and the output.
    """

    scores: Product
    value_width: int
    value_size: int


@dataclass(frozen=True)
class Layout:
    """The shape that a launch runs over, and how each of the kernel's operands follows it.

    `strides` has an entry per operand: its strides in bytes, 0 along an axis where it is
    broadcast, or None for a scalar passed by value. `cores` has an entry per array parameter, and
    per pointer for the elements that it can reach. The strides of an index count its own units.

    For a kernel with rows, the last axis is the row. A result with stride 0 along it is stored
    once per row, and must depend on nothing that varies along the row except through a `reduce`.

    The operands in `undefined` are arrays whose contents at the start do not matter. Those in
    `scratch` do not matter at the end either, and on the CPU have no memory: each thread has some.
    """

    shape: Ints
    strides: tuple[Ints | None, ...]
    cores: tuple[CoreDims, ...] = ()
    contraction: Packing | Product | Attention | None = None  # only the CPU has these
    undefined: Ints = ()
    scratch: Ints = ()

    @property
    def size(self) -> int:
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
        moving = [axis for axis in axes if axis.size != 1]
        moving.sort(key=lambda axis: [-abs(stride) for stride in reversed(axis.strides)])
        merged: list[Axis] = []
        for axis in moving:
            if merged and merged[-1].strides == tuple(s * axis.size for s in axis.strides):
                merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
            else:
                merged.append(axis)
        return merged + row or [Axis(1, (0,) * len(self.strides))]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], ndim: int) -> Ints:
    """An array's strides once it is broadcast to `ndim` axes."""
    own = (stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(shape)) + tuple(own)
