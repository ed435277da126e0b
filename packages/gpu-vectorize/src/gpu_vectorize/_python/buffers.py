"""The arrays that a kernel makes. The caller allocates them, so it must know their shapes."""

from __future__ import annotations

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
    """An array of which each element of a launch has its own: an output, or scratch space."""

    parameter: Value
    sizes: tuple[Value, ...]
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
        return tuple(max(known[size], 0) for size in self.sizes)


def new_buffer(context: Context, type_: Type, sizes: Sequence[Value]) -> Buffer:
    """Add a buffer to the kernel. The call raises if an element needs another shape."""
    buffer = Buffer(Value(context, ArrayType(type_, len(sizes), shared=False)), tuple(sizes), {})
    for axis, size in enumerate(sizes):
        if not _plan(context, size, buffer.steps):
            reason = "the size of a new array must follow from the shapes of the arguments"
            raise Unsupported(reason, "Loop over the elements instead of making an array of them.")
        if context.definitions[size].opcode != "dim" and (size.constant or -1) < 0:
            message = "the size of a new array is negative, or differs between elements"
            context.require(context.dim(buffer.parameter, axis).eq(size), ValueError, message)
    context.buffers.append(buffer)
    return buffer


def _plan(context: Context, value: Value, steps: dict[Value, HostOp]) -> bool:
    """Add the steps that compute an integer, and say whether it depends only on shapes."""
    op = context.definitions.get(value)
    if value in steps or op is None or value.type.kind == "float":
        return value in steps
    if op.opcode == "const":
        steps[value] = lambda shapes, known: op.attribute
    elif op.opcode == "dim":
        position = context.arguments.index(op.operands[0])
        steps[value] = lambda shapes, known: shapes[position][op.attribute]
    elif op.opcode == "select" and not _plan(context, op.operands[0], steps):
        # Each element then checks that its own choice has the size of the first.
        if _plan(context, op.operands[1], steps):
            steps[value] = lambda shapes, known: known[op.operands[1]]
    elif op.opcode in _ON_HOST and all(_plan(context, x, steps) for x in op.operands):
        steps[value] = lambda shapes, known: _ON_HOST[op.opcode](*map(known.get, op.operands))
    return value in steps
