"""Derivatives that know whether they are there at all.

In `sqrt(x) if x > 0 else 0.0`, the side that is not chosen gets an adjoint of zero, and zero times
an infinite slope is NaN. So a derivative carries a flag that says whether any path that was taken
leads to it. The flag depends on the program's conditions, never on the derivative's own value,
which keeps the result linear in its seed, and its own derivatives right.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_vectorize._ir import Builder, Type, Value, boolean, f32


class Derivative(NamedTuple):
    """A tangent or an adjoint. It counts as zero unless `live` holds; None always does."""

    value: Value
    live: Value | None = None

    def only_if(self, condition: Value | None) -> Derivative:
        if condition is None:
            return self
        return Derivative(self.value, condition if self.live is None else self.live & condition)

    def resolved(self) -> Value:
        return self.value if self.live is None else self.live.select(self.value, 0)

    def plus(self, other: Derivative | None) -> Derivative:
        if other is None:
            return self
        live = None if self.live is None or other.live is None else self.live | other.live
        return Derivative(other.resolved() + self.resolved(), live)


def working_type(type_: Type) -> Type:
    """The type in which the derivatives of a value are computed."""
    return f32 if type_.is_narrow_float else type_


def to_slots(builder: Builder, flows: Iterable[tuple[Value, Derivative | None]]) -> list[Value]:
    """Each value's flow as a number and a flag, to pass through an `if` or a `while`."""
    slots = []
    for value, flow in flows:
        if flow is None:
            slots += [builder.const(0, working_type(value.type)), builder.const(False, boolean)]
        else:
            slots += [flow.value, builder.const(True, boolean) if flow.live is None else flow.live]
    return slots


def from_slots(slots: Sequence[Value]) -> list[Derivative]:
    return list(map(Derivative, slots[::2], slots[1::2]))
