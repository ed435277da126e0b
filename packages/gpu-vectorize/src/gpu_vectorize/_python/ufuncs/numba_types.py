"""numba's type rules. Each chooses the types of an operation, and NumPy's loop computes it.

                     NumPy      numba
    float32 * 2.0    float32    float64    a literal is a float64 or an int64
    uint8 * uint8    uint8      uint64     integer arithmetic has 64 bits
    bool + bool      bool       int64
    uint64 + int64   float64    int64
    float32 ** 2     float32    float32    an integer exponent keeps the type of the base

A number of a weak kind stands for its 64-bit type here.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._functions.loops.integers import by_doubling
from gpu_vectorize._ir import (
    Builder,
    Type,
    Value,
    boolean,
    c64,
    c128,
    f32,
    f64,
    i8,
    i16,
    i64,
    type_named,
    u8,
    u64,
)
from gpu_vectorize._python.kinds import Kind, Weak, describe, storage
from gpu_vectorize._python.ufuncs.apply import ORDERINGS, apply
from gpu_vectorize._python.ufuncs.functions import ELEMENTWISE
from gpu_vectorize._python.ufuncs.operators import (
    construct,
    is_constant,
    operate,
    type_of,
    weakened,
)
from gpu_vectorize._python.ufuncs.python_ints import DIVISIONS
from gpu_vectorize._python.ufuncs.rules import Unsupported, promote
from gpu_vectorize._python.ufuncs.scalars import Numeric, Scalar, convert, is_weak

# Up to this size, an integer exponent means repeated multiplication.
_LARGEST_EXPONENT = 0x10000
# The types that convert to float32 without loss, in numba's opinion. uint16 is not among them.
_WITHIN_SINGLE = frozenset({boolean, i8, i16, u8, f32, c64})
_LOOP_CODES = frozenset("?bBhHiIlLqQfdFD")


def strengthened(builder: Builder, x: Numeric) -> Numeric:
    """A number with a fixed type. A constant past int64 is a uint64, and one past that wraps."""
    if not is_weak(x):
        return x
    if isinstance(x, Scalar):
        return convert(builder, x, x.type)
    if type_of(x) == i64 and not -(2**63) <= x < 2**63:
        return np.uint64(x % 2**64)
    return type_of(x).dtype.type(x)


def unify(kinds: Iterable[Kind]) -> Kind:
    kinds = list(kinds)
    are_weak = all(isinstance(kind, Weak) for kind in kinds)
    return promote(kinds if are_weak else map(storage, kinds))


def _is_inexact(type_: Type) -> bool:
    return type_.kind in ("float", "complex")


def _arithmetic_type(types: Sequence[Type]) -> Type:
    if not any(map(_is_inexact, types)):
        return u64 if all(type_.kind == "uint" for type_ in types) else i64
    is_single = all(type_ in _WITHIN_SINGLE or type_.is_narrow_float for type_ in types)
    if any(type_.kind == "complex" for type_ in types):
        return c64 if is_single else c128
    return f32 if is_single else f64


def _float_type(types: Sequence[Type]) -> Type:
    return _arithmetic_type(types) if any(map(_is_inexact, types)) else f64


def operator_type(name: str, types: Sequence[Type]) -> Type:
    """The type that the operands of a Python operator are converted to."""
    if name == "divide":
        return _float_type(types)
    if name == "absolute":
        return i8 if types[0] == boolean else types[0]
    if name.endswith("_shift") and not any(map(_is_inexact, types)):
        return _arithmetic_type(types[:1])
    if name == "power" and types[0].kind == "float" and not _is_inexact(types[1]):
        return _arithmetic_type(types[:1])
    is_logical = name == "invert" or name.startswith("bitwise_")
    if is_logical and set(types) == {boolean}:
        return boolean
    if name in ORDERINGS and not any(map(_is_inexact, types)):
        return storage(promote(types))
    return _arithmetic_type(types)


def operator(builder: Builder, name: str, *operands: Numeric) -> Any:
    """The Python operator that stands for the ufunc `name`."""
    if is_constant(*operands) and all(map(is_weak, operands)):
        return operate(builder, name, *operands)  # Python folds these before numba sees them
    operands = tuple(strengthened(builder, x) for x in operands)
    type_ = operator_type(name, [*map(type_of, operands)])
    if name == "power" and type_.kind != "complex" and not _is_inexact(type_of(operands[1])):
        return _whole_power(builder, convert(builder, operands[0], type_).value, operands[1])
    own = type_of(operands[0])
    if name in ("negative", "invert") and own.is_integer and own.bits < 64:
        return construct(builder, type_, apply(builder, name, *operands))  # it wraps, then widens
    operands = tuple(construct(builder, type_, x) for x in operands)
    if type_ == i64 and not is_constant(*operands):
        # As Python ints they give the same bits, and their bounds spare checks of indices.
        return operate(builder, name, *weakened(builder, operands))
    return apply(builder, name, *operands)


def check_divisor(builder: Builder, name: str, *operands: Numeric) -> None:
    """Make the call raise where the operator does under numba's default error model."""
    if name == "power":
        base, exponent = operands
        is_whole = not any(_is_inexact(type_of(x)) for x in operands)
        if not (is_whole or (is_constant(exponent) and type_of(exponent).is_integer)):
            return
        is_valid = apply(builder, "greater_equal", exponent, 0)
        if not (is_constant(is_valid) and is_valid):
            is_valid = apply(builder, "logical_or", is_valid, base)
    elif name in DIVISIONS:
        is_valid = operands[1]
    else:
        return
    if not (is_constant(is_valid) and is_valid):
        flag = convert(builder, is_valid, boolean).value
        builder.require(flag, ZeroDivisionError, "division by zero")


