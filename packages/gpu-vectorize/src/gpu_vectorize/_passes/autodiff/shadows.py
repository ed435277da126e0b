"""The derivatives of arrays. Each active array has a *shadow* of its shape, which holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_vectorize._ir import ArrayType, Value, boolean, i64
from gpu_vectorize._passes.autodiff.derivative import Derivative, working_type


class Shadow(NamedTuple):
    """`flags` has each derivative's `live`, where the kernel both writes and reads them."""

    values: Value
    flags: Value | None = None

    def load(self, indices: Sequence[Value]) -> Derivative:
        b = self.values.builder
        value = b.load(self.values, indices).cast(working_type(self.values.type))
        return Derivative(value, None if self.flags is None else b.load(self.flags, indices))

    def store(self, indices: Sequence[Value], flow: Derivative | None) -> None:
        b, type_ = self.values.builder, self.values.type
        b.store(self.values, indices, flow.resolved().cast(type_) if flow else b.const(0, type_))
        if self.flags is not None:
            live = flow.live if flow and flow.live is not None else b.const(bool(flow), boolean)
            b.store(self.flags, indices, live)

    def add(self, indices: Sequence[Value], flow: Derivative) -> None:
        b = self.values.builder
        b.store(self.values, indices, b.load(self.values, indices) + flow.resolved())
        if self.flags is not None:
            live = b.const(True, boolean) if flow.live is None else flow.live
            b.store(self.flags, indices, b.load(self.flags, indices) | live)

    def fill(self, source: Shadow | None = None) -> None:
        """Start as a copy of another, or else as zeros."""
        _each_index(self.values, lambda at: self.store(at, source.load(at) if source else None))


def _each_index(
    array: Value, act: Callable[[Sequence[Value]], None], outer: Sequence[Value] = ()
) -> None:
    assert isinstance(array.declared, ArrayType)
    if len(outer) == array.declared.ndim:
        act(outer)
        return

    def body(index: Value) -> list[Value]:
        _each_index(array, act, [*outer, index])
        return [index + 1]

    length = array.builder.dim(array, len(outer))
    array.builder.while_([array.builder.const(0, i64)], lambda index: index < length, body)
