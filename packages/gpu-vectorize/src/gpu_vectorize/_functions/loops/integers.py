"""NumPy's loops for booleans and integers. Each takes and gives IR values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from gpu_vectorize._ir import Value, boolean, f64, scalar_type, u8

Loops: TypeAlias = dict[str, Callable[..., Any]]
_T = TypeVar("_T")

NEGATIVE_POWER = "Integers to negative integer powers are not allowed."


def opcode(name: str) -> Callable[..., Value]:
    """The loop that is one IR op."""
    return lambda first, *rest: first.builder.op(name, first, *rest)


def always(answer: bool) -> Callable[[Value], Value]:
    return lambda x: x.builder.const(answer, boolean)


def identity(x: _T) -> _T:
    return x


def repeated(multiply: Callable[[_T, _T], _T], base: _T, count: int) -> _T:
    """`base` to a positive power, by squaring."""
    result = base
    for digit in f"{count:b}"[1:]:
        result = multiply(result, result)
        if digit == "1":
            result = multiply(result, base)
    return result


def by_doubling(
    unit: Value, x: Value, count: Value, join: Callable[[Value, Value], Value]
) -> Value:
    """`unit` joined to `x` a number of times that is known only at run time."""

    def step(result: Value, double: Value, left: Value) -> list[Value]:
        result = (left & 1).ne(0).select(join(result, double), result)
        return [result, join(double, double), left >> 1]

    return x.builder.while_([unit, x, count], lambda *state: state[2] > 0, step, brief=True)[0]


def unsigned(x: Value) -> Value:
    return x.cast(scalar_type("uint", x.type.bits))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    divisor = None if b.constant is None else int(b.constant)
    if divisor and divisor > 0 and divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1, a & divisor - 1
    quotient, rest = a.builder.op("quot", a, b), a.builder.op("rem", a, b)
    if a.type.kind == "uint":
        return quotient, rest
    # Truncation went the wrong way if it left a remainder whose sign is not the divisor's.
    if divisor is None:
        wrong = rest.ne(0) & (rest ^ b < 0)
    else:
        wrong = rest < 0 if divisor > 0 else rest > 0
    return quotient - wrong.cast(a.type), wrong.select(rest + b, rest)


def _power(base: Value, exponent: Value) -> Value:
    builder, one = base.builder, base.builder.const(1, base.type)
    if exponent.constant is not None and exponent.constant >= 0:
        return repeated(operator.mul, base, int(exponent.constant)) if exponent.constant else one
    if exponent.type.kind == "int":
        builder.check(exponent >= 0, ValueError, NEGATIVE_POWER)
    if base.constant == 2:
        return one << exponent

    return by_doubling(one, base, exponent, operator.mul)


def _magnitude(x: Value) -> Value:
    return unsigned(abs(x)) if x.type.kind == "int" else x


def _gcd(a: Value, b: Value) -> Value:
    state = [_magnitude(a), _magnitude(b)]
    last = a.builder.while_(
        state, lambda x, y: y.ne(0), lambda x, y: [y, opcode("rem")(x, y)], brief=True
    )
    return last[0].cast(a.type)


def _lcm(a: Value, b: Value) -> Value:
    return (opcode("quot")(_magnitude(a), unsigned(_gcd(a, b))) * _magnitude(b)).cast(a.type)


COMPARISONS: Loops = {
    "equal": opcode("eq"),
    "not_equal": opcode("ne"),
    "less": opcode("lt"),
    "less_equal": opcode("le"),
    "greater": opcode("gt"),
    "greater_equal": opcode("ge"),
}

ARITHMETIC: Loops = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "square": lambda x: x * x,
    **dict.fromkeys(("positive", "conjugate"), identity),
}

_WHOLE: Loops = {
    **COMPARISONS,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    **dict.fromkeys(("floor", "ceil", "trunc"), identity),
    **dict.fromkeys(("isnan", "isinf"), always(False)),
    "isfinite": always(True),
}

BOOLEAN: Loops = {
    **_WHOLE,
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or"), operator.or_),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and"), operator.and_),
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "absolute": identity,
}

INTEGER: Loops = {
    **_WHOLE,
    **ARITHMETIC,
    "absolute": lambda x: _magnitude(x).cast(x.type),
    "sign": lambda x: (x > 0).cast(x.type) - (x < 0).cast(x.type),
    "reciprocal": lambda x: (1.0 / x.cast(f64)).cast(x.type),
    "divmod": _divmod,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": opcode("rem"),
    "power": _power,
    "gcd": _gcd,
    "lcm": _lcm,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_count": lambda x: opcode("popcount")(_magnitude(x)).cast(u8),
    **dict.fromkeys(("maximum", "fmax"), opcode("maximum")),
    **dict.fromkeys(("minimum", "fmin"), opcode("minimum")),
}
