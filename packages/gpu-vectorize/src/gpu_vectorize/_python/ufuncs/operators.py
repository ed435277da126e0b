"""Python's operators, and casts. On Python numbers alone, an operator gives a Python number."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._ir import Builder, Type, bf16, boolean, c128, f64, i64, u64
from gpu_vectorize._python.kinds import WEAK, storage
from gpu_vectorize._python.ufuncs.apply import ORDERINGS, apply
from gpu_vectorize._python.ufuncs.rules import Unsupported, limits
from gpu_vectorize._python.ufuncs.scalars import (
    Numeric,
    Scalar,
    bounds_of,
    convert,
    is_weak,
    kind_of,
)

# A constant integer may have this many bits, which is far more than any type holds.
MAX_BITS = 1 << 16

OPERATORS: dict[str, Callable[..., Any]] = {
    **ORDERINGS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divmod": divmod,
    "power": operator.pow,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": abs,
}

# For these exponents, `array ** exponent` calls another ufunc.
_POWERS = {(int, 2): "square", (int, -1): "reciprocal", (float, 0.5): "sqrt"}


def type_of(x: Numeric) -> Type:
    return storage(kind_of(x))


def is_constant(*operands: Numeric) -> bool:
    return not any(isinstance(x, Scalar) for x in operands)


def weakened(builder: Builder, x: Any) -> Any:
    """A number as Python's own, as from `x.item()`."""
    if isinstance(x, tuple):
        return tuple(weakened(builder, item) for item in x)
    if not isinstance(x, Scalar):
        return x.item() if isinstance(x, np.generic) else x
    if x.type.is_integer:
        return convert(builder, x, WEAK[u64 if bounds_of(x)[1] > limits(i64)[1] else i64])
    return convert(builder, x, WEAK[{"float": f64, "complex": c128}.get(x.type.kind, boolean)])


def counted(builder: Builder, x: Numeric) -> Numeric:
    """A Python bool as the int that Python's arithmetic takes it for."""
    if kind_of(x) != WEAK[boolean]:
        return x
    return convert(builder, x, WEAK[i64]) if isinstance(x, Scalar) else int(x)


def operate(builder: Builder, name: str, *operands: Numeric) -> Any:
    """The Python operator that stands for the ufunc `name`, but that Python's ints wrap.

    It serves the front end's own arithmetic on sizes and indices. The user's is in `python_ints`.
    """
    if not all(map(is_weak, operands)):
        if name == "power" and is_constant(exponent := operands[1]):
            other = _POWERS.get((type(exponent), exponent))
            if other == "square" or (other and type_of(operands[0]).kind in ("float", "complex")):
                return apply(builder, other, operands[0])
        return apply(builder, name, *operands)
    if is_constant(*operands) and (folded := fold(name, operands)) is not None:
        return folded
    if not name.startswith("bitwise_"):
        operands = tuple(counted(builder, x) for x in operands)
    if name == "power" and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    result = weakened(builder, apply(builder, name, *operands))
    if isinstance(result, Scalar) and result.type == i64:
        return replace(result, bounds=_bounds(name, [bounds_of(x) for x in operands]))
    return result


def fold(name: str, operands: tuple[Any, ...]) -> Any:
    """What Python gives for constants, or None where it raises or turns real into complex."""
    if all(isinstance(x, int) for x in operands):
        size, last = operands[0].bit_length(), operands[-1]
        sizes = {
            "power": (size - 1) * last,
            "left_shift": size + last,
            "multiply": size + last.bit_length(),
        }
        if sizes.get(name, 0) > MAX_BITS:
            raise Unsupported("this integer is too large", "Use a float, as in `10.0 ** n`.")
    try:
        result = OPERATORS[name](*operands)
    except (ArithmeticError, TypeError, ValueError):
        return None
    imaginary = isinstance(result, complex) and not any(isinstance(x, complex) for x in operands)
    return None if imaginary else result


def _bounds(name: str, operands: list[tuple[int, int]]) -> tuple[int, int] | None:
    least, greatest = operands[-1]
    if name == "remainder" and least > 0:
        return 0, greatest - 1
    if name == "bitwise_and" and least >= 0:
        return 0, greatest
    if name in ("add", "subtract", "multiply", "negative") or (
        name == "floor_divide" and least > 0
    ):
        corners = [OPERATORS[name](*corner) for corner in itertools.product(*operands)]
        lowest, highest = limits(i64)
        if lowest <= min(corners) and max(corners) <= highest:
            return min(corners), max(corners)
    return None


def construct(builder: Builder, type_: Type, x: Numeric = 0) -> Numeric:
    """A cast such as `np.float32(x)`."""
    if is_constant(x) and type_ != bf16 and type_of(x).kind != "complex":
        with np.errstate(all="ignore"), contextlib.suppress(OverflowError, ValueError):
            return type_.dtype.type(x) if is_weak(x) else x.astype(type_.dtype)
    return convert(builder, x, type_)
