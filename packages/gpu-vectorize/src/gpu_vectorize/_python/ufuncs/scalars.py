"""Numbers as the front end holds them, and the conversions between their types."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpu_vectorize._functions.loops.floats import widened
from gpu_vectorize._ir import Builder, Type, Value, boolean, f64, type_named
from gpu_vectorize._python.kinds import PYTHON_INTS, WEAK, Kind, Weak, describe, storage
from gpu_vectorize._python.ufuncs.rules import Unsupported, limits

# The least integer that rounds to infinity as a float64.
_FLOAT_OVERFLOW = 2**1024 - 2**970
# The `must_fit` of a Python int that takes any integer type, and is checked against it at run time.
ANY_TYPE = (0, 0)


@dataclass(frozen=True, eq=False, slots=True)
class Scalar:
    """A number that is known only at run time: one real value, or the two of a complex number.

    `bounds` are the least and greatest that an integer can be, where its type says less. A
    Python int takes the type of a NumPy integer on another path only if that holds its `must_fit`,
    which is by default all that it can be; see `common_kinds`. A number with `array_sites` stands
    for an array with no axes; see `zero_dimensional`.
    """

    kind: Kind
    parts: tuple[Value, ...]
    bounds: tuple[int, int] | None = None
    must_fit: tuple[int, int] | None = None
    array_sites: frozenset[Hashable] = frozenset()

    @classmethod
    def of(cls, value: Value, *, weak: bool = False) -> Scalar:
        """The number that an IR value holds."""
        kind = WEAK[value.type] if weak else value.type
        if value.type.kind == "complex":
            return cls(kind, (value.builder.op("real", value), value.builder.op("imag", value)))
        return cls(kind, (value,))

    @property
    def type(self) -> Type:
        return storage(self.kind)

    @property
    def value(self) -> Value:
        """The number as one IR value."""
        first = self.parts[0]
        return first if len(self.parts) == 1 else first.builder.op("complex", *self.parts)


# A `Scalar`, or a constant: a Python number, which is weak, or a NumPy scalar.
Numeric: TypeAlias = Any


@functools.cache
def _kind_of_class(cls: type) -> Kind | None:
    if issubclass(cls, np.generic):
        return type_named(np.dtype(cls).name)
    return next((kind for kind in WEAK.values() if issubclass(cls, kind.python)), None)


def is_numeric(x: Any) -> bool:
    return isinstance(x, Scalar) or _kind_of_class(x.__class__) is not None


def kind_of(x: Numeric) -> Kind:
    kind = x.kind if isinstance(x, Scalar) else _kind_of_class(x.__class__)
    if kind is None:
        raise Unsupported(f"expected a number, not {x!r}")
    return kind


def is_weak(x: Numeric) -> bool:
    return isinstance(kind_of(x), Weak)


def bounds_of(x: Numeric) -> tuple[int, int]:
    """The least and the greatest that an integer or a boolean can be."""
    if isinstance(x, Scalar):
        return x.bounds or limits(x.type)
    return int(x), int(x)


def fits(x: Numeric, kind: Kind) -> bool | Value:
    """Whether `x` converts to this kind. NumPy's integers wrap, but Python's never do."""
    to, source = storage(kind), kind_of(x)
    is_python = source in PYTHON_INTS or (kind in PYTHON_INTS and storage(source).is_integer)
    if not is_python or to == boolean:
        return True
    least, greatest = bounds_of(x)
    lowest, highest = limits(to) if to.is_integer else (1 - _FLOAT_OVERFLOW, _FLOAT_OVERFLOW - 1)
    if lowest <= least and greatest <= highest:
        return True
    if not isinstance(x, Scalar):
        return False
    value: Value = x.value
    if greatest <= highest:
        return value >= lowest
    return value <= highest if lowest <= least else (value >= lowest) & (value <= highest)


def overflow_message(x: Numeric, to: Type) -> str:
    short = not isinstance(x, Scalar) and abs(x) < 10**40
    return f"Python integer {f'{x} ' if short else ''}out of bounds for {describe(to)}"


def convert(builder: Builder, x: Numeric, to: Kind, *, checked: bool = True) -> Scalar:
    """`x` as another kind, as by `astype`.

    A Python int that does not fit makes the call raise, unless `checked` is false.
    """
    if isinstance(x, Scalar) and x.kind == to:
        return x
    type_, source = storage(to), storage(kind_of(x))
    fitting = fits(x, to) if checked or not isinstance(x, Scalar) else True
    if checked and fitting is not True:
        condition = builder.const(False, boolean) if fitting is False else fitting
        builder.check(condition, OverflowError, overflow_message(x, type_))
    if not isinstance(x, Scalar):
        return _constant(builder, x if fitting is True else 0, to)
    if type_ == boolean:
        return Scalar(to, (truth(x),))
    parts = x.parts
    if x.kind in PYTHON_INTS and not type_.is_integer:
        parts = (parts[0].cast(f64),)  # NumPy reads a Python int as a float64 first
    parts = tuple(part.cast(type_.part) for part in parts[: 1 + (type_.kind == "complex")])
    if type_.kind == "complex" and len(parts) == 1:
        parts += (builder.const(0, type_.part),)
    if type_.is_integer and (source.is_integer or source == boolean):
        (least, greatest), (lowest, highest) = bounds_of(x), limits(type_)
        return Scalar(
            to, parts, (least, greatest) if lowest <= least <= greatest <= highest else None
        )
    return Scalar(to, parts)


def _constant(builder: Builder, x: Any, to: Kind) -> Scalar:
    type_, source = storage(to), storage(kind_of(x))
    if type_ == boolean:
        return Scalar(to, (builder.const(bool(x), boolean),))
    if isinstance(x, np.generic) and source != type_:
        return convert(builder, _constant(builder, x, source), to)
    if type_.kind == "complex":
        return Scalar(to, tuple(builder.const(float(p), type_.part) for p in (x.real, x.imag)))
    if type_.kind == "float":
        return Scalar(to, (builder.const(float(x.real), type_),))
    if source.kind in ("float", "complex"):
        return Scalar(to, (builder.const(x.real, f64).cast(type_),))
    return Scalar(to, (builder.const(int(x), type_),), (int(x), int(x)))


def truth(x: Scalar) -> Value:
    """Whether a number is not zero. NaN is true."""
    if x.type == boolean:
        return x.value
    first, *rest = (widened(part).ne(0) for part in x.parts)
    return first | rest[0] if rest else first
