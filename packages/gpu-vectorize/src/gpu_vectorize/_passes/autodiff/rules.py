"""The derivative of each op. Ops are scalar, so one table serves forward and reverse mode.

Where a function has a corner, the choice of subgradient is torch's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpu_vectorize._ir import Op, Value
from gpu_vectorize._passes.autodiff.derivative import Derivative

# Takes a derivative `d`, the op's result `y` and its operands, and gives `d` times the slope along
# one operand. It gives a `Derivative` if the operand does not always reach the result.
Partial: TypeAlias = Callable[..., Value | Derivative]


def _same(d: Value, *_: Value) -> Value:
    return d


def _extreme(d: Value, own: Value, other: Value, loses: Value) -> Derivative:
    return Derivative(own.eq(other).select(d * 0.5, d), ~loses)


def _signed(d: Value, x: Value) -> Derivative:
    return Derivative((x < 0).select(-d, d), x.ne(0))


# An entry per operand, which is None if the result is piecewise constant along it. The records in
# `_functions` add the math functions.
PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "add": (_same, _same),
    "sub": (_same, lambda d, y, a, b: -d),
    "mul": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "div": (lambda d, y, a, b: d / b, lambda d, y, a, b: -(d / b) * y),
    "fma": (lambda d, y, a, b, c: d * b, lambda d, y, a, b, c: d * a, _same),
    "neg": (lambda d, y, x: -d,),
    "cast": (_same,),
    "abs": (lambda d, y, x: _signed(d, x),),
    "copysign": (lambda d, y, a, b: _signed((y < 0).select(-d, d), a), None),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), (None,)),
    "select": (
        None,
        lambda d, y, c, a, b: Derivative(d, c),
        lambda d, y, c, a, b: Derivative(d, ~c),
    ),
    "minimum": (
        lambda d, y, a, b: _extreme(d, a, b, a > b),
        lambda d, y, a, b: _extreme(d, b, a, b > a),
    ),
    "maximum": (
        lambda d, y, a, b: _extreme(d, a, b, a < b),
        lambda d, y, a, b: _extreme(d, b, a, b < a),
    ),
    "sqrt": (lambda d, y, x: d / (y + y),),
}


def partials_of(op: Op) -> Sequence[Partial | None]:
    """The entry of each operand. A `slopes` op brings its own."""
    if op.opcode != "slopes":
        return PARTIALS[op.opcode]

    def along(position: int) -> Partial:
        return lambda d, y, value, *inputs: d * op.attribute(position, *inputs)

    return [None, *map(along, range(len(op.operands) - 1))]


def chain(
    op: Op, position: int, flow: Derivative, result: Value, operands: Sequence[Value]
) -> Derivative | None:
    """Carry a derivative between the copies of an op's result and one operand, either way."""
    partial = partials_of(op)[position]
    if partial is None:
        return None
    scaled = partial(flow.value, result, *operands)
    return (scaled if isinstance(scaled, Derivative) else Derivative(scaled)).only_if(flow.live)
