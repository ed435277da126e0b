"""The arrays that a kernel makes. The caller allocates them, so it must know their shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpu_vectorize._ir import ArrayType, Type, Value, i64
from gpu_vectorize._ir.evaluation import can_evaluate_integers, evaluate_integers
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.errors import Outgrown
from gpu_vectorize._python.ufuncs import Unsupported

Shapes: TypeAlias = Sequence[Sequence[int]]
# Computes one value before the launch, from the shapes and the values computed so far.
HostOp: TypeAlias = Callable[[Shapes, dict[Value, Any]], Any]

_FIRST_CAPACITY, _FIRST_TAPE = 16, 128
_SMALL = 64  # a cap on a size that costs less to allocate than a guess would


class UnknownShape(Unsupported):
    """The shape of a result depends on the values of the arguments."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array of which each element of a launch has its own: an output, or scratch space.

    Its length along an axis is the greatest of that axis's `sizes`. An axis with none *grows*:
    the caller guesses a capacity, and launches again with a greater one on `Outgrown`.
    """

    parameter: Value
    sizes: tuple[Sequence[Value], ...]
    steps: dict[Value, HostOp]
    serial: int
    first_capacity: int = _FIRST_CAPACITY

    @property
    def type(self) -> Type:
        return self.parameter.type

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def growing_axes(self) -> dict[int, str]:
        """The label of each axis that grows."""
        return {n: growth_label(self.serial, n) for n, by in enumerate(self.sizes) if not by}

    def shape(self, shapes: Shapes, outgrown: Sequence[str] = ()) -> tuple[int, ...]:
        """Its shape, given each argument's core shape. An axis doubles each time it is outgrown."""
        known: dict[Value, Any] = {}
        for value, step in self.steps.items():
            known[value] = step(shapes, known)
        sizes = [max([0, *(known[size] for size in axis)]) for axis in self.sizes]
        # A vector is most often no longer than some argument.
        guess = max(
            [self.first_capacity, *(n for shape in shapes for n in shape if self.ndim == 1)]
        )
        for axis, label in self.growing_axes.items():
            sizes[axis] = guess << outgrown.count(label)
        return tuple(sizes)


def buffer_like_argument(parameter: Value, position: int, serial: int) -> Buffer:
    """One with the core shape of the argument at this position."""
    assert isinstance(parameter.declared, ArrayType)
    steps: dict[Value, HostOp] = {
        Value(parameter.builder, i64): _length(position, axis)
        for axis in range(parameter.declared.ndim)
    }
    return Buffer(parameter, tuple([size] for size in steps), steps, serial)


def tape_buffer(parameter: Value, serial: int) -> Buffer:
    """A vector that grows, for the tape of a backward pass."""
    return Buffer(parameter, ((),), {}, serial, _FIRST_TAPE)


def _length(position: int, axis: int) -> HostOp:
    return lambda shapes, known: shapes[position][axis]


def growth_label(serial: int, axis: int) -> str:
    """The message of the `Outgrown` that asks for more room along a buffer's axis."""
    return f"buffer {serial}, axis {axis}"


def scratch_buffer(context: Context, type_: Type, sizes: Sequence[Value | None]) -> Buffer:
    """Add a buffer with room for these sizes, or perhaps more. None is a size that will vary."""
    steps: dict[Value, HostOp] = {}
    axes = [(size is not None and _plan_ceilings(context, size, steps)) or () for size in sizes]
    return _add(context, type_, axes, steps)


def make_room(context: Context, buffer: Buffer, sizes: Sequence[Value]) -> None:
    """Make the call raise unless a scratch buffer can hold an array of these sizes."""
    for size in sizes:
        op = context.definitions.get(size)
        if not (op and op.opcode == "dim") and (size.constant is None or size.constant < 0):
            context.require(size >= 0, ValueError, "the size of a new array is negative")
    for axis, label in buffer.growing_axes.items():
        context.check(sizes[axis] <= context.dim(buffer.parameter, axis), Outgrown, label)


def output_buffer(
    context: Context, type_: Type, sizes: Sequence[Value], declared: Sequence[Value | None]
) -> Buffer:
    """Add a buffer of just these sizes. The call raises if an element needs another shape.

    A size that only the run decides is taken to be the `declared` one, from the signature.
    """
    steps: dict[Value, HostOp] = {}
    axes = []
    for size, named in zip(sizes, declared, strict=True):
        chosen = size if named is None or _plan(context, size, {}, guess=False) else named
        if not _plan(context, chosen, steps, guess=True):
            raise UnknownShape(
                "the size of a result must follow from the arguments' shapes and Python ints",
                "Name its dimension after an argument's in the signature, or give a fixed size.",
            )
        axes.append([chosen])
    buffer = _add(context, type_, axes, steps)
    for axis, size in enumerate(sizes):
        if not ((op := context.definitions.get(size)) and op.opcode == "dim"):
            message = "the size of a result differs between elements, or from the signature's"
            context.require(context.dim(buffer.parameter, axis).eq(size), ValueError, message)
    return buffer


def _add(
    context: Context, type_: Type, axes: Sequence[Sequence[Value]], steps: dict[Value, HostOp]
) -> Buffer:
    parameter = Value(context, ArrayType(type_, len(axes), shared=False))
    context.buffers.append(Buffer(parameter, tuple(axes), steps, len(context.buffers)))
    return context.buffers[-1]


def _plan_ceilings(context: Context, size: Value, steps: dict[Value, HostOp]) -> list[Value] | None:
    """Plan integers that depend only on shapes, and of which one is no less than `size`."""
    ceilings, pending, seen = [], [size], {size}
    for value in pending:
        if _plan(context, value, {}, guess=False):
            ceilings.append(value)
            continue
        op = context.definitions.get(value)
        if op and op.opcode == "minimum" and (op.operands[1].constant or math.inf) <= _SMALL:
            ceilings.append(op.operands[1])
            continue
        above = op.operands[1:] if op and op.opcode == "select" else context.ceilings.get(value)
        if above is None:
            return None
        pending += (each for each in above if each not in seen)
        seen.update(above)
    for value in ceilings:
        _plan(context, value, steps, guess=False)
    return ceilings


def _plan(context: Context, value: Value, steps: dict[Value, HostOp], *, guess: bool) -> bool:
    """Add the steps that compute an integer, and say whether it depends only on shapes.

    With `guess`, a choice that only the run can make is taken to be its first option.
    """
    plan = functools.partial(_plan, context, steps=steps, guess=guess)
    op = context.definitions.get(value)
    if value in steps or op is None or value.type.kind == "float":
        return value in steps
    if op.opcode == "dim":
        steps[value] = _length(context.arguments.index(op.operands[0]), op.attribute)
    elif op.opcode == "select" and not plan(op.operands[0]):
        if guess and plan(op.operands[1]):
            steps[value] = lambda shapes, known: known[op.operands[1]]
    elif can_evaluate_integers(op) and all(map(plan, op.operands)):
        steps[value] = lambda shapes, known: evaluate_integers(op, [known[x] for x in op.operands])
    return value in steps
