"""Complex values as pairs of reals, which is how they pass through `if` and `while`."""

from __future__ import annotations

from collections.abc import Iterable

from gpu_vectorize._ir.types import Type
from gpu_vectorize._ir.values import Value


def split_parts(values: Iterable[Value]) -> list[Value]:
    """The values, with each complex one replaced by its real and imaginary parts."""
    parts = []
    for value in values:
        if value.type.kind == "complex":
            parts += [value.builder.op("real", value), value.builder.op("imag", value)]
        else:
            parts.append(value)
    return parts


def join_parts(parts: Iterable[Value], types: Iterable[Type]) -> list[Value]:
    """The values of these types that `split_parts` took apart."""
    remaining, values = iter(parts), []
    for type_ in types:
        value = next(remaining)
        if type_.kind == "complex":
            value = value.builder.op("complex", value, next(remaining))
        values.append(value)
    return values