def _whole_power(builder: Builder, base: Value, exponent: Numeric) -> Scalar:
    """A power by squaring. A negative power of an integer is truncated."""
    one = builder.const(1, base.type)

    def inverse(power: Value) -> Value:
        return 1 / power if base.type.kind == "float" else abs(base).eq(1).select(power, 0)

    if is_constant(exponent) and abs(int(exponent)) <= _LARGEST_EXPONENT:
        factors, square = [], base
        for place, digit in enumerate(reversed(f"{abs(int(exponent)):b}")):
            square = square * square if place else square
            factors += [square] * int(digit)
        power = functools.reduce(Value.__mul__, factors or [one])
        return Scalar.of(inverse(power) if exponent < 0 else power)
    count = convert(builder, exponent, _arithmetic_type([type_of(exponent)])).value

    def by_squaring() -> list[Value]:
        power = by_doubling(one, base, abs(count).cast(u64), Value.__mul__)
        return [(count < 0).select(inverse(power), power)]

    def by_pow() -> list[Value]:
        return [builder.op("pow", base.cast(f64), count.cast(f64)).cast(base.type)]

    is_large = abs(count).cast(u64) > _LARGEST_EXPONENT
    return Scalar.of(builder.if_(is_large, by_pow, by_squaring, rare=True)[0])


def can_cast(source: Type, to: Type, among: Sequence[Type]) -> bool:
    """Whether a ufunc's operand converts. Beside a float, any integer converts to any float."""
    if source.is_integer and _is_inexact(to) and any(map(_is_inexact, among)):
        return True
    return bool(np.can_cast(f32.dtype if source.is_narrow_float else source.dtype, to.dtype))


@functools.cache
def _loop(name: str, types: tuple[Type, ...]) -> list[Type]:
    """The types of the operands and then the results of the first of NumPy's loops that fits."""
    for listed in getattr(np, name).types:
        if _LOOP_CODES.issuperset(codes := listed.replace("->", "")):
            loop: list[Any] = [type_named(np.dtype(code).name) for code in codes]
            if all(can_cast(a, b, types) for a, b in zip(types, loop, strict=False)):
                return loop
    reason = f"numba has no `{name}` for {' and '.join(map(describe, types))}"
    raise Unsupported(reason, "Convert first, as in `int(x)` or `float(x)`.")


