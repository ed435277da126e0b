"""Following strided accesses through computed tensors.

Every view, whichever op made it, is an offset and strides into the memory of its base. So to read
a view of `f(x)` without computing `f(x)` first, it is enough to find which coordinates of the base
each step of a loop moves, and to move as far through `x`. All distances here count elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

Ints = tuple[int, ...]


class Access(NamedTuple):
    """The position `offset + sum(stride * index)` for each index into some shape."""

    offset: int
    strides: Ints


class NotStrided(Exception):
    """An access wraps around an axis of a tensor, so no strides follow it into an operand.

    `split`, where there is one, is a loop and a factor. Strides would do if that loop were two,
    the inner one of that length.
    """

    def __init__(self, split: tuple[int, int] | None = None) -> None:
        self.split = split


class _Digit(NamedTuple):
    """An axis of a tensor, with its strides in two layouts."""

    source: int
    size: int
    target: int


@functools.lru_cache(maxsize=4096)
def contiguous(shape: Ints) -> Access:
    """The row-major layout."""
    return Access(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def extent(shape: Ints, strides: Sequence[int]) -> int:
    """The distance from the first element to just past the last."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


def overlaps_itself(shape: Ints, strides: Ints) -> bool:
    """Whether two elements may share a position."""
    reach = 1
    for stride, size, _ in reversed(_digits(shape, strides, strides)):
        if stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def is_dense(shape: Ints, strides: Ints) -> bool:
    """Whether the elements fill their extent exactly once."""
    return extent(shape, strides) == math.prod(shape) and not overlaps_itself(shape, strides)


def remap(access: Access, loops: Ints, shape: Ints, source: Access, target: Access) -> Access:
    """Visit in the layout `target` the elements that `access` visits in the layout `source`.

    `access` runs over `loops`. Both layouts are of `shape`, and `source` does not overlap itself.
    """
    if source.strides == target.strides:
        return access._replace(offset=access.offset - source.offset + target.offset)
    digits = _digits(shape, source.strides, target.strides)
    start = _coordinates(access.offset - source.offset, digits)
    steps = [
        _coordinates(stride if size > 1 else 0, digits)
        for size, stride in zip(loops, access.strides, strict=True)
    ]
    for digit, first, *moves in zip(digits, start, *steps, strict=True):
        if first + extent(loops, moves) > digit.size:
            raise NotStrided(_split_at_wrap(loops, moves, digit.size))

    weights = [digit.target for digit in digits]
    offset, *strides = [sum(map(mul, coordinates, weights)) for coordinates in (start, *steps)]
    return Access(target.offset + offset, tuple(strides))


@functools.lru_cache(maxsize=4096)
def _digits(shape: Ints, source: Ints, target: Ints) -> tuple[_Digit, ...]:
    """The axes from the slowest to the fastest in `source`, merged where both layouts allow."""
    merged: list[_Digit] = []
    for axis in sorted(map(_Digit, source, shape, target)):
        if axis.size == 1:
            continue
        last = merged[-1] if merged else None
        if last and (axis.source, axis.target) == (
            last.source * last.size,
            last.target * last.size,
        ):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return tuple(reversed(merged))


def _coordinates(distance: int, digits: tuple[_Digit, ...]) -> list[int]:
    coordinates = []
    for digit in digits:
        count, distance = divmod(distance, digit.source)
        coordinates.append(count)
    if distance:
        raise NotStrided
    return coordinates


def _split_at_wrap(loops: Ints, moves: list[int], size: int) -> tuple[int, int] | None:
    for loop, (length, move) in enumerate(zip(loops, moves, strict=True)):
        if move and size % move == 0:
            factor = size // move
            if 1 < factor < length and length % factor == 0:
                return loop, factor
    return None
