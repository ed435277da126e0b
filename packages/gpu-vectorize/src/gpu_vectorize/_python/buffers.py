"""The arrays that a kernel makes. The caller allocates them, so it must know their shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpu_vectorize._ir import ArrayType, Type, Value
from gpu_vectorize._python.context import Context
from gpu_vectorize._python.ufuncs import Unsupported

Shapes: TypeAlias = Sequence[Sequence[int]]
# Computes one value before the launch, from the shapes and the values computed so far.
HostOp: TypeAlias = Callable[[Shapes, dict[Value, Any]], Any]

_ON_HOST: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs", "xor"]},
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    "and": operator.and_,
    "or": operator.or_,
    "shr": operator.rshift,
    "quot": lambda a, b: int(a / b) if b else 0,
    "rem": lambda a, b: a - b * int(a / b) if b else 0,
    "minimum": min,
    "maximum": max,
    "cast": int,
    "select": lambda condition, a, b: a if condition else b,
}


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array of which each element of a launch has its own: an output, or scratch space.

    Its length along an axis is the greatest of that axis's `sizes`.
    """

    parameter: Value
    sizes: tuple[Sequence[Value], ...]
    steps: dict[Value, HostOp]

    @property
    def type(self) -> Type:
        return self.parameter.type

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        """Its shape, given the core shape of each argument that the kernel takes."""
        known: dict[Value, Any] = {}
        for value, step in self.steps.items():
            known[value] = step(shapes, known)
        return tuple(max(0, *(known[size] for size in axis)) for axis in self.sizes)


def new_buffer(context: Context, type_: Type, sizes: Sequence[Value], *, exact: bool) -> Buffer:
    """Add a buffer to the kernel.

    If it must be `exact`, the call raises when an element needs another shape. Otherwise it may be
    larger, so that there is room for a slice whose ends are known only at run time.
    """
    parameter = Value(context, ArrayType(type_, len(sizes), shared=False))
    steps: dict[Value, HostOp] = {}
    axes = []
    for axis, size in enumerate(sizes):
        ceilings = None if exact else _plan_ceilings(context, size, steps)
        if not (ceilings or _plan(context, size, steps, guess=True)):
            reason = "the size of a new array must follow from the shapes of the arguments"
            raise Unsupported(reason, "Loop over the elements instead of making an array of them.")
        axes.append(ceilings or [size])
        op = context.definitions.get(size)
        if not (op and op.opcode == "dim") and (size.constant or -1) < 0:
            fits = size >= 0 if ceilings else context.dim(parameter, axis).eq(size)
            message = "the size of a new array is negative, or differs between elements"
            context.require(fits, ValueError, message)
    context.buffers.append(Buffer(parameter, tuple(axes), steps))
    return context.buffers[-1]


def _plan_ceilings(context: Context, size: Value, steps: dict[Value, HostOp]) -> list[Value] | None:
    """Plan integers that depend only on shapes, and of which one is no less than `size`."""
    ceilings, pending, seen = [], [size], {size}
    for value in pending:
        if _plan(context, value, {}, guess=False):
            ceilings.append(value)
            continue
        op = context.definitions.get(value)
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
    if op.opcode == "const":
        steps[value] = lambda shapes, known: op.attribute
    elif op.opcode == "dim":
        position = context.arguments.index(op.operands[0])
        steps[value] = lambda shapes, known: shapes[position][op.attribute]
    elif op.opcode == "select" and not plan(op.operands[0]):
        if guess and plan(op.operands[1]):
            steps[value] = lambda shapes, known: known[op.operands[1]]
    elif op.opcode in _ON_HOST and all(map(plan, op.operands)):
        steps[value] = lambda shapes, known: _ON_HOST[op.opcode](*map(known.get, op.operands))
    return value in steps
