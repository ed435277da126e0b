"""Checking a narrow index against a length without widening it.

A vector holds eight times as many bytes as int64s, so `int64(byte) < n` is cheaper as
`n > 0 and byte <= uint8(min(n - 1, 255))`, where all that concerns `n` is scalar.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import Builder, Copier, Kernel, Op, Value, extreme_of, i64


def widened_indices(kernel: Kernel) -> dict[Value, Value]:
    """Each int64 that is a narrower unsigned integer, and that integer."""
    casts = (op for op in kernel.walk() if op.opcode == "cast" and op.result.type == i64)
    return {
        op.result: op.operands[0]
        for op in casts
        if op.operands[0].type.kind == "uint" and op.operands[0].type.bits < 64
    }


def narrow_checks(kernel: Kernel) -> Kernel:
    lengths = {op.result for op in kernel.walk() if op.opcode == "dim"}
    indices = widened_indices(kernel) if lengths else {}

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op.opcode != "lt" or op.operands[0] not in indices or op.operands[1] not in lengths:
            return None
        narrow, length = copier.copies[indices[op.operands[0]]], operands[1]
        last = builder.op("minimum", length - 1, extreme_of(narrow.type, greatest=True))
        return [(length > 0) & (narrow <= last.cast(narrow.type))]

    copier = Copier(Builder(kernel.name), rule)
    return copier.kernel(kernel) if indices else kernel
