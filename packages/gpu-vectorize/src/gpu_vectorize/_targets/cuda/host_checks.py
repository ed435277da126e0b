"""Making on the host the checks that depend on no array's contents.

A kernel with a check waits for its stream, to learn whether to raise. But `x + n`, for int32 `x`
and a Python int, only checks that `n` fits; and `a[0]` that an axis is not empty. If every such
condition holds, the launch uses a kernel without those checks.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Builder, Kernel, Op, Value, rewrite
from gpu_vectorize._tensor.ir.layout import Layout

_REMEMBERED = 64  # sets of scalars, since a call tends to be repeated with the same

# The ops that mean on NumPy's scalars what they mean in a kernel. Ufuncs wrap without a warning.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": np.abs,
    "neg": np.negative,
    "select": lambda condition, x, y: x if condition else y,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "minimum": min,
    "maximum": max,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "quot": lambda x, y: _wrapped(x, y and (int(x) - _remainder(x, y)) // int(y)),
    "rem": lambda x, y: _wrapped(x, y and _remainder(x, y)),
}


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
            if op.opcode == "const":
                fixed[op.result] = op.result.type.dtype.type(op.attribute)
            elif op.opcode == "dim":
                fixed[op.result] = np.int64(cores[op.operands[0]].shape[op.attribute])
            elif all(x in fixed for x in op.operands):
                fixed[op.result] = _function(op)(*map(fixed.get, op.operands))
            else:
                steps.append((op.result, _function(op), op.operands))

        @functools.lru_cache(_REMEMBERED)
        def hold(*scalars: np.generic) -> bool:
            known = fixed | dict(zip(compress(parameters, self.inputs), scalars, strict=True))
            for value, function, sources in steps:
                known[value] = function(*map(known.__getitem__, sources))
            return all(map(known.__getitem__, self.conditions))

        return hold


def split_checks(kernel: Kernel, by_value: Sequence[bool]) -> tuple[HostChecks, Kernel] | None:
    """The checks for the host and the kernel that remains, or None if there are no such checks."""
    pairs = zip(kernel.arguments, by_value, strict=False)
    sources: dict[Value, Op | None] = {
        x: None for x, is_scalar in pairs if is_scalar and _is_plain(x) and not x.has_core
    }
    for op in kernel.walk():
        is_known = op.opcode == "dim" or all(x in sources for x in op.operands)
        if is_known and (op.opcode in ("const", "dim") or _function(op)):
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


def _function(op: Op) -> Any:
    """What computes an op on the host, or None."""
    if op.opcode in _EXACT:
        return _EXACT[op.opcode]
    if not op.operands or any(x.type.kind in ("float", "complex") for x in op.operands):
        return None
    if op.opcode == "cast" and _is_plain(op.result):
        return operator.methodcaller("astype", op.result.type.dtype)
    return _ON_INTEGERS.get(op.opcode)


def _is_plain(value: Value) -> bool:
    return not value.type.is_narrow_float and value.type.kind != "complex"


def _remainder(x: Any, y: Any) -> int:
    """With the sign of `x`."""
    return abs(int(x)) % abs(int(y)) * (-1 if x < 0 else 1)


def _wrapped(like: Any, number: int) -> Any:
    return np.uint64(int(number) % 2**64).astype(like.dtype)
