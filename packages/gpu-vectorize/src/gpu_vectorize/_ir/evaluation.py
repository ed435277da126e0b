"""Evaluating an op on the host, to the bits that a kernel gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._ir.nodes import Op
from gpu_vectorize._ir.opcodes import BITS
from gpu_vectorize._ir.types import Type, bf16


def _extreme(beats: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(beats(a, b) | np.not_equal(a, a), a, b)


# By opcode: a function of NumPy's arrays or scalars, all of the op's own operand types.
EVALUATORS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "rint": np.rint, "minimum": _extreme(np.less), "maximum": _extreme(np.greater),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "select": np.where, "rem": np.fmod,
    "quot": lambda a, b: np.floor_divide(np.subtract(a, np.fmod(a, b)), b),
}  # fmt: skip


def can_evaluate(op: Op) -> bool:
    """Whether `evaluate` knows the opcode and the types."""
    types = {x.type for x in (*op.operands, *op.results)}
    is_known = op.opcode in EVALUATORS or op.opcode in ("const", "cast")
    return is_known and not any(x == bf16 or x.kind == "complex" for x in types)


@np.errstate(all="ignore")
def evaluate(op: Op, operands: Sequence[Any]) -> Any:
    """The result for NumPy's arrays or scalars, or None where NumPy's might be another."""
    if not can_evaluate(op):
        return None
    type_ = op.result.type
    if op.opcode == "const":
        return type_.dtype.type(op.attribute)
    if op.opcode != "cast":
        return EVALUATORS[op.opcode](*operands)[()]
    is_narrowing = op.operands[0].type.kind == "float" and type_.is_integer
    return (
        None if is_narrowing and not _fits(operands[0], type_) else operands[0].astype(type_.dtype)
    )


def evaluate_integers(op: Op, operands: Sequence[int]) -> int | None:
    """As `evaluate`, on Python's ints, for an op of integers and bools. An `exact` one wraps."""
    if op.opcode == "low_bits":
        return operands[0]
    if not can_evaluate_integers(op):
        return None
    if op.opcode == "const":
        return int(op.attribute)
    scalars = [x.type.dtype.type(n) for x, n in zip(op.operands, operands, strict=True)]
    if op.opcode == "exact":
        return int(EVALUATORS[op.arithmetic](*(x.astype(op.result.type.dtype) for x in scalars)))
    return int(evaluate(op, scalars))


def can_evaluate_integers(op: Op) -> bool:
    is_known = op.opcode in ("exact", "low_bits") or can_evaluate(op)
    return is_known and all(x.declared in BITS for x in (*op.operands, *op.results))


def _fits(floats: Any, type_: Type) -> bool:
    limits, wide = np.iinfo(type_.dtype), np.float64(floats)
    return bool(np.all((wide >= limits.min) & (wide < limits.max)))
