"""Which of a region's sizes vary between calls, and the signature that a call's arguments give.

A size varies if it was a SymInt while the graph was traced. A stride that varies is the product of
another axis's stride and size where it can be, as in any dense tensor, and otherwise a symbol too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gpu_vectorize._internal import Ints, Signature, Size
from irloom._torch.aten import DynamicFloat, Spec
from irloom._torch.regions.examples import example


class _Dims(NamedTuple):
    """What the graph says of a tensor: a name for each size that varies, and the fixed strides.

    A tensor of a cache `has_room` after the steps of an axis that varies, though there may be none.
    """

    names: tuple[str | None, ...]
    strides: tuple[int | None, ...]
    has_room: bool = False


class _After(NamedTuple):
    """The stride that steps over all of another axis."""

    axis: int


class _Pattern(NamedTuple):
    """A tensor, with None for each of the call's numbers. `order` has its axes from the fastest."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    strides: tuple[int | _After | None, ...]
    order: Ints


class _Integer(NamedTuple):
    sign: int


# The pattern of an argument that is just like the one before it, as a cache's tensors are.
_DITTO = None


class Parameters:
    """The arguments of a region. Those at the positions `varying` are numbers or have SymInts."""

    def __init__(self, graph: fx.Graph, cached: Collection[int] = ()) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        dims = [_dims(example(node), n in cached) for n, node in enumerate(placeholders)]
        self.varying = [n for n, each in enumerate(dims) if each is not None]
        self.fixed = [n for n, each in enumerate(dims) if each is None]
        self.dims = tuple(dims)
        pairs = itertools.pairwise(self.varying)
        self._alike = {n for before, n in pairs if n in cached and dims[n] == dims[before]}

    def signature(self, context: Hashable, varying: Sequence[Spec | int | str]) -> Signature:
        """Its kind is `context` and a pattern for each argument that varies."""
        patterns: list[Hashable] = []
        numbers: list[int] = []
        names: list[str | None] = []
        previous = None
        for given, position in zip(varying, self.varying, strict=True):
            if position in self._alike and given == previous:
                patterns.append(_DITTO)
                continue
            previous = given
            pattern, own_numbers, own_names = _parted(given, self.dims[position])
            patterns.append(pattern)
            numbers += own_numbers
            names += own_names
        return Signature((context, tuple(patterns)), tuple(numbers), tuple(names))

    def arguments(
        self, fixed: Sequence[Spec], patterns: Sequence[Any], sizes: Sequence[Size]
    ) -> list[Any]:
        """A `Spec` or a number for each argument, to trace with."""
        symbols = iter(sizes)
        found: dict[int, Any] = dict(zip(self.fixed, fixed, strict=True))
        previous = None
        for position, pattern in zip(self.varying, patterns, strict=True):
            previous = found[position] = (
                previous if pattern is _DITTO else _joined(pattern, symbols)
            )
        return [found[position] for position in range(len(found))]


def describe(argument: Any) -> Spec | int | str:
    """All that a plan may depend on. A float or a bool is text, since 1 == 1.0 and 0.0 == -0.0."""
    if isinstance(argument, torch.Tensor):
        return Spec(argument.dtype, tuple(argument.shape), argument.stride())
    return argument if type(argument) is int or isinstance(argument, Spec) else repr(argument)


def _dims(value: Any, is_cached: bool) -> _Dims | str | None:
    if not isinstance(value, torch.Tensor):
        return str(value) if isinstance(value, torch.SymInt) else ""
    names = tuple(None if isinstance(size, int) else str(size) for size in value.shape)
    strides = tuple(step if isinstance(step, int) else None for step in value.stride())
    if is_cached:  # which was traced without its gaps
        return _Dims(names, (None,) * (len(names) - 1) + strides[-1:], has_room=True)
    return _Dims(names, strides) if any(names) or None in strides else None


@functools.lru_cache(256)
def _parted(given: Spec | int | str, dims: Any) -> tuple[Hashable, list[int], list[str | None]]:
    """An argument's pattern, and the numbers that it leaves open, with their names."""
    if isinstance(given, str):
        return given, [], []
    if isinstance(given, int):
        return _Integer(-1 if given < 0 else 1), [abs(given)], [dims or None]
    dtype, shape, steps = given
    if isinstance(dims, str) or len(dims.names) != len(shape):  # the graph says nothing of it
        dims = _Dims((None,) * len(shape), steps)
    order = sorted(range(len(shape)), key=lambda axis: (steps[axis], shape[axis] != 1, -axis))
    strides: list[int | _After | None] = [None] * len(shape)
    for rank, axis in enumerate(order):
        inner = [x for x in order[:rank] if steps[x] * shape[x] == steps[axis]]
        if steps[axis] in (0, dims.strides[axis]):
            strides[axis] = steps[axis]
        elif inner and not (dims.has_room and dims.names[inner[-1]] and inner[-1]):
            strides[axis] = _After(inner[-1])
    numbers = [size for size, name in zip(shape, dims.names, strict=True) if name]
    numbers += (steps[axis] for axis in order if strides[axis] is None)
    names: list[str | None] = [name for name in dims.names if name]
    free = (axis for axis in order if strides[axis] is None)
    names += (f"stride {axis} of {dims.names}" if dims.has_room else None for axis in free)
    sizes = tuple(None if name else size for size, name in zip(shape, dims.names, strict=True))
    return _Pattern(dtype, sizes, tuple(strides), tuple(order)), numbers, names


def _joined(pattern: _Pattern | _Integer | str, symbols: Iterator[Size]) -> Any:
    if isinstance(pattern, str):
        return pattern == "True" if pattern in ("True", "False") else DynamicFloat(pattern)
    if isinstance(pattern, _Integer):
        return pattern.sign * next(symbols)
    shape = tuple([next(symbols) if size is None else size for size in pattern.shape])
    strides: dict[int, Size] = {}
    for axis in pattern.order:
        stride = pattern.strides[axis]
        if isinstance(stride, _After):
            strides[axis] = strides[stride.axis] * shape[stride.axis]
        else:
            strides[axis] = next(symbols) if stride is None else stride
    return Spec(pattern.dtype, shape, tuple(strides[axis] for axis in range(len(shape))))
