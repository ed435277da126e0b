"""The derivative of each op. Ops are scalar, so one table serves forward and reverse mode.

Where a function has a corner, the choice of subgradient is torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpu_vectorize._ir import Op, Value
from gpu_vectorize._passes.autodiff.flows import Derivative

# Takes a derivative `d`, the op's result `y` and its operands, and gives `d` times the slope along
# one operand. It gives a `Derivative` if the operand does not always reach the result.
Partial: TypeAlias = Callable[..., Value | Derivative]

_LN2, _LN10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_TINY = 2.0**-126  # the reciprocal of anything larger is finite
_DIGAMMA_SHIFT = 10
# B(2k) / 2k for the Bernoulli numbers B, from k = 7 down to 1.
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


def _op(opcode: str, x: Value, *others: Value) -> Value:
    return x.builder.op(opcode, x, *others)


def _same(d: Value, *_: Value) -> Value:
    return d


def _extreme(d: Value, own: Value, other: Value, loses: Value) -> Derivative:
    return Derivative(own.eq(other).select(d * 0.5, d), ~loses)


def _signed(d: Value, x: Value) -> Derivative:
    return Derivative((x < 0).select(-d, d), x.ne(0))


def _over_squared_norm(d: Value, a: Value, b: Value, numerator: Value) -> Derivative:
    norm = _op("hypot", a, b)
    return Derivative(d * (numerator / norm) / norm, norm.ne(0))


def _modulus(d: Value, y: Value, a: Value, b: Value) -> Value:
    return -d * _op("rint", (a - y) / b)


def _digamma(x: Value) -> Value:
    """Reflect to the right, step up by `f(x) = f(x + 1) - 1/x`, and use the asymptotic series."""
    reflects = x < 0
    z = reflects.select(1 - x, x)
    steps = sum((1 / (z + step) for step in range(1, _DIGAMMA_SHIFT)), start=1 / z)
    z = z + _DIGAMMA_SHIFT
    square, series = 1 / (z * z), x.builder.const(0, x.type)
    for coefficient in _DIGAMMA_SERIES:
        series = (series + coefficient) * square
    right = _op("log", z) - 0.5 / z - series - steps
    return reflects.select(right - math.pi / _op("tan", math.pi * (x - _op("rint", x))), right)


# An entry per operand, which is None if the result is piecewise constant along it.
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
    "fmod": (_same, _modulus),
    "remainder": (_same, _modulus),
    "sqrt": (lambda d, y, x: d / (y + y),),
    "cbrt": (lambda d, y, x: d / (3 * y * y),),
    "hypot": (
        lambda d, y, a, b: Derivative(d * (a / y), y.ne(0)),
        lambda d, y, a, b: Derivative(d * (b / y), y.ne(0)),
    ),
    "pow": (
        lambda d, y, a, b: Derivative(d * (b * _op("pow", a, b - 1)), b.ne(0) | (abs(a) > _TINY)),
        lambda d, y, a, b: Derivative(d * (y * _op("log", a)), a.ne(0) | (b < 0)),
    ),
    "exp": (lambda d, y, x: d * y,),
    "exp2": (lambda d, y, x: d * y * _LN2,),
    "expm1": (lambda d, y, x: d * _op("exp", x),),
    "log": (lambda d, y, x: d / x,),
    "log2": (lambda d, y, x: d / (x * _LN2),),
    "log10": (lambda d, y, x: d / (x * _LN10),),
    "log1p": (lambda d, y, x: d / (1 + x),),
    "sin": (lambda d, y, x: d * _op("cos", x),),
    "cos": (lambda d, y, x: -d * _op("sin", x),),
    "tan": (lambda d, y, x: d * (1 + y * y),),
    "asin": (lambda d, y, x: d / _op("sqrt", (1 - x) * (1 + x)),),
    "acos": (lambda d, y, x: -d / _op("sqrt", (1 - x) * (1 + x)),),
    "atan": (lambda d, y, x: d / (1 + x * x),),
    "atan2": (
        lambda d, y, a, b: _over_squared_norm(d, a, b, b),
        lambda d, y, a, b: _over_squared_norm(d, a, b, -a),
    ),
    "sinh": (lambda d, y, x: d * _op("cosh", x),),
    "cosh": (lambda d, y, x: d * _op("sinh", x),),
    "tanh": (lambda d, y, x: d * ((1 - y) * (1 + y)),),
    "asinh": (lambda d, y, x: d / x.builder.op("hypot", x, 1),),
    "acosh": (lambda d, y, x: d / (_op("sqrt", x - 1) * _op("sqrt", x + 1)),),
    "atanh": (lambda d, y, x: d / ((1 - x) * (1 + x)),),
    "erf": (lambda d, y, x: d * (_ERF_SLOPE * _op("exp", -(x * x))),),
    "erfc": (lambda d, y, x: d * (-_ERF_SLOPE * _op("exp", -(x * x))),),
    "lgamma": (lambda d, y, x: d * _digamma(x),),
    "tgamma": (lambda d, y, x: d * (y * _digamma(x)),),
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
