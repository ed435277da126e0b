"""Lazy tensors: what a region computes, for one set of shapes, before it is cut into launches.

Each has the very layout that eager gives it, whether or not it is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from irloom._torch.regions.indexing import Access, Ints


class Unfusable(Exception):
    """Kernels cannot stand in for a region on these inputs. The message is the reason."""


class Spec(NamedTuple):
    """The type and the layout of a tensor."""

    dtype: torch.dtype
    shape: Ints
    layout: Access

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: int = 0) -> Spec:
        return cls(tensor.dtype, tuple(tensor.shape), Access(offset, tensor.stride()))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Source:
    """Elements at positions that views refer to."""

    spec: Spec


@dataclass(eq=False)
class Input(Source):
    """A tensor argument of the region as it is on entry. Its first element is position 0."""

    index: int


@dataclass(eq=False)
class Scalar(Source):
    """A number that varies between calls, such as a dynamic size. Kernels take it by value."""

    value: bool | int | float


class View(NamedTuple):
    """Elements of a source."""

    source: Source
    shape: Ints
    access: Access

    @classmethod
    def whole(cls, source: Source) -> View:
        return cls(source, source.spec.shape, source.spec.layout)

    def broadcast(self, shape: Ints) -> View:
        pairs = zip(self.shape, self.access.strides, strict=True)
        strides = [0] * (len(shape) - len(self.shape)) + [s if n != 1 else 0 for n, s in pairs]
        return View(self.source, shape, Access(self.access.offset, tuple(strides)))

    def narrow(self, axis: int, start: int, end: int) -> View:
        offset, strides = self.access
        shape = (*self.shape[:axis], end - start, *self.shape[axis + 1 :])
        return View(self.source, shape, Access(offset + start * strides[axis], strides))

    def unsqueeze(self, axis: int) -> View:
        offset, strides = self.access
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return View(self.source, shape, Access(offset, (*strides[:axis], 0, *strides[axis:])))


class Argument(NamedTuple):
    """A kernel value that a formula takes: `constant`, or else the next operand.

    It is converted to `rounded` and then to `widened`.
    """

    rounded: torch.dtype
    widened: torch.dtype
    constant: bool | int | float | None = None


@dataclass(frozen=True)
class Formula:
    """How to compute one element. Equal formulas emit equal IR.

    `emit` is called with `arguments`, each `Argument` replaced by its value. Where it returns
    several values, `result` picks one.
    """

    name: str
    emit: Callable[..., Any]
    arguments: tuple[Any, ...] = field(compare=False)
    dtype: torch.dtype
    result: int = 0
    # Compared as text, since 0.0 == -0.0 and NaN != NaN.
    _text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", repr(self.arguments))


@dataclass(eq=False)
class Compute(Source):
    """A formula on operands of one shape.

    With a `row`, the formula looks along rows of that many elements, in row-major order. The
    result then has the operands' shape, or one element a row.
    """

    formula: Formula
    operands: tuple[View, ...]
    heavy: bool = False
    row: int = 0

    @property
    def is_reduced(self) -> bool:
        return bool(self.row) and self.spec.numel != math.prod(self.operands[0].shape)


@dataclass(eq=False)
class Concat(Source):
    """Views of one dtype, none empty, end to end along an axis."""

    axis: int
    parts: tuple[View, ...]
