"""Checking an index with one comparison, where nothing proves it in range.

The front end wraps a negative index, and then compares it with both ends:

    k = i + n if i < 0 else i           k = i
    check(k >= 0 and k < n)             if uint64(i) >= uint64(n):    # seldom
                                            k = i + n; check(k >= 0 and k < n)

On the right the address does not wait for the wrapping, and the branch is predicted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpu_vectorize._ir import Block, Builder, Kernel, Op, Value, u64
from gpu_vectorize._ir.rewrite import Copier


def wrapped_index(value: Value, definitions: Mapping[Value, Op]) -> tuple[Value, Value] | None:
    """`i` and `n`, if this value is `i + n if i < 0 else i`."""
    if not (choice := _defined_by(value, "select", definitions)):
        return None
    is_negative, wrapped, index = choice
    test, total = (
        _defined_by(is_negative, "lt", definitions),
        _defined_by(wrapped, "add", definitions),
    )
    if test and total and test[0] is index is total[0] and test[1].constant == 0:
        return index, total[1]
    return None


def _defined_by(value: Value, opcode: str, definitions: Mapping[Value, Op]) -> Sequence[Value]:
    """The operands of the op that defines a value, if it has this opcode."""
    op = definitions.get(value)
    return op.operands if op and op.opcode == opcode else ()


def merge_index_checks(kernel: Kernel) -> Kernel:
    return _Merger(Builder(kernel.name), kernel.definitions()).kernel(kernel)


class _Merger(Copier):
    def __init__(self, builder: Builder, definitions: Mapping[Value, Op]) -> None:
        super().__init__(builder)
        self._definitions = definitions
        self._replaced: list[tuple[Value, Value]] = []  # an index, and its copy before the check

    def nested(self, block: Block) -> Block:
        outer = len(self._replaced)
        copy = super().nested(block)
        while len(self._replaced) > outer:  # the block's own values go out of scope
            index, self.copies[index] = self._replaced.pop()
        return copy

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        found = self._checked_index(op.operands[0]) if op.opcode == "check" else None
        if found is None:
            return super().op(op, operands)
        b, (index, length) = self.builder, (self.copies[x] for x in found[1:])

        def wrap() -> list[Value]:
            wrapped = (index < 0).select(index + length, index)
            b.emit("check", [(wrapped >= 0) & (wrapped < length)], [], op.attribute)
            return [wrapped]

        is_outside = index.cast(u64) >= b.op("maximum", length, 0).cast(u64)
        self._replaced.append((found[0], self.copies[found[0]]))
        (self.copies[found[0]],) = b.if_(is_outside, wrap, lambda: [index], rare=True)
        return []

    def _checked_index(self, condition: Value) -> tuple[Value, Value, Value] | None:
        """`k`, `i` and `n`, if the condition is as on the left above."""
        definitions = self._definitions
        if not (both := _defined_by(condition, "and", definitions)):
            return None
        negated, below = (
            _defined_by(both[0], "not", definitions),
            _defined_by(both[1], "lt", definitions),
        )
        sign = negated and _defined_by(negated[0], "lt", definitions)
        if not (sign and below and sign[0] is below[0] and sign[1].constant == 0):
            return None
        parts = wrapped_index(below[0], definitions)
        return (below[0], *parts) if parts and parts[1] is below[1] else None
