"""Making on the host the checks that depend on no array's contents.

A kernel with a check waits for its stream, to learn whether to raise. But `x + n`, for int32 `x`
and a Python int, only checks that `n` fits; and `a[0]` that an axis is not empty. If every such
condition holds, the launch uses a kernel without those checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Builder, Kernel, Op, Value, rewrite
from gpu_vectorize._ir.evaluation import can_evaluate, evaluate
from gpu_vectorize._ir.opcodes import FAST
from gpu_vectorize._tensor.ir.layout import Layout

_REMEMBERED = 64  # sets of scalars, since a call tends to be repeated with the same


class HostChecks(NamedTuple):
    """`ops` compute the `conditions` from the kernel's scalars and the sizes of its arrays."""

    kernel: Kernel
    ops: list[Op]
    conditions: list[Value]
    inputs: list[bool]  # whether they read each parameter's value

    def bind(self, layout: Layout) -> Callable[..., bool]:
        """A function of the `inputs`, which says whether every condition holds."""
        parameters = self.kernel.arguments
        cores = dict(zip((x for x in parameters if x.has_core), layout.cores, strict=True))
        fixed: dict[Value, Any] = {}
        steps = []
        for op in self.ops:
            if op.opcode == "dim":
                fixed[op.result] = np.int64(cores[op.operands[0]].shape[op.attribute])
            elif all(x in fixed for x in op.operands):
                fixed[op.result] = evaluate(op, [fixed[x] for x in op.operands])
            else:
                steps.append(op)

        @functools.lru_cache(_REMEMBERED)
        def hold(*scalars: np.generic) -> bool:
            known = fixed | dict(zip(compress(parameters, self.inputs), scalars, strict=True))
            for op in steps:
                known[op.result] = evaluate(op, [known[x] for x in op.operands])
            return all(map(known.__getitem__, self.conditions))

        return hold


def split_checks(kernel: Kernel, by_value: Sequence[bool]) -> tuple[HostChecks, Kernel] | None:
    """The checks for the host and the kernel that remains, or None if there are no such checks."""
    pairs = zip(kernel.arguments, by_value, strict=False)
    sources: dict[Value, Op | None] = {
        x: None for x, is_scalar in pairs if is_scalar and _is_plain(x) and not x.has_core
    }
    for op in kernel.walk():
        if op.opcode == "dim" or (all(x in sources for x in op.operands) and _has_same_bits(op)):
            sources[op.result] = op
    checks = [op for op in kernel.walk() if op.opcode == "check" and op.operands[0] in sources]
    if not checks:
        return None

    conditions = [op.operands[0] for op in checks]
    needed, ops = set(conditions), []
    for value, source in reversed(sources.items()):
        if source and value in needed:
            ops.append(source)
            needed.update(source.operands)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        return [] if op in checks else None

    inputs = [x in needed and x in sources for x in kernel.arguments]
    return HostChecks(kernel, ops[::-1], conditions, inputs), rewrite(kernel, rule)


def _has_same_bits(op: Op) -> bool:
    """Whether the host computes what the device does, whatever the operands."""
    truncates = op.opcode == "cast" and op.operands[0].type.kind == "float"
    return can_evaluate(op) and op.attribute != FAST and not truncates and _is_plain(op.result)


def _is_plain(value: Value) -> bool:
    return not value.type.is_narrow_float and value.type.kind != "complex"
