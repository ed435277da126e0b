"""Python's operators on its own ints and bools, which raise where NumPy's wrap or give zero.

An operation whose result may leave 64 bits is an `exact` op, and a mask marks its operand with
`low_bits`. Which of them need a check at run time is left to `_passes.overflow`.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from gpu_vectorize._functions.loops.integers import NEGATIVE_POWER, repeated
from gpu_vectorize._ir import Builder, Type, Value, boolean, c128, f64, i64, u64
from gpu_vectorize._passes.ranges import RANGE_RULES, Range
from gpu_vectorize._python.kinds import PYTHON_INTS, WEAK
from gpu_vectorize._python.ufuncs.apply import ORDERINGS, apply
from gpu_vectorize._python.ufuncs.operators import (
    construct,
    counted,
    fold,
    is_constant,
    operate,
    type_of,
    weakened,
)
from gpu_vectorize._python.ufuncs.rules import Unsupported
from gpu_vectorize._python.ufuncs.scalars import (
    ANY_TYPE,
    Numeric,
    Scalar,
    bounds_of,
    convert,
    is_weak,
    kind_of,
)

_SIGNED, _UNSIGNED = Range.of(i64), Range.of(u64)
_TOO_LARGE = "a Python int has grown past 64 bits; use a float, or np.int64 to wrap around"
_FLOAT_TOO_LARGE = "cannot convert infinity, or a float beyond 64 bits, to integer"
_EXACT = {"add": "add", "subtract": "sub", "multiply": "mul", "absolute": "abs"}
DIVISIONS = ("divide", "floor_divide", "remainder", "divmod")


def operator(builder: Builder, name: str, *operands: Numeric) -> Any:
    """The Python operator that stands for the ufunc `name`, on any numbers."""
    kinds = set(map(kind_of, operands))
    if not kinds <= {*PYTHON_INTS, WEAK[boolean]} or (
        kinds == {WEAK[boolean]} and "bitwise" in name
    ):
        return operate(builder, name, *operands)
    if is_constant(*operands) and (folded := fold(name, operands)) is not None:
        return folded
    result = _on_ints(builder, name, *(counted(builder, x) for x in operands))
    varying = [x for x in operands if isinstance(x, Scalar)]
    if isinstance(result, Scalar) and all(x.must_fit == ANY_TYPE for x in varying):
        return replace(result, must_fit=ANY_TYPE)
    return result


def _on_ints(builder: Builder, name: str, *operands: Numeric) -> Any:
    first, last = operands[0], operands[-1]
    if name in ORDERINGS:
        fixed = [convert(builder, x, u64) if kind_of(x) == WEAK[u64] else x for x in operands]
        return weakened(builder, apply(builder, name, *fixed))
    if name in _EXACT:
        return _exact(builder, _EXACT[name], *operands)
    if name in ("positive", "negative", "invert"):
        start = 0 if name == "negative" else -1
        return first if name == "positive" else _exact(builder, "sub", start, first)
    if name in DIVISIONS:
        return _division(builder, name, first, last)
    if name == "power":
        return _power(builder, first, last)
    if name.endswith("_shift"):
        _require_natural(builder, last, "negative shift count")
        count = last if isinstance(last, Scalar) else min(max(last, 0), 64)
        if name == "left_shift":
            return _exact(builder, "shl", first, count)
        return _plain(builder, "shr", first, count)
    return _bitwise(builder, name.removeprefix("bitwise_"), first, last)


def _range(x: Numeric) -> Range:
    return Range(*bounds_of(x))


def _value(builder: Builder, x: Numeric) -> Value:
    """The int64 or the uint64 that holds a Python int."""
    if isinstance(x, Scalar):
        return x.value
    return convert(builder, x, u64 if x > _SIGNED.high else i64).value


def _result(value: Value, bounds: Range) -> Scalar:
    type_ = u64 if value.type == u64 and bounds.high > _SIGNED.high else i64
    return Scalar(WEAK[type_], (value.cast(type_),), bounds.clipped(Range.of(type_)))


def _require_natural(builder: Builder, x: Numeric, message: str) -> None:
    if _range(x).low < 0:
        builder.require(_value(builder, x) >= 0, ValueError, message)


def _plain(builder: Builder, opcode: str, a: Numeric, b: Numeric) -> Scalar:
    """An op that cannot overflow, in the type of its first operand."""
    x = _value(builder, a)
    value = builder.op(opcode, x, _value(builder, b).cast(x.type))
    return _result(value, RANGE_RULES[opcode](_range(a), _range(b)))


def _exact(builder: Builder, opcode: str, *operands: Numeric) -> Scalar:
    if opcode == "abs" and _range(operands[0]).low >= 0:
        return _result(_value(builder, operands[0]), _range(operands[0]))
    values = [_value(builder, x) for x in operands]
    bounds = RANGE_RULES[opcode](*map(_range, operands))
    type_ = u64 if bounds.low >= 0 and any(x.type == u64 for x in values) else i64
    if Range.of(type_).holds(bounds):
        return _result(builder.op(opcode, *(x.cast(type_) for x in values)), bounds)
    failure = builder.failure(OverflowError, _TOO_LARGE)
    return _result(builder.exact(opcode, values, type_, failure), bounds)


def _in_common_type(builder: Builder, *operands: Numeric) -> list[Scalar]:
    """As int64s, or as uint64s if one needs that. A negative number is then an overflow."""
    values = [_value(builder, x) for x in operands]
    type_: Type = u64 if any(x.type == u64 for x in values) else i64
    converted = []
    for value, bounds in zip(values, map(_range, operands), strict=True):
        if type_ == u64 and bounds.low < 0:
            failure = builder.failure(OverflowError, _TOO_LARGE)
            value = builder.exact("add", [value, builder.const(0, i64)], u64, failure)
        converted.append(Scalar(type_, (value.cast(type_),), bounds.clipped(Range.of(type_))))
    return converted


def _bitwise(builder: Builder, opcode: str, a: Numeric, b: Numeric) -> Scalar:
    masks = [x for x in (b, a) if opcode == "and" and _range(x).low >= 0]
    if not masks:
        return _plain(builder, opcode, *_in_common_type(builder, a, b))
    mask = min(masks, key=lambda x: (isinstance(x, Scalar), _range(x).high))
    other, bounds = b if mask is a else a, Range(0, _range(mask).high)
    if not isinstance(other, Scalar):
        other %= 2**64
    bits = _value(builder, mask)
    low = builder.low_bits(_value(builder, other), min(bounds.high.bit_length(), 64))
    return _result(low.cast(bits.type) & bits, bounds)


def _division(builder: Builder, name: str, a: Numeric, b: Numeric) -> Any:
    if name == "remainder" and not isinstance(b, Scalar) and b > 0 and b.bit_count() == 1:
        return _bitwise(builder, "and", a, b - 1)
    divisor = _range(b)
    if divisor.low <= 0 <= divisor.high:
        builder.require(_value(builder, b).ne(0), ZeroDivisionError, "division by zero")
    if name == "divide":
        return weakened(builder, apply(builder, name, *(convert(builder, x, f64) for x in (a, b))))
    x, y = _in_common_type(builder, a, b)
    if name != "remainder" and _range(x).low == _SIGNED.low and divisor.low <= -1 <= divisor.high:
        builder.require(x.value.ne(_SIGNED.low) | y.value.ne(-1), OverflowError, _TOO_LARGE)
    quotient, rest = (part.value for part in apply(builder, "divmod", x, y))
    results = (
        _result(quotient, RANGE_RULES["quot"](_range(x), _range(y))),
        _result(rest, Range(min(_range(y).low + 1, 0), max(_range(y).high - 1, 0))),
    )
    return results if name == "divmod" else results[name == "remainder"]


def _power(builder: Builder, base: Numeric, exponent: Numeric) -> Numeric:
    if not isinstance(exponent, Scalar):
        if exponent < 0:
            builder.require(_value(builder, base).ne(0), ZeroDivisionError, "0 to a negative power")
            return operate(builder, "power", base, exponent)
        return (
            repeated(functools.partial(_exact, builder, "mul"), base, exponent) if exponent else 1
        )
    _require_natural(builder, exponent, NEGATIVE_POWER)
    if not isinstance(base, Scalar) and base == 2:
        return _exact(builder, "shl", 1, exponent)
    start, failure = _value(builder, base), builder.failure(OverflowError, _TOO_LARGE)

    def times(x: Value, factor: Value, is_wanted: Value) -> Value:
        return builder.exact("mul", [x, is_wanted.select(factor, 1)], x.type, failure)

    def step(power: Value, square: Value, left: Value) -> list[Value]:
        return [times(power, square, (left & 1).ne(0)), times(square, square, left > 1), left >> 1]

    state = [builder.const(1, start.type), start, exponent.value]
    power = builder.while_(state, lambda *now: now[2] > 0, step, brief=True)[0]
    return _result(power, _UNSIGNED if _range(base).low >= 0 else _SIGNED)


def nearest_multiple(builder: Builder, x: Numeric, unit: int) -> Numeric:
    """`round` to a multiple of an even number. A tie goes to the even multiple."""
    count, rest = operator(builder, "divmod", x, unit)
    nudged = operator(builder, "add", rest, operator(builder, "bitwise_and", count, 1))
    count = operator(builder, "add", count, operator(builder, "greater", nudged, unit // 2))
    return operator(builder, "multiply", count, unit)


def python_int(builder: Builder, x: Numeric) -> Numeric:
    """`int(x)`, which raises for NaN and for a float beyond int64."""
    if type_of(x).kind == "complex":
        raise Unsupported("this needs a real number", "Use `z.real` or `abs(z)`.")
    if type_of(x).kind != "float":
        number = counted(builder, weakened(builder, x))
        # Most uint64s are small, so one gives way to an int that may be negative.
        is_wide = isinstance(number, Scalar) and kind_of(x) == u64
        return replace(number, must_fit=(0, _SIGNED.high)) if is_wide else number
    if is_constant(x) and abs(x) < float("inf"):
        return int(x)
    real = convert(builder, x, f64 if type_of(x).is_narrow_float else type_of(x)).value

    def refuse() -> list[Value]:
        builder.require(real.eq(real), ValueError, "cannot convert float NaN to integer")
        builder.require(real.eq(-(2.0**63)), OverflowError, _FLOAT_TOO_LARGE)
        return []

    builder.if_(~(abs(real) < 2.0**63), refuse, rare=True)
    return Scalar.of(real.cast(i64), weak=True)


def cast(builder: Builder, type_: Type, x: Numeric) -> Numeric:
    """A cast such as `np.int8(x)`. A Python float must fit the type, as a Python int must."""
    is_python = is_weak(x) and type_.is_integer
    if kind_of(x) == WEAK[c128] and type_.kind == "float":
        raise Unsupported("this needs a real number", "Use `z.real` or `abs(z)`.")
    return construct(builder, type_, python_int(builder, x) if is_python else x)


def element(builder: Builder, type_: Type, x: Numeric) -> Numeric:
    """A number as it is assigned into an array. NumPy checks any that goes into a signed one."""
    is_checked = type_.kind == "int" and type_of(x).kind != "complex" and kind_of(x) != type_
    return cast(builder, type_, python_int(builder, x) if is_checked else x)
