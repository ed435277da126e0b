"""Following an element of a map or a concatenation to the elements of its operands.

To read a view of `f(x)` without storing `f(x)`, find which axes of `f(x)` each loop moves, and move
as far through `x`. A position is a number in a mixed radix, with a digit for each axis. As long as
no digit carries while the loops run, each operand is reached by an offset and strides again.

For `(x + bias).flatten()`, with `x` of shape (4, 6), one loop of 24 steps would carry from the last
axis into the first. The answer is then `Split(0, 6)`: as two loops, of 4 and 6 steps, nothing does.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeAlias

from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Concat
from gpu_vectorize._tensor.schedule.nests import Element


class Split(NamedTuple):
    """Strides would do if this loop were two, the inner one of `factor` steps."""

    loop: int
    factor: int


class Cut(NamedTuple):
    """This loop passes from one part of a concatenation to the next, at step `position`."""

    loop: int
    position: int


# None says that no strides reach the operands, so that the node must be stored.
Outcome: TypeAlias = list[Element] | Split | Cut | None
_Accesses: TypeAlias = list[tuple[int, Ints]]


class _Axis(NamedTuple):
    """An axis of a node, with its stride there and in each of several other layouts."""

    stride: int
    size: int
    others: Ints


def operands_of(element: Element, loops: Ints) -> Outcome:
    """The elements that an element is computed from, or what must happen to the loops first."""
    node = element.node
    if isinstance(node, Concat):
        return _part_of(node, element, loops)
    layouts = tuple([x.strides for x in node.operands])
    found = _follow(element.offset, element.strides, loops, node.shape, node.strides, layouts)
    if not isinstance(found, list):
        return found
    pairs = zip(node.operands, found, strict=True)
    return [Element(x.node, x.offset + offset, strides) for x, (offset, strides) in pairs]


def _part_of(node: Concat, element: Element, loops: Ints) -> Outcome:
    def follow(layout: Ints) -> _Accesses | Split | None:
        return _follow(element.offset, element.strides, loops, node.shape, node.strides, (layout,))

    found = follow(tuple(int(axis == node.axis) for axis in range(len(node.shape))))
    if not isinstance(found, list):
        return found
    ((first, moves),) = found
    ends = list(accumulate(x.shape[node.axis] for x in node.operands))
    number = bisect.bisect_right(ends, first)
    part, end = node.operands[number], ends[number]
    start = end - part.shape[node.axis]
    low, high = _span(first, moves, loops)
    if low < start or high >= end:
        if min(moves) < 0:
            return None
        loop = moves.index(max(moves))
        position = -((first - end) // moves[loop])
        return Cut(loop, position) if position < loops[loop] else None
    found = follow(part.strides)
    if not isinstance(found, list):
        return found
    ((offset, strides),) = found
    return [Element(part.node, part.offset + offset - start * part.strides[node.axis], strides)]


@functools.lru_cache(8192)
def _follow(
    offset: int, strides: Ints, loops: Ints, shape: Ints, layout: Ints, others: tuple[Ints, ...]
) -> _Accesses | Split | None:
    """The offset and strides in each of `others` for an access to `layout`."""
    if not others:
        return []
    axes = _merged_axes(shape, layout, others)
    numbers = [_digits(distance, axes) for distance in (offset, *strides)]
    digits = [each for each in numbers if each is not None]
    if len(digits) < len(numbers):
        return None
    for axis, first, *moves in zip(axes, *digits, strict=True):
        low, high = _span(first, moves, loops)
        if low < 0 or high >= axis.size:
            return _split_at_carry(loops, moves, axis.size)
    accesses = []
    for number in range(len(others)):
        weights = [axis.others[number] for axis in axes]
        first, *steps = [sum(map(mul, each, weights)) for each in digits]
        accesses.append((first, tuple(steps)))
    return accesses


def _merged_axes(shape: Ints, layout: Ints, others: Sequence[Ints]) -> list[_Axis]:
    """The axes from the slowest to the fastest, merged wherever every layout allows."""
    merged: list[_Axis] = []
    for axis in sorted(map(_Axis, layout, shape, zip(*others, strict=True))):
        if axis.size == 1:
            continue
        last = merged[-1] if merged else None
        if last and (axis.stride, *axis.others) == tuple(
            stride * last.size for stride in (last.stride, *last.others)
        ):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return merged[::-1]


def _digits(distance: int, axes: Sequence[_Axis]) -> list[int] | None:
    rest, digits = abs(distance), []
    for axis in axes:
        digit, rest = divmod(rest, axis.stride)
        digits.append(digit if distance > 0 else -digit)
    return None if rest else digits


def _span(first: int, moves: Sequence[int], loops: Ints) -> tuple[int, int]:
    """The least and the greatest value of a digit while the loops run."""
    reaches = [move * (size - 1) for move, size in zip(moves, loops, strict=True)]
    return first + sum(min(n, 0) for n in reaches), first + sum(max(n, 0) for n in reaches)


def _split_at_carry(loops: Ints, moves: Sequence[int], size: int) -> Split | None:
    for loop, (steps, move) in enumerate(zip(loops, moves, strict=True)):
        if move and size % move == 0:
            factor = size // abs(move)
            if 1 < factor < steps and steps % factor == 0:
                return Split(loop, factor)
    return None
