"""Python's functions of integers, which NumPy lacks. They work in int64, and never wrap."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gpu_vectorize._functions.loops.integers import INTEGER, by_doubling, opcode, unsigned
from gpu_vectorize._ir import Builder, Value, f64, i64, u64
from gpu_vectorize._python.kinds import describe, storage
from gpu_vectorize._python.ufuncs.rules import Unsupported, limits
from gpu_vectorize._python.ufuncs.scalars import Numeric, Scalar, bounds_of, convert, kind_of

_LARGEST = limits(i64)[1]
_FACTORIALS = [math.factorial(n) for n in range(21)]
_TOO_LARGE = "the result does not fit in int64"

quot, rem = opcode("quot"), opcode("rem")


def _integer(builder: Builder, x: Numeric) -> Value:
    type_ = storage(kind_of(x))
    if type_.kind in ("float", "complex"):
        raise Unsupported(f"this needs an integer, not {describe(kind_of(x))}", "Use `int(x)`.")
    return convert(builder, x, u64 if type_ == u64 else i64).value


def _natural(builder: Builder, x: Numeric, name: str) -> Value:
    """An argument that must not be negative, as uint64."""
    value = _integer(builder, x)
    if value.type == i64:
        builder.check(value >= 0, ValueError, f"{name}() is not defined for negative numbers")
    return unsigned(value)


def _product(a: Value, b: Value) -> Value:
    a.builder.check(
        b.eq(0) | (a <= quot(a.builder.const(_LARGEST, u64), b)), OverflowError, _TOO_LARGE
    )
    return a * b


def _factorial(builder: Builder, n: Numeric, /) -> Scalar:
    index = _natural(builder, n, "factorial")
    builder.check(index < len(_FACTORIALS), OverflowError, _TOO_LARGE)
    return Scalar.of(builder.lookup(_FACTORIALS, index, i64))


def _isqrt(builder: Builder, n: Numeric, /) -> Scalar:
    square = _natural(builder, n, "isqrt")
    # The rounded root is right, or else one too many.
    root = builder.op("minimum", builder.op("sqrt", square.cast(f64)).cast(u64), 2**32 - 1)
    return Scalar.of((root - (root * root > square).cast(u64)).cast(i64))


def _running(count: Value, possible: Value, step: Callable[[Value, Value], Value]) -> Scalar:
    """`step(so_far, i)` for each `i` below `count`, from 1, or 0 if that is not `possible`."""
    start, iterations = [possible.cast(u64), count.builder.const(0, u64)], possible.select(count, 0)
    last = count.builder.while_(
        start, lambda _, i: i < iterations, lambda x, i: [step(x, i), i + 1]
    )
    return Scalar.of(last[0].cast(i64))


def _perm(builder: Builder, n: Numeric, k: Numeric = None, /) -> Scalar:
    whole, part = (_natural(builder, x, "perm") for x in (n, n if k is None else k))
    return _running(part, part <= whole, lambda so_far, i: _product(so_far, whole - i))


def _comb(builder: Builder, n: Numeric, k: Numeric, /) -> Scalar:
    whole, part = (_natural(builder, x, "comb") for x in (n, k))

    def step(so_far: Value, i: Value) -> Value:
        # Dividing first keeps every product no larger than the result.
        common = INTEGER["gcd"](so_far, i + 1)
        return _product(quot(so_far, common), quot(whole - i, quot(i + 1, common)))

    return _running(builder.op("minimum", part, whole - part), part <= whole, step)


def _magnitude(builder: Builder, x: Numeric) -> Value:
    return unsigned(INTEGER["absolute"](_integer(builder, x)))


def _gcd(builder: Builder, /, *integers: Numeric) -> Scalar:
    sizes = [_magnitude(builder, x) for x in integers] or [builder.const(0, u64)]
    divisor = functools.reduce(INTEGER["gcd"], sizes)
    if all(max(map(abs, bounds_of(x))) > _LARGEST for x in integers):
        builder.require(divisor <= _LARGEST, OverflowError, _TOO_LARGE)
    return Scalar.of(divisor.cast(i64))


def _lcm(builder: Builder, /, *integers: Numeric) -> Scalar:
    sizes, multiple = [_magnitude(builder, x) for x in integers], builder.const(1, u64)
    for size in sizes:
        multiple = size.eq(0).select(0, multiple)  # so that nothing overflows on the way to zero
    for size in sizes:
        multiple = _product(quot(multiple, INTEGER["gcd"](multiple, size)), size)
    return Scalar.of(multiple.cast(i64))


def modular_power(builder: Builder, base: Numeric, exp: Numeric, mod: Numeric) -> Scalar:
    """`pow` with three arguments, for a positive modulus."""
    signed = _integer(builder, mod).cast(i64)
    builder.check(signed > 0, ValueError, "the modulus of pow() must be a positive int64")
    modulus, start = unsigned(signed), _integer(builder, base)

    def add(a: Value, b: Value) -> Value:
        return (a + b >= modulus).select(a + b - modulus, a + b)

    def multiply(a: Value, b: Value) -> Value:
        def slowly() -> list[Value]:
            return [by_doubling(builder.const(0, u64), a, b, add)]

        return builder.if_(modulus <= 2**32, lambda: [rem(a * b, modulus)], slowly)[0]

    reduced = unsigned(INTEGER["remainder"](start, modulus.cast(start.type)))
    one = (modulus > 1).cast(u64)
    return Scalar.of(by_doubling(one, reduced, _natural(builder, exp, "pow"), multiply).cast(i64))


def _of_magnitude(count: Callable[[Value], Value]) -> Callable[..., Scalar]:
    return lambda builder, x, /: Scalar(i64, (count(_magnitude(builder, x)).cast(i64),), (0, 64))


COUNTING: dict[Any, Callable[..., Scalar]] = {
    math.factorial: _factorial,
    math.isqrt: _isqrt,
    math.gcd: _gcd,
    math.lcm: _lcm,
    math.perm: _perm,
    math.comb: _comb,
    int.bit_length: _of_magnitude(lambda x: 64 - opcode("clz")(x)),
    int.bit_count: _of_magnitude(opcode("popcount")),
}