def ufunc(builder: Builder, name: str, *operands: Numeric) -> Any:
    operands = tuple(strengthened(builder, x) for x in operands)
    loop = _loop(name, tuple(map(type_of, operands)))
    converted = [construct(builder, type_, x) for x, type_ in zip(operands, loop, strict=False)]
    if name == "power" and loop[0].is_integer:
        power = _whole_power(builder, convert(builder, converted[0], loop[0]).value, converted[1])
        return construct(builder, loop[-1], power)
    return apply(builder, name, *converted)


def array_type(name: str, types: tuple[Type, ...]) -> Type:
    return _loop(name, types)[-1]


def _converting(function: Any, choose: Callable[[Sequence[Type]], Type]) -> Callable[..., Any]:
    """The usual function, on operands that are all converted to the chosen type."""

    def call(builder: Builder, /, *operands: Numeric) -> Any:
        type_ = choose([*map(type_of, operands)])
        return ELEMENTWISE[function](builder, *(construct(builder, type_, x) for x in operands))

    return call


def _float_beside(types: Sequence[Type]) -> Type:
    return _arithmetic_type([*types, f32])


def _pow_type(types: Sequence[Type]) -> Type:
    return f64 if types[1].is_integer else _float_type(types)


def _keeping(conversion: Callable[..., Any], kept: Callable[[Type], bool]) -> Callable[..., Any]:
    """A conversion that leaves some types as they are."""

    def call(builder: Builder, x: Numeric = 0, /) -> Numeric:
        return x if kept(type_of(x)) else conversion(builder, x)

    return call


def _whole(rounding: str) -> Callable[..., Any]:
    """A conversion to an integer that, unlike Python's, never raises."""

    def call(builder: Builder, x: Numeric = 0, /, *digits: Numeric) -> Numeric:
        if digits:
            return ELEMENTWISE[round](builder, x, *digits)
        if type_of(x).kind == "complex":
            raise Unsupported("this needs a real number", "Use `z.real` or `abs(z)`.")
        if type_of(x).kind == "float":
            return construct(builder, i64, apply(builder, rounding, x))
        return construct(
            builder, u64 if type_of(x).kind == "uint" and rounding != "rint" else i64, x
        )

    return call


def _complex(builder: Builder, /, *parts: Numeric) -> Numeric:
    number = ELEMENTWISE[complex](builder, *parts)
    return construct(builder, c64, number) if {*map(type_of, parts)} == {f32} else number


def _clip(builder: Builder, a: Numeric, *bounds: Any, **named: Any) -> Numeric:
    return construct(builder, type_of(a), ELEMENTWISE[np.clip](builder, a, *bounds, **named))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    int: _keeping(_whole("trunc"), lambda type_: type_.is_integer),
    float: _keeping(ELEMENTWISE[float], lambda type_: type_ == f32),
    complex: _complex,
    round: _whole("rint"),
    **{getattr(math, name): _whole(name) for name in ("floor", "ceil", "trunc")},
    np.clip: _clip,
    math.atan2: _converting(math.atan2, _float_type),
    math.hypot: _converting(math.hypot, _float_type),
    math.pow: _converting(math.pow, _pow_type),
    math.copysign: _converting(math.copysign, _float_beside),
    **{
        function: _converting(function, _float_beside)
        for function in (cmath.sqrt, cmath.exp, cmath.sin, cmath.cos, cmath.tan)
    },
}


def _double(type_: Type) -> Type:
    return storage(promote([type_, f64]))


_IN_DOUBLE = (
    *(np.var, np.std, np.nanmean, np.nanvar, np.nanstd, np.median, np.nanmedian, np.percentile),
    *(np.nanpercentile, np.quantile, np.nanquantile, np.linspace, np.trapezoid, np.linalg.det),
)
WIDENING: dict[Any, Callable[[Type], Type]] = {
    **dict.fromkeys((*_IN_DOUBLE, np.trace), _double),
    np.ptp: lambda type_: i64 if type_.kind == "int" else _double(type_),
}
