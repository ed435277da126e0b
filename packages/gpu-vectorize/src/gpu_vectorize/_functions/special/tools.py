"""What the special functions are built from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import Value, f64


def floats(x: Value) -> Floats:
    """The tools for the type of `x`. A composite knows no target, so it always uses `fma`."""
    return Floats(x.builder, x.type, has_fma=True)


def polynomial(x: Value, table: Mapping[int, Sequence[float]]) -> Value:
    return floats(x).polynomial(x, table)


def branch(condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """A choice between forms that are too long to compute both where only one is needed."""
    return condition.builder.if_(condition, lambda: [then()], lambda: [otherwise()])[0]


def in_float64(definition: Callable[..., Value]) -> Callable[..., Value]:
    """Compute in float64 whatever the operands' type, and round once."""

    @functools.wraps(definition)
    def widened(*operands: Value) -> Value:
        return definition(*(x.cast(f64) for x in operands)).cast(operands[0].type)

    return widened
