"""Calls of functions under `numba.stencil`, which index arrays relative to the element at hand.

    @stencil
    def slope(a):                   slope([1, 4, 9, 16]) is [0, 8, 12, 0]
        return a[1] - a[-1]

The result has `cval` wherever the neighbourhood would reach past an edge.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_vectorize._ir import Value, i64
from gpu_vectorize._python.arrays.array import INT, Array, Indices, allocate, assign, sweep
from gpu_vectorize._python.arrays.indexing import subscript
from gpu_vectorize._python.arrays.sequences import Slice, add, extreme, integer, less
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import Composite
from gpu_vectorize._python.numba.jitted import Stencil
from gpu_vectorize._python.ufuncs import Numeric, Scalar, Unsupported, is_numeric, kind_of, storage


@dataclass(frozen=True, eq=False)
class Window(Composite):
    """An array as a stencil sees it. Each subscript of it is noted in `subscripts`."""

    noun = "a stencil's array"

    array: Array
    centre: tuple[Numeric, ...]
    subscripts: list[Sequence[Any]]

    def item(self, context: Context, key: Any) -> Any:
        offsets = key if isinstance(key, tuple) else (key,)
        if len(offsets) != len(self.centre):
            raise Unsupported("a stencil needs an offset along each axis of its first array")
        self.subscripts.append(offsets)

        def moved(start: Numeric, offset: Any) -> Any:
            if isinstance(offset, Slice):
                return Slice(moved(start, offset.start), moved(start, offset.stop), offset.step)
            index = add(context, start, integer(context, offset, "an offset"))
            context.require(less(context, -1, index), IndexError, "index out of range")
            return index

        return subscript(context, self.array, tuple(map(moved, self.centre, offsets)))


def call_stencil(
    context: Context, stencil: Stencil, args: Sequence[Any], run: Callable[..., Any]
) -> Array:
    """`run(context, *arguments)` gives one element."""
    if not (args and isinstance(first := args[0], Array)):
        raise Unsupported("the first argument of a stencil must be an array")
    names, subscripts = inspect.signature(stencil).parameters, list[Sequence[Any]]()

    def element(centre: Indices) -> Any:
        windows = (
            Window(x, tuple(centre), subscripts)
            if isinstance(x, Array) and name not in stencil.standard_indexing
            else x
            for name, x in zip(names, args, strict=False)
        )
        return run(context, *windows)

    with context.probe():
        unknown = Scalar(INT, (Value(context, i64),))
        sample = element([unknown] * first.ndim)
    if not is_numeric(sample):
        raise Unsupported("a stencil must return a number")
    reach = stencil.neighborhood or _neighborhood(subscripts, first.ndim)
    margins = [(max(-low, 0), max(high, 0)) for low, high in reach]
    result = allocate(context, storage(kind_of(sample)), first.shape)
    assign(context, result, stencil.cval)

    def step(at: Indices) -> None:
        centre = [add(context, n, before) for n, (before, _) in zip(at, margins, strict=True)]
        result.set(context, centre, element(centre))

    interior = [
        extreme(context, max, add(context, size, -sum(margin)), 0)
        for size, margin in zip(first.shape, margins, strict=True)
    ]
    sweep(context, interior, [], step)
    return result


def _neighborhood(subscripts: Sequence[Sequence[Any]], ndim: int) -> list[tuple[int, int]]:
    """The least and the greatest offset along each axis."""
    axes = [[0, *(offsets[axis] for offsets in subscripts)] for axis in range(ndim)]
    if not all(isinstance(offset, int) for axis in axes for offset in axis):
        raise Unsupported("a stencil whose offsets vary needs the option `neighborhood`")
    return [(min(axis), max(axis)) for axis in axes]
