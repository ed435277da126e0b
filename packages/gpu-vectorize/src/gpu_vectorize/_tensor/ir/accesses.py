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

from gpu_vectorize._tensor.ir.nodes import Concat, Element
from gpu_vectorize._tensor.ir.sizes import (
    Shape,
    Size,
    ceildiv,
    divide,
    exact_quotient,
    generally_at_most,
    same,
    typical,
)
from gpu_vectorize._tensor.ir.strides import merged_axes
from gpu_vectorize._tensor.ir.tensor import Tensor


class Split(NamedTuple):
    """Strides would do if this loop were two, the inner one of `factor` steps."""

    loop: int
    factor: Size


class Cut(NamedTuple):
    """This loop passes from one part of a concatenation to the next, at step `position`."""

    loop: int
    position: Size


# None says that no strides reach the operands, so that the node must be stored.
Outcome: TypeAlias = list[Element] | Split | Cut | None
_Accesses: TypeAlias = list[tuple[int, Shape]]


class _Axis(NamedTuple):
    """An axis of a node, with its stride there and in each of several other layouts."""

    stride: Size
    size: Size
    others: Shape


def operands_of(element: Element, loops: Shape) -> Outcome:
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


def operand_views(x: Tensor) -> list[Tensor] | Split | None:
    """The operands of a map, in the shape of a view of it. A `Split` names an axis of that."""
    strides = tuple(0 if same(n, 1) else step for n, step in zip(x.shape, x.strides, strict=True))
    found = operands_of(Element(x.node, x.offset, strides), x.shape)
    if isinstance(found, list):
        return [Tensor(each.node, x.shape, each.strides, each.offset) for each in found]
    return found if isinstance(found, Split) else None


def _part_of(node: Concat, element: Element, loops: Shape) -> Outcome:
    def follow(layout: Shape) -> _Accesses | Split | None:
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
    if not (generally_at_most(start, low) and generally_at_most(high + 1, end)):
        if min(map(typical, moves)) < 0 or not any(moves):
            return None
        loop = max(range(len(moves)), key=lambda n: typical(moves[n]))
        position = ceildiv(end - first, moves[loop])
        return Cut(loop, position) if position < loops[loop] else None
    found = follow(part.strides)
    if not isinstance(found, list):
        return found
    ((offset, strides),) = found
    return [Element(part.node, part.offset + offset - start * part.strides[node.axis], strides)]


@functools.lru_cache(8192)
def _follow(
    offset: int,
    strides: Shape,
    loops: Shape,
    shape: Shape,
    layout: Shape,
    others: tuple[Shape, ...],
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
        if not (generally_at_most(0, low) and generally_at_most(high + 1, axis.size)):
            return _split_at_carry(loops, moves, axis.size)
    accesses = []
    for number in range(len(others)):
        weights = [axis.others[number] for axis in axes]
        first, *steps = [sum(map(mul, each, weights)) for each in digits]
        accesses.append((first, tuple(steps)))
    return accesses


def _merged_axes(shape: Shape, layout: Shape, others: Sequence[Shape]) -> list[_Axis]:
    """The axes from the slowest to the fastest, merged wherever every layout allows."""
    order = sorted((a for a, size in enumerate(shape) if size != 1), key=layout.__getitem__)[::-1]
    sizes, *layouts = (tuple(each[a] for a in order) for each in (shape, layout, *others))
    return [
        _Axis(layouts[0][axis], size, tuple(each[axis] for each in layouts[1:]))
        for axis, size in merged_axes(sizes, layouts)
    ]


def _digits(distance: Size, axes: Sequence[_Axis]) -> list[Size] | None:
    """Any digits that add up to the distance will do, since `_follow` checks their ranges."""
    sign = -1 if typical(distance) < 0 else 1
    rest, digits = distance * sign, []
    for axis in axes:
        digit, rest = divide(rest, axis.stride)
        if typical(rest) < 0:
            digit, rest = digit - 1, rest + axis.stride
        digits.append(digit * sign)
    return digits if same(rest, 0) else None


def _span(first: int, moves: Sequence[int], loops: Shape) -> tuple[int, int]:
    """The least and the greatest value of a digit while the loops run."""
    reaches = [(move * (size - 1), move > 0) for move, size in zip(moves, loops, strict=True)]
    low = first + sum(reach for reach, is_forward in reaches if not is_forward)
    return low, first + sum(reach for reach, is_forward in reaches if is_forward)


def _split_at_carry(loops: Shape, moves: Sequence[Size], size: Size) -> Split | None:
    for loop, (steps, move) in enumerate(zip(loops, moves, strict=True)):
        if move and (factor := exact_quotient(size, abs(move))) is not None:
            outer = exact_quotient(steps, factor)
            if outer is not None and factor != 1 and outer != 1:
                return Split(loop, factor)
    return None
