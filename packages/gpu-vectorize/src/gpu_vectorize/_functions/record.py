"""One record for each function of real numbers: its definition, its derivative and its names.

A *primitive* is one of C's functions, and is an opcode. A *composite* is written in terms of other
functions, so it needs nothing of the targets or of autodiff. Each front end builds its own table
from the names, which makes one record enough for all of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict, Unpack

from gpu_vectorize._ir import Builder, Operand, Value, define_math_opcode, inline
from gpu_vectorize._passes.autodiff import jvp, vjp
from gpu_vectorize._passes.autodiff.rules import PARTIALS, Partial

Namespace: TypeAlias = Literal["numpy", "math", "scipy", "aten", "aten_backward", "onnx", "formula"]


class Names(TypedDict, total=False):
    """A function's names in each namespace, with spaces between them."""

    numpy: str
    math: str
    scipy: str  # in `scipy.special`
    aten: str
    aten_backward: str  # an op that takes a gradient and then the function's operand
    onnx: str
    formula: str


@dataclass(frozen=True, eq=False, repr=False)
class MathFunction:
    """Calling it on kernel values emits it. It takes floats, and integers if `takes_integers`.

    `slopes` gives the derivative along each operand, where differentiating `definition` would
    overflow or miss a corner; None stands for doing just that. `approximation` computes a
    primitive on the CPU.
    """

    name: str
    parameters: tuple[str, ...]
    definition: Callable[..., Value]
    names: Mapping[str, object]
    slopes: tuple[Callable[..., Value] | None, ...] = ()
    approximation: Callable[..., Value] | None = None
    takes_integers: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand) -> Value:
        builder = next(operand.builder for operand in operands if isinstance(operand, Value))
        values = builder.alike(*operands)
        result = self.definition(*values)
        return builder.with_slopes(result, values, self.slope) if self.slopes else result

    def gradient(self, seed: Value, x: Value) -> Value:
        """`seed` times the derivative at `x`, for a function of one operand."""
        builder = Builder(self.name)
        forward = builder.finish([self(builder.parameter(x.type))])
        return inline(x.builder, vjp(forward, [0]), [x, seed])[0]

    def slope(self, position: int, *operands: Value) -> Value:
        """The derivative along one operand, for a function that has `slopes`."""
        if slope := self.slopes[position]:
            return slope(*operands)
        builder, x = Builder(self.name), operands[position]
        forward = builder.finish([self.definition(*(builder.parameter(x.type) for _ in operands))])
        one = x.builder.const(1, x.type)
        return inline(x.builder, jvp(forward, [position]), [*operands, one])[0]


FUNCTIONS: dict[str, MathFunction] = {}


def named_in(namespace: Namespace) -> dict[str, MathFunction]:
    """The functions that a namespace has, by their names there."""
    return {
        name: function
        for function in FUNCTIONS.values()
        for name in str(function.names.get(namespace, "")).split()
    }


def primitive(
    name: str,
    cost: int,
    approximation: Callable[..., Value] | None,
    *partials: Partial,
    **names: Unpack[Names],
) -> MathFunction:
    """Enter C's function of this name. Without an `approximation`, the CPU calls the C library.

    There is a partial derivative for each operand. `cost` counts simple instructions.
    """
    define_math_opcode(name, len(partials), cost)
    PARTIALS[name] = partials

    def definition(*operands: Value) -> Value:
        return operands[0].builder.op(name, *operands)

    parameters = ("x", "y")[: len(partials)]
    FUNCTIONS[name] = MathFunction(name, parameters, definition, names, (), approximation)
    return FUNCTIONS[name]


def composite(
    *slopes: Callable[..., Value] | None, takes_integers: bool = False, **names: Unpack[Names]
) -> Callable[[Callable[..., Value]], MathFunction]:
    """Enter the decorated definition."""

    def enter(definition: Callable[..., Value]) -> MathFunction:
        name, parameters = definition.__name__, tuple(inspect.signature(definition).parameters)
        FUNCTIONS[name] = MathFunction(
            name, parameters, definition, names, slopes, takes_integers=takes_integers
        )
        return FUNCTIONS[name]

    return enter


def op(opcode: str, *operands: Operand) -> Value:
    """Emit a plain op, such as `sqrt` or `fma`. At least one operand is a value."""
    builder = next(operand.builder for operand in operands if isinstance(operand, Value))
    return builder.op(opcode, *operands)
