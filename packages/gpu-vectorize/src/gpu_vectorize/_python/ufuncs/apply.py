"""Calling a ufunc: choose NumPy's loop, convert the operands to its types, and emit it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._functions.loops.floats import FLOAT, NARROW, scalar_power, widened
from gpu_vectorize._functions.loops.integers import BOOLEAN, COMPARISONS, INTEGER
from gpu_vectorize._ir import Builder, Type, Value, bf16, boolean, f64, i64, u64
from gpu_vectorize._python.kinds import storage
from gpu_vectorize._python.ufuncs.complexes import Complex
from gpu_vectorize._python.ufuncs.rules import Unsupported, promote, resolve
from gpu_vectorize._python.ufuncs.scalars import Numeric, Scalar, convert, fits, is_weak, kind_of
from gpu_vectorize._python.ufuncs.slopes import SLOPED_COMPLEX, SLOPED_FLOAT

_LOOPS = {
    "bool": BOOLEAN,
    "int": INTEGER,
    "uint": INTEGER,
    "float": SLOPED_FLOAT,
    "complex": SLOPED_COMPLEX,
}

# Every ufunc that kernels have, with the name that its loops are listed under.
UFUNCS: dict[np.ufunc, str] = {
    getattr(np, name): name for loops in _LOOPS.values() for name in loops
}

# The loops that are the user's own arithmetic. The others rely on exact rounding inside.
_MAY_BE_FAST = frozenset({"add", "subtract", "multiply", "divide", "square", "reciprocal", "power"})

ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def apply(builder: Builder, name: str, *operands: Numeric) -> Any:
    """NumPy's ufunc of this name: a number, or a tuple of them. Constants give constants."""
    inputs, outputs = resolve(name, tuple(map(kind_of, operands)))
    if not any(isinstance(x, Scalar) for x in operands) and bf16 not in inputs:
        # What NumPy raises for is emitted instead, to raise only if it is reached.
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return getattr(np, name)(*operands)
    if name.startswith("logical_"):
        inputs = [boolean] * len(operands)
    if name in ORDERINGS and all(storage(kind_of(x)).is_integer for x in operands):
        return Scalar.of(_compare_integers(builder, name, operands, inputs))
    scalars = [convert(builder, x, type_) for x, type_ in zip(operands, inputs, strict=True)]
    if name == "power" and inputs[0].kind == "float":
        made = _float_power(scalars[0].value, scalars[1].value, operands[1])
    else:
        with contextlib.nullcontext() if name in _MAY_BE_FAST else exact(builder):
            made = _run(name, scalars)
    results = tuple(map(_result, made if isinstance(made, tuple) else [made], outputs))
    return results if len(results) > 1 else results[0]


def _run(name: str, scalars: Sequence[Scalar]) -> Any:
    type_ = scalars[0].type
    if type_.kind == "complex":
        return SLOPED_COMPLEX[name](*(Complex(*x.parts) for x in scalars))
    if type_.is_narrow_float and name in NARROW:
        return NARROW[name](*(x.value for x in scalars))
    return _LOOPS[type_.kind][name](*(widened(x.value) for x in scalars))


def _result(made: Value | Complex, type_: Type) -> Scalar:
    return Scalar(type_, (made.re, made.im) if isinstance(made, Complex) else (made.cast(type_),))


@contextlib.contextmanager
def exact(builder: Builder) -> Iterator[None]:
    """Suspend `fastmath`, for arithmetic that relies on how each op rounds."""
    before, builder.fastmath = builder.fastmath, False
    try:
        yield
    finally:
        builder.fastmath = before


def _float_power(base: Value, exponent: Value, given: Numeric) -> Any:
    wide = widened(base)
    if isinstance(given, Scalar):
        shortcuts = is_weak(given) and not base.type.is_narrow_float
        return (scalar_power if shortcuts else FLOAT["power"])(wide, widened(exponent))
    if base.type.is_narrow_float and given in range(-1, 17):  # these are exact in 16 bits
        exponent = base.builder.const(float(given), wide.type)
    return FLOAT["power"](wide, widened(exponent))


def _compare_integers(
    builder: Builder, name: str, operands: Sequence[Numeric], inputs: Sequence[Type]
) -> Value:
    """Integers compare by value, whatever their types, and a Python int may be of any size."""
    types = list(inputs)
    for side, x in enumerate(operands):
        if fits(x, types[side]) is True:
            continue
        if not isinstance(x, Scalar):
            sides = [0, 0]
            sides[side] = 1 if x > 0 else -1
            return builder.const(ORDERINGS[name](*sides), boolean)
        types = [u64 if storage(kind_of(each)) == u64 else i64 for each in operands]
        break
    a, b = (convert(builder, x, type_).value for x, type_ in zip(operands, types, strict=True))
    if a.type == b.type:
        same: Value = COMPARISONS[name](a, b)
        return same
    # One is int64 and one uint64. A negative number is the lesser, and any other converts.
    negative, answer = (
        (a < 0, ORDERINGS[name](0, 1)) if a.type == i64 else (b < 0, ORDERINGS[name](1, 0))
    )
    return negative.select(answer, COMPARISONS[name](a.cast(u64), b.cast(u64)))


def real_op(builder: Builder, function: Callable[..., Value], *operands: Numeric) -> Scalar:
    """A function of floats that NumPy lacks, with the types that NumPy gives `arctan2`."""
    if any(storage(kind_of(x)).kind == "complex" for x in operands):
        raise Unsupported("this needs a real number", "Use `z.real` or `abs(z)`.")
    kinds = promote(map(kind_of, operands[:-1] or operands)), kind_of(operands[-1])
    type_ = resolve("arctan2", kinds)[1][0] if not all(map(is_weak, operands)) else f64
    values = [widened(convert(builder, x, type_).value) for x in operands]
    return Scalar.of(function(*values).cast(type_))
