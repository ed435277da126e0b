"""What a value of the kernel stands for while the kernel is being raised.

A tensor has the axes of the launch, and then one for each loop around it, of size 1 where it does
not vary. An `int` is a number that the shapes decide.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpu_vectorize._ir import Builder, Type, Value, boolean, i64
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.tensor import Tensor


class NotRaisable(Exception):
    """The kernel does something that the tensor IR cannot say. It then runs as it stands."""


@dataclass(frozen=True, eq=False)
class Loop:
    """Its counter goes from 0 to `size - 1`, along a tensor's `axis`."""

    size: int
    axis: int


@dataclass(frozen=True)
class Affine:
    """An integer: `start`, plus a multiple of some loops' counters, outermost first."""

    start: int
    steps: tuple[tuple[Loop, int], ...] = ()

    def __add__(self, other: Affine) -> Affine:
        steps = dict(self.steps)
        for loop, step in other.steps:
            steps[loop] = steps.get(loop, 0) + step
        kept = sorted((pair for pair in steps.items() if pair[1]), key=lambda pair: pair[0].axis)
        return Affine(self.start + other.start, tuple(kept))

    def __mul__(self, factor: int) -> Affine:
        steps = ((loop, step * factor) for loop, step in self.steps if factor)
        return Affine(self.start * factor, tuple(steps))

    @property
    def span(self) -> range:
        """From its least value to its greatest."""
        moves = [step * (loop.size - 1) for loop, step in self.steps]
        least, most = (sum(pick(move, 0) for move in moves) for pick in (min, max))
        return range(self.start + least, self.start + most + 1)

    def view(self, x: Tensor, outer: int) -> Tensor:
        """The elements at this position past each of `x`'s, which has `outer` axes."""
        ndim = max((loop.axis + 1 for loop, _ in self.steps), default=outer)
        shape, strides = [*x.shape, *[1] * (ndim - outer)], [*x.strides, *[0] * (ndim - outer)]
        for loop, step in self.steps:
            shape[loop.axis], strides[loop.axis] = loop.size, step
        return Tensor(x.node, tuple(shape), tuple(strides), x.offset + self.start)


@dataclass(eq=False)
class Expression:
    """Arithmetic that becomes part of a map when a tensor is needed of it.

    `emit(builder, *operands)` gives its value.
    """

    type: Type
    emit: Callable[..., Value]
    operands: Sequence[Symbol]
    opcode: str = ""
    ndim: int = field(init=False)
    tensor: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.ndim = max(map(ndim_of, self.operands), default=0)


@dataclass(frozen=True, eq=False)
class Running:
    """A loop's slot at the start of an iteration, combined with `terms` by `opcode`."""

    slot: Value
    opcode: str = ""
    attribute: Any = None
    terms: tuple[Symbol, ...] = ()


Symbol: TypeAlias = bool | int | Affine | Tensor | Expression | Running


def ndim_of(x: Symbol) -> int:
    if isinstance(x, Running):
        raise NotRaisable("a loop reads its running value")
    if isinstance(x, Affine):
        return x.steps[-1][0].axis + 1 if x.steps else 0
    return 0 if isinstance(x, int) else x.ndim


def constant(number: float, type_: Type) -> Expression:
    return Expression(type_, lambda builder: builder.const(number, type_), ())


def apply(opcode: str, type_: Type, *operands: Symbol) -> Expression:
    """An op without an attribute."""
    return Expression(
        type_, lambda builder, *values: builder.emit(opcode, values, [type_])[0], operands, opcode
    )


def tensor_of(x: Symbol, ndim: int) -> Tensor:
    """With this many axes."""
    if isinstance(x, Running):
        raise NotRaisable("a loop stores its running value")
    if isinstance(x, bool):
        x = ops.full((), x, boolean)
    elif isinstance(x, int):
        x = ops.scalar(x, i64)  # as data, so that a new size needs no new code
    elif isinstance(x, Affine):
        x = x.view(Tensor(ops.iota(max(x.span.stop, 1)).node, (), ()), 0)
    elif isinstance(x, Expression):
        x.tensor = x.tensor or _map_of(x)
        x = x.tensor
    extra = ndim - x.ndim
    return Tensor(x.node, x.shape + (1,) * extra, x.strides + (0,) * extra, x.offset)


def _map_of(root: Expression) -> Tensor:
    """One map for all the arithmetic that has the root's axes. The rest is hoisted into others."""
    builder = Builder("expression")
    tensors: list[Tensor] = []
    values: dict[int, Value] = {}

    def is_inlined(x: Symbol) -> bool:
        return isinstance(x, Expression) and (x.ndim in (0, root.ndim))

    pending: list[Symbol] = [root]
    while pending:
        x = pending[-1]
        if isinstance(x, Expression) and is_inlined(x):
            if missing := [each for each in x.operands if id(each) not in values]:
                pending += missing
                continue
            if id(x) not in values:
                values[id(x)] = x.emit(builder, *(values[id(each)] for each in x.operands))
        elif id(x) not in values:
            tensors.append(tensor_of(x, root.ndim))
            values[id(x)] = builder.parameter(tensors[-1].type)
        pending.pop()
    return ops.apply(simplify(builder.finish([values[id(root)]])), tensors)
