"""Unrolling short loops, such as those over a stencil's offsets or a point's coordinates."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import Builder, Kernel, Op, Value, i64
from gpu_vectorize._ir.rewrite import Copier, rewrite
from gpu_vectorize._passes.extents import counted
from gpu_vectorize._passes.loops.typical import MOST_FIXED, Lengths, shapes_of

_MOST_TRIPS, _MOST_OPS = 9, 1000


def fix_lengths(kernel: Kernel, lengths: Lengths) -> Kernel:
    """Make a constant of each length that is exact."""
    shapes = shapes_of(kernel, lengths)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op.opcode == "dim" and (length := shapes[op.operands[0]][op.attribute]) <= MOST_FIXED:
            return [builder.const(length, i64)]
        return None

    return rewrite(kernel, rule)


def unroll(kernel: Kernel) -> Kernel:
    return _Unroller(Builder(kernel.name)).kernel(kernel)


class _Unroller(Copier):
    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        trips = _trips(op)
        if trips is None or _unrolled_size(op) > _MOST_OPS:
            return super().op(op, operands)
        for _ in range(trips):
            operands = self.block(op.blocks[1], operands)
        return operands


def _trips(op: Op) -> int | None:
    """The trip count of a loop, if that is a small constant."""
    if op.opcode != "while" or not (form := counted(op)):
        return None
    start, stop = op.operands[form.slot].constant, form.bound.constant
    if start is None or stop is None or stop - start > _MOST_TRIPS:
        return None
    return max(int(stop - start), 0)


def _unrolled_size(op: Op) -> float:
    """In ops. A loop around one that cannot be unrolled gains nothing, and counts as too large."""
    size = 1 + sum(_unrolled_size(inner) for block in op.blocks for inner in block.ops)
    if op.opcode != "while":
        return size
    trips = _trips(op)
    return _MOST_OPS + 1 if trips is None else size * trips
